//! Pods, taints and Events, as these tests make and read them.

use podlane_tests::*;
use serde_json::{Value, json};

pub const ADDRESS_TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses";

/// A cluster without Services, which nothing here needs.
pub fn cluster_of(spec: Spec) -> Result<(TestLab, Cluster)> {
    // The watchdog's pod would change the count on one node.
    let values = json!({"watchdog": {"enabled": false}});
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let cluster = lab.cluster()?;
    Ok((lab, cluster))
}

/// Returns a pod that sleeps, with `more` merged into its spec.
pub fn pod(name: &str, more: &Value) -> Value {
    let mut spec = json!({
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": false,
        "containers": [{"name": "main", "image": BUSYBOX, "command": ["sleep", "86400"]}],
    });
    merge(&mut spec, more);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

pub fn pods(stem: &str, count: usize, more: &Value) -> Vec<Value> {
    (0..count).map(|n| pod(&format!("{stem}-{n}"), more)).collect()
}

/// Returns the part of a pod's spec that lets the scheduler choose only this node.
pub fn only_on(node: &str) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": node}})
}

/// The pods of the default namespace, counted.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Pods {
    pub running: usize,
    /// The scheduler has found no node for them.
    pub unschedulable: usize,
    /// They are bound to a node, and are not running.
    pub stuck: usize,
}

impl Pods {
    pub fn running(running: usize) -> Self {
        Self { running, ..Self::default() }
    }

    pub fn of(cluster: &Cluster) -> Result<Self> {
        let mut count = Self::default();
        for pod in cluster.list("pods")? {
            if pod["status"]["phase"] == "Running" {
                count.running += 1;
            } else if pod["spec"]["nodeName"].is_string() {
                count.stuck += 1;
            } else if pod["status"]["conditions"][0]["reason"] == "Unschedulable" {
                count.unschedulable += 1;
            }
        }
        Ok(count)
    }

    pub fn reached_in(&self, cluster: &Cluster) -> Result<()> {
        wait_for(&format!("{self:?}"), 3 * PATIENCE, || {
            let now = Self::of(cluster)?;
            ensure!(now == *self, "there are {now:?}");
            Ok(())
        })
    }
}

pub fn await_taint(cluster: &Cluster, node: &str, key: &str, wanted: bool) -> Result<()> {
    eventually(&format!("{key} to be {} {node}", if wanted { "on" } else { "off" }), || {
        let taints = cluster.get(&format!("node {node}"))?["spec"]["taints"].take();
        let found = taints.as_array().into_iter().flatten().any(|taint| taint["key"] == key);
        ensure!(found == wanted, "its taints are {taints}");
        Ok(())
    })
}

/// Waits for an Event that has all the words, about an object whose name has the given start.
pub fn await_event(cluster: &Cluster, about: &str, reason: &str, words: &[&str]) -> Result<()> {
    eventually(&format!("an Event {reason} about {about} with {words:?}"), || {
        let events = cluster.list(&format!("events -A --field-selector reason={reason}"))?;
        let is_about = |event: &&Value| {
            event["involvedObject"]["name"].as_str().is_some_and(|name| name.starts_with(about))
        };
        let messages: Vec<_> =
            events.iter().filter(is_about).filter_map(|event| event["message"].as_str()).collect();
        let has_words = |message: &&str| words.iter().all(|word| message.contains(word));
        ensure!(messages.iter().any(has_words), "there are only {messages:?}");
        Ok(())
    })
}
