//! `podlane uninstall`.

use podlane_tests::{
    Connection, Context, Echo, EniSpec, Fault, INTERNET, Protocol, Result, Spec, TestLab,
    eventually,
};

use crate::podlane;

/// The node's links, addresses, rules, routes, sysctls, pins and files.
fn state(lab: &TestLab) -> Result<String> {
    let script =
        "ip -4 -brief address; ip -oneline link; ip -4 rule; ip -4 route show table all; tc qdisc
        grep -r . /proc/sys/net/ipv4/conf /proc/sys/net/ipv4/ip_forward; nft list ruleset
        find /sys/fs/bpf /var/lib /run/ -path '*podlane*' -not -path '/run/bin/*' -not -path \"$0*\"
        find /opt/cni /etc/cni -type f 2>/dev/null || true";
    lab.sh("node1", &script.replace("$0", &lab.folder().to_string_lossy()))
}

#[test]
fn uninstall_waits_for_the_agent_and_the_pods_and_then_leaves_nothing() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1).no_agent().settings("{pool: {warmEnis: 1}, mtu: {eni: 8000}}"),
    )?;
    let (before, agent) = (state(&lab)?, lab.agent("node1")?);
    agent.start()?;
    let (pod, _) = lab.pods_on_two_enis("node1")?;
    let _server = Echo::start(&lab.netns("internet")?, 80)?;

    let (passed, said) = podlane(&lab, "uninstall --force")?;
    assert!(!passed && said.contains("stop the agent first"), "{said}");
    agent.stop()?;
    let (passed, said) = podlane(&lab, "uninstall")?;
    assert!(!passed && said.contains("default/node1-0") && said.contains("--force"), "{said}");
    Connection::once(&pod.netns, Protocol::Tcp, (INTERNET, 80))?;

    // The agent may have been stopped between a detach and its delete.
    let tag = "node.k8s.amazonaws.com/instance_id";
    let left = EniSpec::detached().tag("node.k8s.amazonaws.com/createdAt", "2020-01-01T00:00:00Z");
    lab.fault(Fault::AddEni(left.tag(tag, &lab.node("node1")?.instance_id)))?;
    for _ in 0..2 {
        let (passed, said) = podlane(&lab, "uninstall --force")?;
        assert!(passed, "{said}");
    }
    eventually("the node to be as it was", || {
        let after = state(&lab)?;
        let differs = |line: &&str| {
            before.lines().any(|old| old == *line) != after.lines().any(|new| new == *line)
        };
        let changed: Vec<_> = before.lines().chain(after.lines()).filter(differs).collect();
        anyhow::ensure!(changed.is_empty(), "these lines differ: {changed:#?}");
        Ok(())
    })?;
    let cloud = lab.status()?;
    assert_eq!(
        (cloud.nodes[0].enis.len(), cloud.nodes[0].addresses().len(), cloud.detached_enis.len()),
        (1, 0, 0)
    );
    Ok(())
}

#[test]
fn the_enis_can_be_left_for_aws_node() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("pool: {warmIps: 12}"))?;
    let held = || anyhow::Ok(lab.node("node1")?.addresses().len());
    eventually("the pool to fill", || (held()? == 12).then_some(()).context("it has not"))?;
    lab.agent("node1")?.stop()?;
    let (passed, said) = podlane(&lab, "uninstall --keep-enis")?;
    assert!(passed && lab.conflist("node1").is_err(), "{said}");
    assert_eq!((lab.node("node1")?.enis.len(), held()?), (2, 12));
    Ok(())
}
