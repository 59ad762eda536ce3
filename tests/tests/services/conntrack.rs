//! The UDP flows that kube-proxy leaves behind when it is removed.

use std::net::SocketAddr;

use podlane_tests::{
    Connection, Context, Echo, Family, KubeProxy, Protocol, Result, Spec, TestLab, ensure,
    eventually,
};
use serde_json::json;

use crate::objects::{PORT, Service, both_protocols, pod};

/// Removes kube-proxy and its rules, and waits until the agent has cleared its flows away.
pub fn remove_kube_proxy(lab: &TestLab, node: &str) -> Result<()> {
    let await_warning = |stands: bool| {
        eventually("the agent to notice whether kube-proxy runs", || {
            let warnings = lab.podlane(node, &["status"])?["warnings"].to_string();
            ensure!(warnings.contains("KubeProxyRunning") == stands, "{warnings}");
            Ok(())
        })
    };
    await_warning(true)?;
    // The process goes last, so the agent has cleared the flows by the time that its warning ends.
    let kube_proxy = lab.service(node, "kube-proxy")?;
    kube_proxy.signal("STOP")?;
    lab.sh(node, "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy")?;
    kube_proxy.kill()?;
    await_warning(false)?;
    wait_for_removal(lab, node)
}

/// Waits until a node's conntrack table has no UDP entry that rewrites the destination.
fn wait_for_removal(lab: &TestLab, node: &str) -> Result<()> {
    let is_translated = |entry: &&str| {
        // Each field appears twice: for the requests, and then for the replies.
        let field =
            |name, nth| entry.split(' ').filter_map(|word| word.strip_prefix(name)).nth(nth);
        (field("dst=", 0), field("dport=", 0)) != (field("src=", 1), field("sport=", 1))
    };
    eventually("kube-proxy's conntrack entries to be removed", || {
        let entries = lab.sh(node, "cat /proc/net/nf_conntrack")?;
        let left = entries.lines().filter(|entry| entry.contains(" udp ")).find(is_translated);
        ensure!(left.is_none(), "{node} still has {left:?}");
        Ok(())
    })
}

/// While both proxies run, kube-proxy translates the node's own connections. Its conntrack entries
/// outlive its rules.
///
/// An outside client's flow from before the switch looks like one that the node has opened.
#[test]
fn udp_flows_that_kube_proxy_translated_move_to_podlane_once_it_has_gone() -> Result<()> {
    let kube_proxy = KubeProxy::Nftables.with_values(json!({"minReadySeconds": 0}));
    let lab = TestLab::up(Spec::workers(1).kubernetes(kube_proxy))?;
    let (cluster, node) = (lab.cluster()?, lab.netns("node1")?);
    // The entry must not simply expire, however slow the machine is.
    node.set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600")?;
    node.set_sysctl("netfilter/nf_conntrack_udp_timeout_stream", "3600")?;
    let service = Service::new("echo", 1, &[]).selecting(json!({"role": "backend"}));
    let ports = both_protocols(&json!({"containerPort": PORT}));
    cluster.apply(&[pod("backend", "node1", &ports), service.object_in(&[Family::V4])])?;
    let backend = eventually("the backend", || lab.pod("backend"))?;
    let _server = Echo::start(&backend.netns, PORT)?;
    eventually("both proxies to have the backend", || {
        let script = format!(
            "nft list table ip kube-proxy | grep -qwF {0} && podlane services | grep -qwF {0}",
            backend.ip
        );
        lab.sh("node1", &script)
    })?;

    let node_port = (lab.ip("node1")?, service.node_port());
    let outside = Connection::open(&lab.netns("peer")?, Protocol::Udp, node_port)?;
    outside.round_trip().context("from outside, through kube-proxy")?;
    cluster.install(&json!({"settings": {"services": {"mode": "ebpf"}}}))?;
    cluster.wait_until_ready()?;
    eventually("podlane to have the NodePort", || {
        lab.sh("node1", &format!("podlane services | grep -qF :{}/udp", node_port.1))
    })?;

    let from_port = |port| {
        let source = SocketAddr::new(Family::V4.any(), port);
        Connection::open_from(&node, source, Protocol::Udp, service.cluster_ip())?.round_trip()
    };
    from_port(20_000).context("beside kube-proxy")?;
    remove_kube_proxy(&lab, "node1")?;
    from_port(20_001).context("from an unused port")?;
    from_port(20_000).context("from the port that was used before")?;
    outside.round_trip().context("from outside, on the flow that kube-proxy had").map(drop)
}
