//! No pod lands on a node that has no address for it.

use std::process::Command;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::kube::*;
use crate::support::{assert_says, with_short_cooldown};

/// A small type, to keep the tests short. As on any type, kubelet's standard limit is two more than
/// the node's addresses.
const TYPE: &str = "t3.small";
const ADDRESSES: usize = 9;

fn await_advertised(cluster: &Cluster, node: &str, addresses: usize) -> Result<()> {
    eventually(&format!("{node} to advertise {addresses} addresses"), || {
        let allocatable = cluster.get(&format!("node {node}"))?["status"]["allocatable"].take();
        ensure!(
            allocatable["podlane.io/address"] == json!(addresses.to_string()),
            "it has {allocatable}"
        );
        Ok(())
    })
}

fn await_profile_limit(lab: &TestLab, pods: usize) -> Result<()> {
    eventually("the new limit to reach the agent", || {
        ensure!(lab.podlane("node1", &["status"])?["profile"]["max_pods"] == pods, "it has not");
        Ok(())
    })
}

/// Each pod's name, address and containers, which a restart would change.
fn identities(cluster: &Cluster) -> Result<String> {
    let columns =
        "NAME:.metadata.name,IP:.status.podIP,ID:.status.containerStatuses[*].containerID";
    cluster.run(&format!("get pods --output custom-columns={columns}"))
}

#[test]
fn in_exact_mode_a_burst_strands_no_pod_and_a_lower_cap_kills_none() -> Result<()> {
    let node = |name| {
        NodeSpec::new(name).instance_type(TYPE).kubelet_config(json!({"maxPods": ADDRESSES + 2}))
    };
    // With no taint, the resource alone must hold the scheduler back.
    let settings = with_short_cooldown("capacity: {advertise: true, taint: false}");
    let (lab, cluster) = cluster_of(Spec::of([node("node1")]).settings(&settings))?;
    await_advertised(&cluster, "node1", ADDRESSES)?;

    // A pod from before the injection holds an address without requesting one.
    cluster.apply(&[pod("early", &json!({}))])?;
    await_advertised(&cluster, "node1", ADDRESSES - 1)?;
    cluster.run("delete pod early")?;
    await_advertised(&cluster, "node1", ADDRESSES)?;

    let injection = json!({"addressInjection": {"enabled": true}});
    cluster.install(&injection)?;
    cluster.run("label namespace default podlane.io/inject-address=true")?;
    eventually("the policy to take effect", || {
        let trial =
            cluster.run(&format!("run trial --image {BUSYBOX} --dry-run=server -o json"))?;
        ensure!(trial.contains("podlane.io/address"), "a new pod requests no address");
        Ok(())
    })?;
    some_pods_are_left_alone(&cluster)?;
    cluster.apply(&pods("burst", ADDRESSES + 4, &json!({})))?;
    Pods { running: ADDRESSES, unschedulable: 4, stuck: 0 }.reached_in(&cluster)?;
    lab.add_node(node("node2"))?;
    Pods::running(ADDRESSES + 4).reached_in(&cluster)?;

    let before = identities(&cluster)?;
    let mut lowered = injection;
    lowered["settings"] = json!({"maxPods": 3});
    cluster.install(&lowered)?;
    await_profile_limit(&lab, 3)?;
    restart_kubelet(&cluster, &node("node1"))?;
    await_advertised(&cluster, "node1", ADDRESSES)?;
    assert_eq!(Pods::of(&cluster)?, Pods::running(ADDRESSES + 4));
    assert_eq!(identities(&cluster)?, before);

    // The advertised number falls to the new limit as pods are deleted.
    let deleted = lab.pods()?.into_iter().find(|pod| pod.node == "node1").context("no pod")?;
    cluster.run(&format!("delete pod {}", deleted.name))?;
    await_advertised(&cluster, "node1", ADDRESSES - 1)
}

fn some_pods_are_left_alone(cluster: &Cluster) -> Result<()> {
    cluster.run("label namespace kube-system podlane.io/inject-address=true")?;
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true});
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "1"}});
    for (namespace, overrides) in [
        ("kube-system", json!({})),
        ("kube-public", json!({})),
        ("default", json!({"spec": {"hostNetwork": true}})),
        ("default", json!({"metadata": {"ownerReferences": [owner]}})),
        ("default", json!({"metadata": mirror, "spec": {"nodeName": "node1"}})),
    ] {
        let line = format!("run trial -n {namespace} --image {BUSYBOX} --dry-run=server -o json");
        let trial = cluster.run(&format!("{line} --overrides {overrides}"))?;
        assert!(!trial.contains("podlane.io/address"), "{namespace} {overrides}");
    }
    Ok(())
}

