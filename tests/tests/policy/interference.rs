//! Other people's marks, filters and reassembly change no verdict.

use std::time::Duration;

use podlane_tests::{Connection, Context, PEER, Protocol, Result, ensure};
use serde_json::json;

use crate::probe::await_calls;
use crate::site::{Site, for_xa, only};

/// Each sets the node up and undoes that. `$UPLINK` is the primary ENI, and `$VETH` is the server's.
const SET_UPS: [(&str, &str); 3] = [
    // This is the mark of a VPN.
    (
        "nft 'table inet vpn { chain in { type filter hook prerouting priority -150; meta mark set 0x1bd20; }; }'",
        "nft delete table inet vpn",
    ),
    // These filters do nothing but overwrite `tc_index`, with 0 and with 0xffff.
    (
        "for link in $UPLINK $VETH; do tc qdisc replace dev $link clsact
            tc filter add dev $link ingress prio 50 bpf bytecode '1,6 0 0 4294967295,'; done",
        "for link in $UPLINK $VETH; do tc filter delete dev $link ingress prio 50; done",
    ),
    (
        "for link in $UPLINK $VETH; do tc qdisc replace dev $link clsact
            tc filter add dev $link ingress prio 50 bpf bytecode '1,6 0 0 4294967295,' classid 1:ffff; done",
        "for link in $UPLINK $VETH; do tc filter delete dev $link ingress prio 50; done",
    ),
];

/// The server admits `peer`, and the node's address, behind which kube-proxy hides every client. It may
/// open no connection.
fn guard_the_server(site: &Site) -> Result<()> {
    let blocks = [site.family.twin(PEER), site.ip("node1")?];
    let from = blocks.map(|address| json!({"ipBlock": {"cidr": only(address)}}));
    let specs = [for_xa("Ingress", &json!([{"from": from}])), for_xa("Egress", &json!([]))];
    site.set_policies(&specs).map(drop)
}

pub fn marks_and_filters_neither_admit_a_client_nor_silence_a_server(site: &Site) -> Result<()> {
    guard_the_server(site)?;
    let (xa, node) = (site.get("xa"), site.ip("node1")?);
    let (peer, stranger) = (site.lab.netns("peer")?, site.lab.netns("node2")?);
    let targets = [(xa.ip, 80), (node, xa.node_port()), (node, xa.host_port())];
    let mut calls = targets.map(|to| [(&peer, to, true), (&stranger, to, false)]).concat();
    calls.push((&xa.netns, (node, site.get("xb").node_port()), false));
    let uplink = site.lab.node("node1")?.enis[0].link.clone().context("the node has no link")?;
    let variables =
        format!("UPLINK={uplink} VETH=$(ip route get {} | grep -o 'eni[0-9a-f]*')", xa.ip);
    for (apply, undo) in SET_UPS {
        site.lab.sh("node1", &format!("{variables}\n{apply}"))?;
        let outcome = await_calls(&calls).context(apply);
        site.lab.sh("node1", &format!("{variables}\n{undo}"))?;
        outcome?;
    }
    Ok(())
}

/// In IPv6, the fragments that conntrack makes again do not say by which link the datagram has come.
pub fn a_fragmented_datagram_does_not_pass_for_the_nodes_own(site: &Site) -> Result<()> {
    guard_the_server(site)?;
    let xa = site.get("xa");
    let node_port = (site.ip("node1")?, xa.node_port());
    let open = |client| Connection::open(&site.lab.netns(client)?, Protocol::Udp, node_port);
    let denied = [open("node2")?, open("xc")?];
    let datagram = [7; 12_000];
    for connection in &denied {
        connection.socket.send(&datagram)?;
    }
    // By the time that these have been answered, so would those be.
    Connection::open(&site.lab.netns("node1")?, Protocol::Udp, (xa.ip, 80))?.exchange(&datagram)?;
    open("peer")?.round_trip()?;
    for connection in &denied {
        connection.socket.set_read_timeout(Some(Duration::from_millis(300)))?;
        ensure!(connection.exchange(&datagram).is_err(), "a denied client was answered");
    }
    Ok(())
}
