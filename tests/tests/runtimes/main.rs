//! podlane, working and broken, under both major versions of containerd.

mod outages;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use podlane_tests::{
    BUSYBOX, Containerd, KubeProxy, NodeSpec, Result, Spec, TestLab, ensure, eventually, ping,
};
use serde_json::json;

const NODES: [(&str, Containerd); 2] = [("old", Containerd::V1), ("new", Containerd::V2)];

/// Wraps podlane's plugin in a script that records each verb that it has answered with success.
fn record_verbs(lab: &TestLab, node: &str) -> Result<()> {
    let (plugin, wrapper) =
        (lab.path(node, "/opt/cni/bin/podlane-cni")?, lab.path(node, "/opt/cni/bin/wrapper")?);
    fs::hard_link(&plugin, plugin.with_file_name("wrapped"))?;
    fs::write(&wrapper, "#!/bin/sh\n/opt/cni/bin/wrapped && echo \"$CNI_COMMAND\" >>/run/verbs\n")?;
    fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;
    Ok(fs::rename(wrapper, plugin)?)
}

/// Waits until `verb` is recorded, and returns all that are.
fn wait_for_verb(lab: &TestLab, node: &str, verb: &str) -> Result<String> {
    eventually(&format!("{verb} on {node}"), || {
        let verbs = fs::read_to_string(lab.path(node, "/run/verbs")?)?;
        ensure!(verbs.contains(verb), "there were only {verbs:?}");
        Ok(verbs)
    })
}

#[test]
fn under_both_versions_a_broken_agent_harms_no_pod_and_takes_no_new_one() -> Result<()> {
    let nodes = NODES.map(|(name, version)| NodeSpec::new(name).containerd(version));
    let lab = TestLab::up(Spec::of(nodes).kubernetes(KubeProxy::Iptables))?;
    let cluster = lab.cluster()?;
    for (node, version) in NODES {
        let info = &cluster.get(&format!("node {node}"))?["status"]["nodeInfo"];
        let runtime = info["containerRuntimeVersion"].as_str().unwrap_or_default();
        assert!(runtime.starts_with(&format!("containerd://{}.", version.major())), "{runtime}");
        let spec = json!({"spec": {"nodeName": node, "terminationGracePeriodSeconds": 0}});
        cluster
            .run(&format!("run on-{node} --image={BUSYBOX} --overrides={spec} -- sleep 9999"))?;
    }
    cluster.run("wait pods --all --for=condition=Ready --timeout=3m")?;
    ping(&lab.netns("on-old")?, lab.ip("on-new")?)?;

    outages::each_is_harmless_and_heals(&lab, &cluster)?;

    NODES.iter().try_for_each(|(node, _)| record_verbs(&lab, node))?;
    wait_for_verb(&lab, "new", "STATUS")?;
    cluster.run("delete pods --all")?;
    let verbs = wait_for_verb(&lab, "old", "DEL")?;
    assert!(!verbs.contains("STATUS"), "{verbs}");
    Ok(())
}
