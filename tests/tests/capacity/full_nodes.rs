//! Nodes whose kubelet admits far more pods than they have addresses.

use std::collections::BTreeSet;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::kube::*;
use crate::support::with_short_cooldown;

pub fn workload(kind: &str, name: &str, more: &Value) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod(name, &json!({}))["spec"]});
    let mut spec = json!({"selector": {"matchLabels": labels}, "template": template});
    merge(&mut spec, more);
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// The pods of the Deployment that kubelet has ever started a container for.
fn ever_started(cluster: &Cluster) -> Result<BTreeSet<String>> {
    let events = cluster.list("events --field-selector reason=Started")?;
    let names = events.iter().filter_map(|event| event["involvedObject"]["name"].as_str());
    Ok(names.filter(|name| name.starts_with("web-")).map(String::from).collect())
}

#[test]
fn a_burst_strands_no_pod_and_leaves_room_for_daemon_sets_and_a_critical_pod() -> Result<()> {
    let node = |name| {
        NodeSpec::new(name).instance_type("t3.small").kubelet_config(json!({"maxPods": 110}))
    };
    let values = json!({"clusterEndpoint": API_SERVER.to_string()});
    let spec = Spec::of([node("node1"), node("node2")]).settings(&with_short_cooldown(""));
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let cluster = lab.cluster()?;
    cluster.apply(&[workload("DaemonSet", "logs", &json!({}))])?;
    Pods::running(2).reached_in(&cluster)?;

    // Each node has nine addresses: one for the DaemonSet, seven for the Deployment and one kept.
    cluster.apply(&[workload("Deployment", "web", &json!({"replicas": 30}))])?;
    let full = Pods { running: 2 + 14, unschedulable: 16, stuck: 0 };
    full.reached_in(&cluster)?;
    await_event(&cluster, "web-", "PodReturned", &["has no address for this pod"])?;

    cluster.run("set env daemonset/logs RELEASE=2")?;
    wait_for("the rollout to reach both nodes", 2 * PATIENCE, || {
        let pods = cluster.list("pods --selector app=logs")?;
        let is_new =
            |pod: &Value| has_condition(pod, "Ready") && pod.to_string().contains("RELEASE");
        ensure!(pods.len() == 2 && pods.iter().all(is_new), "it has not");
        Ok(())
    })?;
    full.reached_in(&cluster)?;

    cluster.apply(&[pod("dns", &json!({"priorityClassName": "system-cluster-critical"}))])?;
    Pods { running: full.running + 1, ..full }.reached_in(&cluster)?;
    let running: BTreeSet<_> = lab.pods()?.into_iter().map(|pod| pod.name).collect();
    let started = ever_started(&cluster)?;
    assert!(
        !started.is_empty() && started.is_subset(&running),
        "{started:?} are not all in {running:?}"
    );
    Ok(())
}
