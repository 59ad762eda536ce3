//! ICMP errors, with the packets that they quote.

use std::net::IpAddr;

use podlane_abi::DropReason;

use crate::lifetimes::establish;
use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

const ROUTER: IpAddr = ip(198, 51, 100, 1);
pub const PORT_UNREACHABLE: (u8, u8) = (3, 3);
const FRAGMENTATION_NEEDED: (u8, u8) = (3, 4);
const TIME_EXCEEDED: (u8, u8) = (11, 0);

#[test]
fn an_error_about_a_translated_packet_reaches_the_pod_with_its_own_packet_inside() {
    let mut node = Node::new();
    for (port, options) in [(1, 0), (2, 8)] {
        for first in openers((B, port), (INTERNET, 443)) {
            let first = Packet { ip_options: vec![1; options], ..first };
            let left = node.masquerades(FROM_B, &first);
            for kind in [PORT_UNREACHABLE, FRAGMENTATION_NEEDED, TIME_EXCEEDED, (12, 0)] {
                for length in [28 + options, 41 + options, 576] {
                    let arrived = node.send(FROM_ENI, &left.error(ROUTER, kind, length));
                    arrived.is(Into(B), &first.hop().error(ROUTER, kind, length).hop());
                }
            }
        }
    }
}

#[test]
fn a_quoted_datagram_without_a_checksum_stays_so() {
    let mut node = Node::new();
    let first = packet((A, 1), (INTERNET, 53), Kind::Udp { has_checksum: false });
    let error = node.masquerades(FROM_A, &first).error(INTERNET, PORT_UNREACHABLE, 576);
    node.send(FROM_ENI, &error)
        .is(Into(A), &first.hop().error(INTERNET, PORT_UNREACHABLE, 576).hop());
}

#[test]
fn a_pods_error_leaves_without_a_trace_of_the_pods_address() {
    let mut node = Node::new();
    let first = udp((A, 1), (INTERNET, 53));
    let reply = node.masquerades(FROM_A, &first).reply();
    let error = first.reply().error(A, PORT_UNREACHABLE, 576);
    node.send(FROM_A, &error).is(Out, &reply.error(NODE, PORT_UNREACHABLE, 576).hop());
}

#[test]
fn the_stacks_error_about_a_packet_that_was_translated_for_it_reaches_the_pod() {
    let mut node = Node::new();
    let big = udp((A, 2001), (INTERNET, 53)).sized(1501);
    let handed = big.from(node.send(FROM_A, &big).borrowed());
    let error = node.send(LOOPBACK, &handed.error(NODE, FRAGMENTATION_NEEDED, 548));
    error.is(Out, &big.error(NODE, FRAGMENTATION_NEEDED, 548));
}

#[test]
fn an_error_follows_its_connections_path() {
    let mut node = Node::new();
    let (direct, proxied) = (udp((A, 1), (REMOTE, 53)), udp((A, 2), (REMOTE, 53)));
    node.carries(FROM_A, &direct, Out);
    node.carries(TO_ENI, &proxied, Passed);
    node.carries(FROM_ENI, &direct.error(REMOTE, PORT_UNREACHABLE, 576), Into(A));
    node.carries(FROM_ENI, &proxied.error(REMOTE, PORT_UNREACHABLE, 576), Passed);
}

#[test]
fn an_error_about_nothing_known_opens_nothing_and_does_not_leave_the_vpc() {
    let mut node = Node::new();
    node.carries(
        FROM_ENI,
        &udp((NODE, 40_000), (INTERNET, 53)).error(ROUTER, TIME_EXCEEDED, 576),
        Passed,
    );
    let error = udp((INTERNET, 53), (A, 1)).error(A, PORT_UNREACHABLE, 576);
    node.carries(FROM_A, &error, Passed);
    node.drops(TO_ENI, &error, DropReason::NO_FLOW);
    assert_eq!(node.flows(), []);
}

#[test]
fn a_pod_cannot_report_on_the_connection_of_another_pod_or_of_the_node() {
    let mut node = Node::new();
    let (pod, _) = establish(&mut node);
    let own = udp((NODE, 1), (INTERNET, 53));
    node.carries(TO_ENI, &own, Passed);
    for victim in [pod, own] {
        let forged = victim.reply().error(B, PORT_UNREACHABLE, 576);
        node.carries(FROM_B, &forged, Passed);
        node.drops(TO_ENI, &forged, DropReason::NO_FLOW);
    }
}

#[test]
fn an_error_about_a_connection_does_not_reach_the_addresss_next_pod() {
    let mut node = Node::new();
    let error = node.masquerades(FROM_A, &udp((A, 1), (INTERNET, 53))).error(
        INTERNET,
        PORT_UNREACHABLE,
        576,
    );
    node.give(A, podlane_abi::Holder::POD, 0);
    node.carries(FROM_ENI, &error, Passed);
}
