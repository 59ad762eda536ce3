//! Neighbour and router discovery, and the other packets that stay on their link.

use std::net::IpAddr;

use podlane_abi::{DropReason, protocol};
use podlane_tests::packet::*;

use crate::node::{Fate::*, *};

const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const LISTENER_REPORT: u8 = 143;

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn message(kind: u8, src: IpAddr, dst: IpAddr) -> Packet {
    let payload = [&[kind][..], &[0; 23]].concat();
    Packet { payload, ..packet((src, 0), (dst, 0), Kind::Other(protocol::ICMPV6)).ttl(255) }
}

#[test]
fn the_nodes_discovery_and_dhcp_pass_untouched_and_unrecorded() {
    let mut node = Node::new();
    let (router, own, all) = (address("fe80:ec2::1"), address("fe80::2"), address("ff02::1"));
    for (at, packet) in [
        (TO_ENI, message(ROUTER_SOLICITATION, ANY, address("ff02::2"))),
        (FROM_ENI, message(ROUTER_ADVERTISEMENT, router, all)),
        (TO_ENI, message(NEIGHBOUR_SOLICITATION, A, address("ff02::1:ff00:1"))),
        (FROM_ENI, message(NEIGHBOUR_ADVERTISEMENT, router, NODE)),
        (TO_ENI, message(NEIGHBOUR_ADVERTISEMENT, NODE, router)),
        (TO_ENI, udp((own, 546), (address("ff02::1:2"), 547))),
        (FROM_ENI, udp((router, 547), (own, 546))),
    ] {
        node.carries(at, &packet, Passed);
    }
    assert_eq!(node.flows(), []);
}

#[test]
fn a_pod_may_be_a_host_on_its_link_and_nothing_more() {
    let mut node = Node::new();
    let (own, all) = (address("fe80::2"), address("ff02::1"));
    node.carries(FROM_A, &message(NEIGHBOUR_SOLICITATION, ANY, address("ff02::1:ff00:2")), Passed);
    let report =
        Packet { ip_options: vec![0; 8], ..message(LISTENER_REPORT, own, address("ff02::16")) };
    node.carries(FROM_A, &report, Passed);
    for kind in [ROUTER_ADVERTISEMENT, REDIRECT] {
        for (src, dst) in [(own, all), (A, all), (A, NODE), (A, REMOTE)] {
            node.drops(FROM_A, &message(kind, src, dst), DropReason::ROUTER_MESSAGE);
            let hidden = Packet { ip_options: vec![0; 16], ..message(kind, src, dst) };
            node.drops(FROM_A, &hidden, DropReason::ROUTER_MESSAGE);
        }
    }
    for forged in [
        message(NEIGHBOUR_SOLICITATION, B, REMOTE),
        message(NEIGHBOUR_ADVERTISEMENT, own, NODE),
        udp((own, 1), (address("fe80::1"), 10_250)),
        udp((own, 1), (REMOTE, 53)),
    ] {
        node.drops(FROM_A, &forged, DropReason::SPOOFED_SOURCE);
    }
}

#[test]
fn an_error_from_a_routers_link_local_address_is_translated() {
    let mut node = Node::new();
    let (first, router) = (udp((A, 1), (INTERNET, 53)), address("fe80:ec2::1"));
    let left = node.masquerades(FROM_A, &first);
    node.send(FROM_ENI, &left.error(router, (3, 4), 576))
        .is(Into(A), &first.hop().error(router, (3, 4), 576).hop());
}
