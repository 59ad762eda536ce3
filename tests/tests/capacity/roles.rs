//! A node's pool follows its labels, its taints and the settings, with no restart.

use podlane_tests::*;
use serde_json::json;

use crate::kube::*;
use crate::support::{assert_says, settles_at, with_short_cooldown};

#[test]
fn without_settings_control_planes_hold_nothing_and_still_run_pods() -> Result<()> {
    // Only the first has an EC2 tag. The others are known by their taint and label.
    let untagged = |name| NodeSpec { tags: Tags::new(), ..NodeSpec::control_plane(name) };
    let spec = Spec::workers(3).node(NodeSpec::control_plane("cp1"));
    let (lab, cluster) = cluster_of(spec.node(untagged("cp2")).node(untagged("cp3")))?;
    for worker in ["node1", "node2", "node3"] {
        settles_at(&lab, worker, 1, 2)?;
    }
    let by_control_plane = |call: &Call| call.node.as_ref().is_some_and(|n| n.starts_with("cp"));
    assert!(!lab.calls()?.iter().any(|call| call.is_mutating() && by_control_plane(call)));

    let mut tolerant = only_on("cp2");
    tolerant["tolerations"] = json!([{"key": "node-role.kubernetes.io/control-plane"}]);
    cluster.apply(&[pod("dns", &tolerant)])?;
    Pods::running(1).reached_in(&cluster)?;
    assert_eq!(lab.node("cp2")?.addresses(), [lab.pod("dns")?.ip]);
    for (node, addresses) in [("cp1", 0), ("cp2", 1), ("cp3", 0)] {
        settles_at(&lab, node, 1, addresses)?;
    }
    Ok(())
}

const PROFILES: &str = "pool: {warmIps: 0}
profiles:
  - {name: gpu, match: {labels: {role: gpu}}, pool: {warmIps: 5}}
  - {name: custom, match: {labels: {role: custom}}, pool: {warmIps: 1, customNetworking: true}}";

#[test]
fn a_running_agent_follows_its_node_and_says_why_a_pod_cannot_start() -> Result<()> {
    let taints = json!([{"key": "podlane.io/not-ready", "effect": "NoSchedule"}]);
    let node = NodeSpec::new("node1").kubelet_config(json!({"registerWithTaints": taints}));
    let spec = Spec::of([node]).instance_type("t3.small").settings(&with_short_cooldown(PROFILES));
    let spec = spec.subnet(SubnetSpec::new("pods", "100.64.0.0/24")).security_group("pods");
    let (lab, cluster) = cluster_of(spec)?;
    await_taint(&cluster, "node1", "podlane.io/not-ready", false)?;

    a_late_label_changes_the_pool(&lab, &cluster)?;
    a_leaving_node_returns_addresses_but_detaches_no_eni(&lab, &cluster)?;
    an_eni_config_places_the_pods(&lab, &cluster)?;
    a_failed_add_raises_an_event(&lab, &cluster)?;
    bad_settings_raise_an_event_and_change_nothing(&lab, &cluster)?;

    let agent = cluster.get(&format!("pod {} -n kube-system", cluster.agent_pod("node1")?))?;
    assert_eq!(agent["status"]["containerStatuses"][0]["restartCount"], 0);
    Ok(())
}

fn a_late_label_changes_the_pool(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    settles_at(lab, "node1", 1, 0)?;
    cluster.run("label node node1 role=gpu")?;
    settles_at(lab, "node1", 2, 5)?;
    assert_says(&lab.sh("node1", "podlane status")?, &["gpu", "label role=gpu"]);
    Ok(())
}

fn a_leaving_node_returns_addresses_but_detaches_no_eni(
    lab: &TestLab,
    cluster: &Cluster,
) -> Result<()> {
    for (leave, stay) in [
        ("cordon node1", "uncordon node1"),
        (
            "taint node node1 karpenter.sh/disrupted:NoSchedule",
            "taint node node1 karpenter.sh/disrupted-",
        ),
        (
            "taint node node1 ToBeDeletedByClusterAutoscaler=1:NoSchedule",
            "taint node node1 ToBeDeletedByClusterAutoscaler-",
        ),
    ] {
        cluster.run(leave)?;
        settles_at(lab, "node1", 2, 0)?;
        cluster.run(stay)?;
        settles_at(lab, "node1", 2, 5)?;
    }
    assert!(!lab.status()?.ec2_calls.contains_key("DetachNetworkInterface"));
    Ok(())
}

fn an_eni_config_places_the_pods(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    cluster.run("label --overwrite node node1 role=custom k8s.amazonaws.com/eniConfig=zone-a")?;
    let (subnet, groups) = (subnet_id("pods"), vec![security_group_id("pods")]);
    cluster.apply(&[json!({
        "apiVersion": "crd.k8s.amazonaws.com/v1alpha1",
        "kind": "ENIConfig",
        "metadata": {"name": "zone-a"},
        "spec": {"subnet": subnet, "securityGroups": groups},
    })])?;
    eventually("an ENI in the ENIConfig's subnet", || {
        ensure!(lab.node("node1")?.enis.iter().any(|eni| eni.subnet_id == subnet), "none");
        Ok(())
    })?;
    // Removing aws-node can do this.
    cluster.run("delete customresourcedefinition eniconfigs.crd.k8s.amazonaws.com")?;
    await_event(cluster, "node1", "EniConfigDeleted", &[])?;
    cluster.apply(&[pod("custom", &json!({}))])?;
    Pods::running(1).reached_in(cluster)?;
    let node = lab.node("node1")?;
    let eni = node.eni_of(lab.pod("custom")?.ip).context("no ENI has the pod's address")?;
    assert_eq!((&eni.subnet_id, &eni.security_groups), (&subnet, &groups));
    cluster.run("delete pod custom")?;
    cluster.run("label node node1 role-")?;
    settles_at(lab, "node1", 1, 0)
}

fn a_failed_add_raises_an_event(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    lab.fault(Fault::Deny(Calls::to("AssignPrivateIpAddresses")))?;
    let bound = json!({"nodeName": "node1"});
    let mut secured = pod("secured", &bound);
    secured["spec"]["containers"][0]["resources"] =
        json!({"limits": {"vpc.amazonaws.com/pod-eni": 1}});
    cluster.apply(&[pod("denied", &bound), secured])?;
    await_event(cluster, "denied", "IamDenied", &["ec2:AssignPrivateIpAddresses"])?;
    await_event(cluster, "denied", "FailedCreatePodSandBox", &["IAM denies"])?;
    await_event(cluster, "secured", "FailedCreatePodSandBox", &["pod-eni", "security groups"])?;

    lab.fault(Fault::Clear)?;
    Pods { running: 1, stuck: 1, unschedulable: 0 }.reached_in(cluster)?;
    assert!(lab.pod("secured").is_err(), "a pod runs without its security groups");
    cluster.run("delete pod denied secured").map(drop)
}

fn bad_settings_raise_an_event_and_change_nothing(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    let patch = json!({"data": {"settings.yaml": "pool:\n  warmIp: 9\n"}});
    cluster.kubectl([
        "-n",
        "kube-system",
        "patch",
        "configmap",
        "podlane",
        "-p",
        &patch.to_string(),
    ])?;
    await_event(cluster, "node1", "InvalidSettings", &["line 2", "warmIps"])?;
    cluster.run("label node node1 role=gpu")?;
    settles_at(lab, "node1", 2, 5)
}
