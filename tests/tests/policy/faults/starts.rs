//! Agents and pods that start while the API server cannot tell them everything.

use std::thread;
use std::time::{Duration, Instant};

use podlane_tests::{ApiFault, Context, PodSpec, Protocol, Result, Stream, ensure, eventually};
use serde_json::json;

use super::rig::{NODES, Rig, SMALL_NODE};
use super::workload::{PORT, pod_object};
use crate::kinds::{
    APPLICATION_POLICY, CLUSTER_POLICY, DEFINITION, EKS_CLUSTER_POLICY, NETWORK_POLICY,
    admin_denial, deny_all, in_namespace,
};
use crate::probe::{await_calls, check_calls, probes_of, while_probing};

/// By how much the bindings are older than the roles.
const HEAD_START: Duration = Duration::from_secs(10);

/// The agents also meet 403 at their first start.
pub fn agents_whose_bindings_come_before_their_roles_enforce(rig: &Rig) -> Result<()> {
    let bound = Instant::now();
    rig.cluster.run("delete clusterroles --selector app.kubernetes.io/managed-by=Helm")?;
    NODES.iter().try_for_each(|node| rig.lab.agent(node)?.spawn())?;
    eventually("the agents to have been refused for a while", || {
        for node in NODES {
            ensure!(rig.lab.agent(node)?.log().contains("forbidden"), "{node} has met no 403");
        }
        ensure!(bound.elapsed() > HEAD_START);
        Ok(())
    })
    .and(rig.cluster.install(&json!({})))?;
    NODES.iter().try_for_each(|node| rig.lab.agent(node)?.wait_until_ready())?;

    rig.namespaces(["first", "bystanders"])?;
    let _policy = rig.create(deny_all("first"))?;
    let free = rig.start("bystanders/free", "node2", &json!({}))?;
    let isolated = rig.start("first/isolated", "node1", &json!({}))?;
    check_calls(&[free.calls(&isolated, false), isolated.calls(&free, true)])
}

/// The node has just booted, and has never seen a policy.
pub fn a_pod_without_a_uid_is_not_static(rig: &Rig) -> Result<()> {
    let faults = rig.inject(SMALL_NODE, &[NETWORK_POLICY], ApiFault::Cut);
    rig.lab.agent(SMALL_NODE)?.start()?;
    rig.namespaces(["no-uid"])?;
    let _policy = rig.create(deny_all("no-uid"))?;
    let client = rig.start("bystanders/client", "node1", &json!({}))?;
    let sandbox = |namespace: &str, name: &str, uid: &str| {
        let spec = PodSpec { namespace: namespace.into(), uid: Some(uid.into()), ..name.into() };
        rig.sandbox(pod_object(&format!("{namespace}/{name}"), SMALL_NODE, &json!({})), spec)
    };
    // kubelet gives a static pod a digest of its manifest for a uid.
    let mut static_pod = sandbox("kube-system", "static", "5f0c1d7be2a94c36b8d1e07a4f6c9d23")?;
    let mut nameless = sandbox("no-uid", "nameless", "")?;
    rig.api.create(&nameless.object)?;
    let refusal = thread::scope(|scope| {
        let refusal = scope.spawn(|| nameless.try_add());
        static_pod.add().context("a static pod starts without the policies")?;
        refusal.join().expect("it does not panic")
    })?;
    ensure!(refusal.is_some(), "a pod without a uid started without the policies");
    drop(faults);
    nameless.add()?;
    check_calls(&[client.calls(&nameless, false), nameless.calls(&client, true)])
}

/// The cluster gets ClusterNetworkPolicy while neither end's node can watch definitions.
pub fn a_kind_that_is_defined_unnoticed_binds_new_pods(rig: &Rig) -> Result<()> {
    let client = rig.start("bystanders/client", "node2", &json!({}));
    let faults = ["node1", "node2"].map(|node| rig.inject(node, &[DEFINITION], ApiFault::Stall));
    for kind in [CLUSTER_POLICY, EKS_CLUSTER_POLICY, APPLICATION_POLICY] {
        rig.api.create(&kind.definition())?;
    }
    let client = client?;
    rig.namespaces(["defined"])?;
    let denial = admin_denial("defined", "defined", "ingress", &in_namespace("bystanders"));
    let _policy = rig.create(denial)?;
    let mut server = rig.prepare(pod_object("defined/server", "node1", &json!({})))?;
    if server.try_add()?.is_none() {
        check_calls(&[client.calls(&server, false)]).context("while the watch is stalled")?;
    }
    drop(faults);
    if !server.is_running() {
        server.add()?;
    }
    check_calls(&[client.calls(&server, false), server.calls(&client, true)])
}

pub fn a_pod_under_a_new_policy_is_isolated_right_after_an_outage(rig: &Rig) -> Result<()> {
    let near = rig.start("bystanders/near", "node1", &json!({}))?;
    let far = rig.start("bystanders/far", "node2", &json!({}))?;
    await_calls(&[near.calls(&far, true)])?;
    let pause = Duration::from_millis(50);
    let stream = Stream::with_pause(&near.pod.netns, Protocol::Udp, (far.ip(), PORT), pause)?;
    while_probing(&probes_of(&[far.calls(&near, true)]), || {
        rig.cluster.stop_api_server()?;
        let noticed = eventually("the agent to notice the outage", || {
            let problems = ["WatchBehind", "ApiServerUnreachable"];
            ensure!(
                problems.iter().any(|it| rig.problem("node1", it).is_ok_and(|it| !it.is_empty()))
            );
            Ok(())
        });
        rig.cluster.start_api_server().and(noticed)
    })?;
    rig.namespaces(["after-outage"])?;
    let _policy = rig.create(deny_all("after-outage"))?;
    let isolated = rig.start_unreported("after-outage/isolated", "node1", &json!({}))?;
    let forbidden = [near.calls(&isolated, false), far.calls(&isolated, false)];
    check_calls(&forbidden)?;
    while_probing(&probes_of(&forbidden), || await_calls(&[isolated.calls(&far, true)]))?;
    stream.finish().map(drop)
}
