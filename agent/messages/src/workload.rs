//! What a pod belongs to, as people know it.

use std::fmt;

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};

/// No object's name is longer, although an owner reference may be.
const LONGEST_NAME: usize = 253;
/// How late a CronJob's pod may start, in minutes. A Job that is named after a date is further off.
const LONGEST_DELAY: i64 = 30 * 24 * 60;

/// A pod's Deployment, StatefulSet, DaemonSet or CronJob, or else the pod itself. A Service stands in the same place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    #[serde(rename = "workload")]
    pub name: String,
    #[serde(rename = "workload_kind")]
    pub kind: String,
}

impl Workload {
    pub const POD: &str = "Pod";
    pub const SERVICE: &str = "Service";

    pub fn new(kind: &str, name: &str) -> Self {
        Self { name: name.to_owned(), kind: kind.to_owned() }
    }

    /// It goes by the pod alone, and reads no ReplicaSet or Job.
    pub fn of(pod: &ObjectMeta) -> Self {
        let (kind, name) = controller(pod)
            .filter(|(_, name)| name.len() <= LONGEST_NAME)
            .unwrap_or((Self::POD, pod.name.as_deref().unwrap_or_default()));
        Self::new(kind, name)
    }

    pub fn is_service(&self) -> bool {
        self.kind == Self::SERVICE
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.kind.to_lowercase(), self.name)
    }
}

fn controller(pod: &ObjectMeta) -> Option<(&str, &str)> {
    let owner = pod.owner_references.iter().flatten().find(|it| it.controller == Some(true))?;
    match owner.kind.as_str() {
        // A Deployment names its ReplicaSet after itself and the pods' template.
        "ReplicaSet" => {
            let hash = pod.labels.as_ref()?.get("pod-template-hash")?;
            Some(("Deployment", owner.name.strip_suffix(hash)?.strip_suffix('-')?))
        }
        // A CronJob names its Job after itself and the minute, since 1970, in which that was due.
        "Job" => {
            let (name, due) = owner.name.rsplit_once('-')?;
            let created = pod.creation_timestamp.as_ref()?.0.as_second() / 60;
            let delay = created.checked_sub(due.parse().ok()?)?;
            (-60..LONGEST_DELAY).contains(&delay).then_some(("CronJob", name))
        }
        kind @ ("StatefulSet" | "DaemonSet") => Some((kind, &owner.name)),
        _ => None,
    }
}

/// The tool that a pod runs, if it is one that learns of connections from conntrack. It is known by its image.
pub fn conntrack_reader(spec: &PodSpec) -> Option<&'static str> {
    const TOOLS: [(&str, &str); 5] = [
        ("network-costs", "Kubecost's network costs"),
        ("kubenetmon", "kubenetmon"),
        ("conntrack-exporter", "a conntrack exporter"),
        ("conntrack_exporter", "a conntrack exporter"),
        ("conntrack-stats-exporter", "a conntrack exporter"),
    ];
    let images = spec.containers.iter().filter_map(|it| it.image.as_ref()?.rsplit('/').next());
    let mut tools = images.filter_map(|image| TOOLS.iter().find(|(word, _)| image.contains(word)));
    tools.next().filter(|_| spec.host_network == Some(true)).map(|(_, tool)| *tool)
}

/// What an operator should know of such a tool.
pub const CONNTRACK_ADVICE: &str = "reads conntrack, which has no entry for a connection on podlane's fast path, so it \
    reports too little. Use `kubectl podlane traffic` or the setting traffic.openCostMetrics, or set datapath.fastPath to false";

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_belongs_to_its_controller_only_if_that_is_of_a_known_kind() {
        for (kind, owner, expected) in [
            ("ReplicaSet", "web-7d9f", "deployment/web"),
            ("ReplicaSet", "by-hand", "pod/one"),
            ("StatefulSet", "db", "statefulset/db"),
            ("DaemonSet", "logs", "daemonset/logs"),
            ("Job", "nightly-report-29979360", "cronjob/nightly-report"),
            ("Job", "backup-20270101", "pod/one"),
            ("Job", "once", "pod/one"),
            ("Node", "node1", "pod/one"),
            ("DaemonSet", &"x".repeat(254), "pod/one"),
        ] {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": owner, "uid": "1", "controller": true});
            let pod = json!({
                "name": "one", "creationTimestamp": "2027-01-01T00:00:05Z",
                "labels": {"pod-template-hash": "7d9f"}, "ownerReferences": [owner],
            });
            assert_eq!(Workload::of(&from_value(pod).unwrap()).to_string(), expected);
        }
    }

    #[test]
    fn a_reader_of_conntrack_is_known_by_its_image_on_the_hosts_network() {
        let tool = |image: &str, on_host: bool| {
            let spec =
                json!({"hostNetwork": on_host, "containers": [{"name": "a", "image": image}]});
            conntrack_reader(&from_value(spec).unwrap())
        };
        assert_eq!(tool("mirror.example/kubenetmon:1", true), Some("kubenetmon"));
        assert_eq!(tool("mirror.example/kubenetmon:1", false), None);
        assert_eq!(tool("mirror.example/kubenetmon/redis:1", true), None);
    }
}
