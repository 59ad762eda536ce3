//! What operators see of an IPv6 node, and what `uninstall` leaves of it.

use podlane_tests::{Connection, Echo, Protocol, Result, TestLab, eventually};
use serde_json::json;

use crate::{PEER, PORT, nodes};

#[test]
fn the_commands_and_the_metrics_know_both_families() -> Result<()> {
    let lab = TestLab::up(nodes(1))?;
    let (pod, _server) = (lab.add_pod("node1", "web")?, Echo::start(&lab.netns("peer")?, PORT)?);
    let prefix = lab.node("node1")?.enis[0].ipv6_prefixes[0].to_string();
    let open = |to| Connection::open(&pod.netns, Protocol::Tcp, (to, PORT));
    let _connections = [open(PEER)?, open(podlane_tests::PEER)?];

    let row = lab.podlane("node1", &["pods"])?[0].take();
    assert_eq!((&row["address"], &row["addresses"]), (&json!(pod.ip), &json!([pod.ip])));
    for command in ["status", "enis"] {
        let said = lab.sh("node1", &format!("podlane {command}"))?;
        assert!(said.contains(&prefix), "{said}");
    }
    let flows = |filter: &str| lab.sh("node1", &format!("podlane flows {filter}"));
    let ends = [format!("[{PEER}]:{PORT}"), format!("{}:{PORT}", podlane_tests::PEER)];
    let listed = |text: String| ends.each_ref().map(|end| text.contains(end));
    assert_eq!(listed(flows("--pod web")?), [true, true]);
    assert_eq!(listed(flows(&format!("--address {PEER}"))?), [true, false]);

    let (_, metrics) = lab.agent("node1")?.get(9712, "/metrics")?;
    assert!(metrics.contains("podlane_ipv6_addresses 1\n"), "{metrics}");
    let checks = lab.podlane("node1", &["doctor"])?;
    let mut checks = checks.as_array().into_iter().flatten();
    assert_eq!(checks.find(|check| check["status"] != "ok"), None);

    lab.sh("node1", "ip6tables -P FORWARD DROP")?;
    eventually("doctor to see the policy", || {
        let said = lab.sh("node1", "podlane doctor || true")?;
        anyhow::ensure!(said.contains("FORWARD"), "{said}");
        Ok(())
    })
}

#[test]
fn uninstall_leaves_the_node_as_it_was() -> Result<()> {
    let lab = TestLab::up(nodes(1).no_agent())?;
    let script = "ip -6 rule; ip -6 route show table all | grep -v '^local fe80' | sed 's/expires [0-9]*sec//'; ip -4 route
        ip -oneline link; grep -rs . /proc/sys/net/ipv6/conf || true; find /sys/fs/bpf -name podlane";
    let (before, agent) = (lab.sh("node1", script)?, lab.agent("node1")?);
    agent.start()?;
    lab.add_pod("node1", "web")?;
    agent.stop()?;
    lab.sh("node1", "podlane uninstall --force")?;
    eventually("the node to be as it was", || {
        let after = lab.sh("node1", script)?;
        let is_in = |text: &str, line| text.lines().any(|other| other == line);
        let lines = before.lines().chain(after.lines());
        let changed: Vec<_> = lines.filter(|&it| is_in(&before, it) != is_in(&after, it)).collect();
        anyhow::ensure!(changed.is_empty(), "these lines differ: {changed:#?}");
        Ok(())
    })
}
