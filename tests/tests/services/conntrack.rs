//! The conntrack entries that kube-proxy leaves behind when it is removed.

use std::net::SocketAddr;

use podlane_tests::{
    Connection, Context, Echo, Family, KubeProxy, Protocol, Result, Spec, TestLab, ensure,
    eventually,
};
use serde_json::json;

use crate::objects::{PORT, Service, both_protocols, pod};

/// Waits until a node's conntrack table has no UDP entry that rewrites the destination.
pub fn wait_for_removal(lab: &TestLab, node: &str) -> Result<()> {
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
/// outlive its rules, but no longer translate anything once the node has no NAT chain. A datagram
/// that matches one is then translated by podlane, and conntrack drops the reply, because the entry
/// that it would make for the reply clashes with the old one.
#[test]
fn the_node_can_reuse_a_udp_port_whose_last_flow_kube_proxy_translated() -> Result<()> {
    let spec = Spec::workers(1).settings("services: {mode: ebpf}");
    let lab = TestLab::up(spec.kubernetes(KubeProxy::Nftables))?;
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

    let from_port = |port| {
        let source = SocketAddr::new(Family::V4.any(), port);
        Connection::open_from(&node, source, Protocol::Udp, service.cluster_ip())?.round_trip()
    };
    from_port(20_000).context("beside kube-proxy")?;
    lab.service("node1", "kube-proxy")?.stop()?;
    lab.sh("node1", "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy")?;
    from_port(20_001).context("from an unused port")?;
    let removal = wait_for_removal(&lab, "node1");
    from_port(20_000).context("from the port that was used before")?;
    removal
}
