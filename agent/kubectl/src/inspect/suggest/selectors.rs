//! The fewest labels that pick a workload's pods.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

/// The labels that differ between a workload's pods, or between its releases.
const PASSING: [&str; 11] = [
    "app.kubernetes.io/version",
    "apps.kubernetes.io/pod-index",
    "chart",
    "controller-revision-hash",
    "controller-uid",
    "helm.sh/chart",
    "job-name",
    "pod-template-generation",
    "rollouts-pod-template-hash",
    "statefulset.kubernetes.io/pod-name",
    "version",
];
/// Kubernetes gives a pod labels that begin so, for its template, its Job and its zone.
const PASSING_PREFIXES: [&str; 3] =
    ["pod-template-hash", "batch.kubernetes.io/", "topology.kubernetes.io/"];
/// The labels that people know a workload by, with the best first.
const TELLING: [&str; 7] = [
    "app.kubernetes.io/name",
    "app",
    "k8s-app",
    "app.kubernetes.io/component",
    "component",
    "app.kubernetes.io/instance",
    "name",
];

/// The pods of a namespace that have the same lasting labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    pub labels: Labels,
}

impl Workload {
    pub fn new(namespace: String, mut labels: Labels) -> Self {
        labels.retain(|key, _| {
            !PASSING.contains(&key.as_str())
                && !PASSING_PREFIXES.iter().any(|start| key.starts_with(start))
        });
        Self { namespace, labels }
    }

    /// Returns the selector, and whether it picks no pod of the `others` in its namespace. It has a label even
    /// where there are no others, since it must not pick whatever comes to the namespace later.
    pub fn selector<'a>(&self, others: impl Iterator<Item = &'a Self>) -> (Labels, bool) {
        let mut rivals: Vec<_> =
            others.filter(|it| it.namespace == self.namespace && *it != self).collect();
        let mut chosen = Labels::new();
        while chosen.is_empty() || !rivals.is_empty() {
            let left = |key: &String| {
                rivals.iter().filter(|it| it.labels.get(key) == self.labels.get(key)).count()
            };
            let rank =
                |key: &String| TELLING.iter().position(|it| it == key).unwrap_or(TELLING.len());
            let useful =
                self.labels.iter().filter(|(key, _)| chosen.is_empty() || left(key) < rivals.len());
            let Some((key, value)) = useful.min_by_key(|(key, _)| (left(key), rank(key))) else {
                break;
            };
            rivals.retain(|rival| rival.labels.get(key) == Some(value));
            chosen.insert(key.clone(), value.clone());
        }
        let is_exact = rivals.is_empty() && !chosen.is_empty();
        (chosen, is_exact)
    }
}
