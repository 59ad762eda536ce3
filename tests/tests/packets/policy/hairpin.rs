//! What comes back from the VPC to a pod whose security groups are strict, and what only seems to.

use podlane_abi::{DropReason, link_kind};
use podlane_tests::packet::*;
use serde_json::json;

use super::paths::{isolating_a, pods};
use super::{DENIED, Guarded, exit};
use crate::node::{Fate::*, *};

/// The pod `a` is strict. It accepts `b` on port 80, and opens nothing.
fn strict() -> Guarded {
    let ports = json!([{"port": 80}, {"port": 80, "protocol": "UDP"}]);
    let world = isolating_a(&json!([{"from": pods("b"), "ports": ports}]), &json!([]));
    let mut guarded = Guarded::new(&world);
    guarded.node.set_trunk(99);
    guarded
        .node
        .map::<aya::maps::HashMap<_, u32, u8>>("LINK_KINDS")
        .insert(FROM_A.1, link_kind::STRICT, 0)
        .unwrap();
    guarded
}

/// Takes a packet through the stack and out to the VPC. A packet of the node's has no entrance.
#[track_caller]
fn send_out(node: &mut Node, entrance: Option<At>, packet: &Packet) {
    if let Some(at) = entrance {
        assert_eq!(node.send(at, packet).fate, Passed);
    }
    let skb = Skb { came_by: entrance.map_or(0, |at| at.1), ..Skb::default() };
    assert_eq!(node.run(exit(packet.dst.0), &packet.frame(), skb).fate, Out);
}

#[test]
fn a_packet_from_an_eni_with_a_local_source_is_judged_unless_it_has_left_the_node() {
    let mut guarded = strict();
    let node = &mut guarded.node;
    for forged in [syn((B, 1), (A, 81)), syn((NODE, 1), (A, 80)), udp((A, 1), (B, 80))] {
        assert_eq!(node.send(FROM_ENI, &forged).fate, DENIED, "{forged:?}");
    }
    node.drops(FROM_ENI, &syn((B, 1), (A, 80)), DropReason::SPOOFED_SOURCE);
}

#[test]
fn both_directions_of_an_allowed_connection_come_back_from_the_vpc() {
    let mut guarded = strict();
    let node = &mut guarded.node;
    let (request, probe) = (syn((B, 1), (A, 80)), syn((NODE, 1), (A, 8080)));
    let too_big = request.error(A, (3, 4), 28);
    for (entrance, packet) in [
        (Some(FROM_B), &request),
        (Some(FROM_A), &request.reply()),
        (None, &probe),
        (Some(FROM_A), &too_big),
    ] {
        send_out(node, entrance, packet);
        assert_eq!(node.send(FROM_ENI, packet).fate, Out, "{packet:?}");
    }
    node.configure(|_| ());
    assert_eq!(node.send(FROM_ENI, &request.reply()).fate, Out, "the node has changed meanwhile");

    let datagram = udp((B, 2), (A, 80)).sized(2500);
    for fragment in [datagram.fragment(0, 1000), datagram.fragment(1000, 3000)] {
        send_out(node, Some(FROM_B), &fragment);
        assert_eq!(node.send(FROM_ENI, &fragment).fate, Out, "{fragment:?}");
    }

    guarded.follow(&isolating_a(&json!([]), &json!([])));
    assert_eq!(guarded.node.send(FROM_ENI, &request).fate, DENIED, "its entry is out of date");
}