#[test]
fn the_chart_refuses_an_injection_that_cannot_work() -> Result<()> {
    for (values, cause) in [
        ("addressInjection.enabled=true", "advertise"),
        ("addressInjection.enabled=true,settings.capacity.advertise=true", "does not serve"),
    ] {
        let mut helm = Command::new(tools::find("helm")?);
        helm.arg("template").arg(tools::repository().join("deploy/chart"));
        let refusal = helm.args(["--kube-version", "1.34.0", "--set", values]).run().err();
        let refusal = refusal.context("the chart was rendered")?.to_string();
        assert!(refusal.lines().skip(1).any(|line| line.contains(cause)), "{refusal}");
    }
    Ok(())
}

/// Restarts kubelet, and waits until it runs a new pod, which shows that it has admitted the old
/// ones again.
fn restart_kubelet(cluster: &Cluster, node: &NodeSpec) -> Result<()> {
    cluster
        .restart_kubelet(&node.clone().kubelet_flag(&format!("--max-pods={}", ADDRESSES + 3)))?;
    let mut witness = pod("witness", &json!({"nodeName": node.name, "hostNetwork": true}));
    witness["metadata"]["namespace"] = "kube-public".into();
    cluster.apply(&[witness])?;
    cluster.run("-n kube-public wait pod witness --for condition=Ready --timeout 3m").map(drop)
}

#[test]
fn the_taint_keeps_pods_from_a_full_subnet_and_from_a_node_at_its_profiles_limit() -> Result<()> {
    let capped = (NodeSpec::new("capped").tag("limit", "12"))
        .kubelet_config(json!({"maxPods": 12}))
        .kubelet_flag("--max-pods=29");
    let settings = with_short_cooldown(
        "profiles: [{name: small, match: {ec2Tags: {limit: '12'}}, maxPods: 12}]\ncapacity: {reserve: 0}",
    );
    let spec = Spec::of([NodeSpec::new("dry").subnet("small"), capped]).settings(&settings);
    let (lab, cluster) = cluster_of(spec.subnet(SubnetSpec::new("small", "10.0.32.0/26")))?;
    a_full_subnet_taints_the_node_until_addresses_return(&lab, &cluster)?;
    a_profiles_limit_holds_whatever_kubelet_was_told(&lab, &cluster)
}

fn a_full_subnet_taints_the_node_until_addresses_return(
    lab: &TestLab,
    cluster: &Cluster,
) -> Result<()> {
    lab.fault(Fault::FillSubnet { subnet: "small".into(), leave: 0 })?;
    let held = lab.node("dry")?.addresses().len();
    cluster.apply(&pods("last", held, &only_on("dry")))?;
    await_taint(cluster, "dry", ADDRESS_TAINT, true)?;

    cluster.apply(&pods("elsewhere", 3, &json!({})))?;
    cluster.apply(&[pod("patient", &only_on("dry"))])?;
    Pods { running: held + 3, unschedulable: 1, stuck: 0 }.reached_in(cluster)?;
    assert_eq!(lab.pods()?.iter().filter(|pod| pod.node == "capped").count(), 3);

    lab.fault(Fault::FreeSubnet { subnet: "small".into() })?;
    Pods::running(held + 4).reached_in(cluster)?;
    await_taint(cluster, "dry", ADDRESS_TAINT, false)?;
    cluster.run("delete pods --all").map(drop)
}

fn a_profiles_limit_holds_whatever_kubelet_was_told(
    lab: &TestLab,
    cluster: &Cluster,
) -> Result<()> {
    // podlane's own pod is the twelfth. Pods that name their node get past the taint.
    cluster.apply(&pods("bound", 12, &json!({"nodeName": "capped"})))?;
    await_taint(cluster, "capped", ADDRESS_TAINT, true)?;
    cluster.apply(&[pod("late", &only_on("capped"))])?;
    await_event(cluster, "bound", "PodLimit", &["maxPods is 12"])?;
    Pods { running: 11, unschedulable: 1, stuck: 1 }.reached_in(cluster)?;

    await_event(cluster, "capped", "MaxPodsMismatch", &["29", "12"])?;
    assert!(has_condition(&cluster.get("node capped")?, "PodlaneMaxPodsMismatch"));
    let mut doctor = lab.command("capped", "podlane")?;
    let report: Value = serde_json::from_slice(
        &doctor.args(["doctor", "--output", "json"]).output_for(b"")?.stdout,
    )?;
    let checks = report["checks"].as_array().context("no checks")?;
    let check = checks.iter().find(|check| check["name"] == "max-pods").context("no such check")?;
    assert_says(
        &check.to_string(),
        &["warn", "29 from the flag --max-pods", "overrides 12", "config.yaml"],
    );
    Ok(())
}
