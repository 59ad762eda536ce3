//! The watchdog as a plain process, behind a proxy that can stall its watches. The test plays the agents.

use std::{thread::sleep, time::Duration};

use podlane_tests::*;
use serde_json::json;

const NODES: [&str; 2] = ["node1", "node2"];
const TAINT: &str = "podlane-agent-not-ready";
/// The watchdog's grace, and two of its rounds.
const LONG_ENOUGH: Duration = Duration::from_secs(25);

fn set_ready(cluster: &Cluster, node: &str, is_ready: bool) -> Result<()> {
    let condition = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
    let path = format!("/api/v1/namespaces/kube-system/pods/agent-{node}/status");
    cluster.api()?.call("PATCH", &path, &json!({"status": {"conditions": [condition]}})).map(drop)
}

fn closed_nodes(cluster: &Cluster) -> Result<usize> {
    Ok(cluster
        .list("nodes")?
        .iter()
        .filter(|node| node["spec"].to_string().contains(TAINT))
        .count())
}

#[test]
fn it_acts_only_on_what_is_current_and_closes_at_most_half_of_the_nodes() -> Result<()> {
    let lab = TestLab::up(Spec::workers(NODES.len()).no_agent().kubernetes(KubeProxy::None))?;
    let cluster = lab.cluster()?;
    cluster.prepare_for_plain_agents()?;
    for node in NODES {
        let conditions =
            ["Ready", "PodlaneMaxPodsMismatch"].map(|kind| json!({"type": kind, "status": "True"}));
        let status = json!({"status": {"conditions": conditions}});
        cluster.api()?.call("PATCH", &format!("/api/v1/nodes/{node}/status"), &status)?;
        let metadata = json!({"name": format!("agent-{node}"), "labels": {"app.kubernetes.io/name": "podlane"}});
        let spec = json!({"nodeName": node, "serviceAccountName": "podlane", "containers": [{"name": "agent", "image": BUSYBOX}]});
        cluster.api()?.create_pod("kube-system", &json!({"metadata": metadata, "spec": spec}))?;
        set_ready(&cluster, node, node == "node2")?;
    }
    let proxy = cluster.start_fault_proxy(7001)?;
    cluster.mount_service_account("node1", "podlane-watchdog")?;
    let mut watchdog = lab.service("node1", "watchdog")?.launcher(bin_dir()?.join("podlane"))?;
    watchdog.arg("watchdog").env("CLUSTER_ENDPOINT", proxy.endpoint()).run()?;
    eventually("its watches to be current", || {
        ensure!(proxy.watches("nodes") > 0 && proxy.watches("pods") > 1);
        Ok(())
    })?;

    proxy.inject("pods", ApiFault::Stall);
    set_ready(&cluster, "node1", true)?;
    sleep(LONG_ENOUGH);
    assert_eq!(closed_nodes(&cluster)?, 0, "a healthy node was closed");

    NODES.iter().try_for_each(|node| set_ready(&cluster, node, false))?;
    proxy.clear();
    eventually("a node to be closed", || {
        (closed_nodes(&cluster)? > 0).then_some(()).context("none is")
    })?;
    sleep(LONG_ENOUGH);
    assert_eq!(closed_nodes(&cluster)?, 1);
    Ok(())
}
