//! Objects that the API server stores, and that a strict parser refuses. Any tenant can make them.

use podlane_tests::{Context, Result, Run, ensure, eventually, ipv4};
use serde_json::{Value, json};

use super::rig::{Rig, SMALL_NODE, Temporary};
use super::rules::service;
use super::workload::{PORT, Workload, pod_object};
use crate::kinds::{NAMESPACE, NETWORK_POLICY, NODE, admin_denial, deny_all};
use crate::probe::{await_calls, check_calls};
use crate::site::with;

const FAR_FUTURE: &str = "9999-12-31T23:59:59Z";
const DEPTH: usize = 140;

fn managed(object: Value, time: &str, fields: &Value) -> Value {
    let entry = json!({
        "manager": "tenant", "operation": "Update", "apiVersion": object["apiVersion"], "time": time,
        "fieldsType": "FieldsV1", "fieldsV1": fields,
    });
    with(object, &json!({"metadata": {"managedFields": [entry]}}))
}

fn deep(object: Value) -> Value {
    let fields = (0..DEPTH).fold(json!({}), |inner, _| json!({"f:odd": inner}));
    managed(object, "2026-01-01T00:00:00Z", &fields)
}

fn far_future(object: Value) -> Value {
    managed(object, FAR_FUTURE, &json!({"f:odd": {}}))
}

/// Creates an object, and makes sure that the API server has kept what is odd about it.
fn create_odd(rig: &Rig, object: &Value) -> Result<()> {
    let stored = rig.api.create(object)?;
    ensure!(stored.contains(FAR_FUTURE) || stored.matches("f:odd").count() == DEPTH, stored);
    Ok(())
}

/// It takes the place of the small node's agent, since a node has one ServiceAccount's token.
fn start_watchdog(rig: &Rig) -> Result<()> {
    let watchdog = rig.lab.service(SMALL_NODE, "watchdog")?;
    watchdog.stop()?;
    let endpoint = rig.proxy(SMALL_NODE).endpoint();
    watchdog.launcher("podlane")?.arg("watchdog").env("CLUSTER_ENDPOINT", endpoint).run().map(drop)
}

fn unbound_pod(name: &str) -> Value {
    pod_object(name, "", &json!({}))
}

/// The watchdog gives a toleration to a critical pod that fits nowhere.
fn watchdog_admits_a_critical_pod(rig: &Rig, name: &str) -> Result<()> {
    let critical = json!({"spec": {"priorityClassName": "system-cluster-critical"}});
    let pod = with(unbound_pod(&format!("kube-system/{name}")), &critical);
    let _pod = rig.create(pod.clone())?;
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    rig.api.patch(&pod, &json!({"status": {"conditions": [condition]}}))?;
    eventually("the watchdog's toleration", || {
        ensure!(rig.api.get(&pod)?["spec"]["tolerations"].to_string().contains("podlane"));
        Ok(())
    })
}

/// Makes a Node that looks as if its agent had died.
fn node_with_a_dead_agent<'a>(rig: &'a Rig, name: &str) -> Result<[Temporary<'a>; 2]> {
    let conditions = [("Ready", "True"), ("PodlaneMaxPodsMismatch", "False")]
        .map(|(kind, status)| json!({"type": kind, "status": status}));
    let node = NODE.object(name, &json!({"status": {"conditions": conditions}}));
    let labels = json!({"app.kubernetes.io/name": "podlane"});
    Ok([rig.create(node)?, rig.create(pod_object(&format!("kube-system/{name}"), name, &labels))?])
}

/// New pods, policies and Services take effect on the first node, and so do changes for old pods.
fn changes_take_effect(rig: &Rig, client: &Workload<'_>, round: u8) -> Result<()> {
    let namespace = format!("after-odd{round}");
    rig.namespaces([&namespace])?;
    let server = rig.start(&format!("{namespace}/server"), "node1", &json!({}))?;
    let [service, slice] = service(&format!("{namespace}/web"), &server, &[("web", 80, PORT)]);
    let cluster_ip = ipv4(172, 20, 2, round);
    let service = with(service, &json!({"spec": {"clusterIP": cluster_ip}}));
    let _objects = [rig.create(service)?, rig.create(slice)?];
    await_calls(&[(&client.pod.netns, (cluster_ip, 80), true)]).context("a new Service")?;
    let _policy = rig.create(deny_all(&namespace))?;
    await_calls(&[client.calls(&server, false)]).context("a new policy")?;
    watchdog_admits_a_critical_pod(rig, &format!("critical{round}"))
}

pub fn deep_and_far_future_objects_stop_nothing(rig: &Rig) -> Result<()> {
    rig.lab.agent(SMALL_NODE)?.stop()?;
    rig.cluster.mount_service_account(SMALL_NODE, "podlane-watchdog")?;
    start_watchdog(rig)?;
    watchdog_admits_a_critical_pod(rig, "critical").context("before any odd object")?;
    rig.namespaces(["deep", "future"])?;
    let client = rig.start("bystanders/client", "node1", &json!({}))?;
    // This makes the first node watch Nodes.
    let no_node = json!({"nodes": {"matchLabels": {"no": "node"}}});
    let _policy = rig.create(admin_denial("no-node", "bystanders", "egress", &no_node))?;

    let short_lived = deep(NETWORK_POLICY.with_spec("deep/gone", &json!({"podSelector": {}})));
    create_odd(rig, &short_lived)?;
    rig.api.delete(&short_lived)?;
    let [service, slice] = service("future/web", &client, &[("web", 80, PORT)]);
    let pods = [unbound_pod("future/unbound"), pod_object("future/far", "node2", &json!({}))];
    let others = [service, slice, deny_all("future"), NODE.named("future"), NAMESPACE.named("odd")];
    let odd = pods.into_iter().chain(others).map(far_future).chain([deep(deny_all("deep"))]);
    odd.into_iter().try_for_each(|object| create_odd(rig, &object))?;

    let mut in_future = rig.prepare(far_future(pod_object("future/near", "node1", &json!({}))))?;
    in_future.add()?;
    let in_deep = rig.start("deep/near-too", "node1", &json!({}))?;
    let odd_policies = [client.calls(&in_future, false), client.calls(&in_deep, false)];
    check_calls(&odd_policies).context("the odd policies are enforced")?;
    changes_take_effect(rig, &client, 1).context("after the watches have brought them")?;

    rig.lab.agent("node1")?.kill()?;
    rig.lab.agent("node1")?.start()?;
    start_watchdog(rig)?;
    // The watchdog closes at most half of the nodes that have agents' pods.
    let _dead = [node_with_a_dead_agent(rig, "dead")?, node_with_a_dead_agent(rig, "dead-too")?];
    changes_take_effect(rig, &client, 2).context("after the lists have brought them")?;
    check_calls(&odd_policies).context("the odd policies are still enforced")?;
    eventually("the watchdog's taint", || {
        let taints = rig.api.get(&NODE.named("dead"))?["spec"]["taints"].to_string();
        ensure!(taints.contains("podlane-agent-not-ready"), "the taints are {taints}");
        Ok(())
    })
}
