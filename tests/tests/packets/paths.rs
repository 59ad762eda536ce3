//! Which way a connection takes, and that its replies take the same.

use podlane_abi::{DropReason, Holder, NO_ENI, Path, maps::scalar, wide::Eni};

use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

#[test]
fn pods_on_one_node_are_joined_directly() {
    let mut node = Node::new();
    let before = node.counter("COUNTERS", Path::LOCAL_POD.counter());
    for first in openers((A, 1234), (B, 80)) {
        node.carries(FROM_A, &first, Into(B));
        node.carries(FROM_B, &first.reply(), Into(A));
    }
    assert_eq!(node.counter("COUNTERS", Path::LOCAL_POD.counter()) - before, 6);
}

#[test]
fn a_pod_keeps_its_address_in_the_vpc() {
    let mut node = Node::new();
    for first in openers((B, 1234), (REMOTE, 80)) {
        node.carries(FROM_B, &first, Out);
        node.carries(FROM_ENI, &first.reply(), Into(B));
    }
}

#[test]
fn replies_to_a_client_outside_the_vpc_keep_the_pods_address() {
    let mut node = Node::new();
    for first in openers((INTERNET, 1234), (B, 80)) {
        node.carries(FROM_ENI, &first, Into(B));
        node.carries(FROM_B, &first.reply(), Out);
    }
}

#[test]
fn every_address_of_the_node_is_reached_through_the_stack() {
    let mut node = Node::new();
    let dns = ip(169, 254, 20, 10);
    node.give(dns, Holder::NODE, NO_ENI);
    for first in [NODE, dns].into_iter().flat_map(|address| openers((A, 1234), (address, 53))) {
        node.carries(FROM_A, &first, Passed);
        node.carries(TO_A, &first.reply(), Passed);
    }
}

#[test]
fn replies_to_what_came_from_the_stack_return_to_it_whatever_the_source() {
    let mut node = Node::new();
    for first in
        [NODE, REMOTE, INTERNET, B].into_iter().flat_map(|source| openers((source, 1234), (A, 80)))
    {
        node.carries(TO_A, &first, Passed);
        node.carries(FROM_A, &first.reply(), Passed);
    }
}

#[test]
fn a_connection_that_kube_proxy_rewrote_returns_through_conntrack() {
    let mut node = Node::new();
    for open in [syn, udp] {
        node.carries(FROM_A, &open((A, 1234), (SERVICE, 80)), Passed);
        let rewritten = open((A, 1234), (REMOTE, 8080));
        node.carries(TO_ENI, &rewritten, Passed);
        node.carries(FROM_ENI, &rewritten.reply(), Passed);
        node.carries(TO_A, &rewritten.reply().from((SERVICE, 80)), Passed);
    }
}

#[test]
fn one_port_reaches_a_backend_both_directly_and_through_kube_proxy() {
    let mut node = Node::new();
    let direct = udp((A, 1234), (REMOTE, 53));
    node.carries(FROM_A, &direct, Out);
    let outcome = node.send(TO_ENI, &direct);
    let moved = direct.from(ends(&outcome.frame)[0]);
    outcome.is(Passed, &moved);
    assert!(moved.src.0 == A && moved.src != direct.src, "the newer connection takes another port");
    node.carries(FROM_ENI, &direct.reply(), Into(A));
    node.send(FROM_ENI, &moved.reply()).is(Passed, &direct.reply());
}

#[test]
fn tcp_that_is_first_seen_mid_flow_takes_the_stack() {
    let mut node = Node::new();
    node.carries(FROM_A, &syn((A, 1234), (B, 80)).flags(ACK), Passed);
    node.carries(FROM_ENI, &syn((REMOTE, 1234), (B, 80)).flags(ACK), Passed);
}

#[test]
fn the_stack_sends_by_the_eni_that_owns_the_source() {
    let mut node = Node::new();
    let packet = udp((B, 1234), (REMOTE, 53));
    node.carries(TO_ENI, &packet, Out);
    node.carries(TO_SECOND_ENI, &packet, Passed);
    node.carries(TO_SECOND_ENI, &udp((NODE, 1234), (REMOTE, 53)), Out);
}

#[test]
fn a_redirected_packet_passes_the_egress_program_unrecorded_and_keeps_others_marks() {
    let mut node = Node::new();
    let packet = udp((A, 1234), (REMOTE, 53));
    let redirected = node.run(FROM_A, &packet.frame(), Skb { mark: u32::MAX, ..Skb::default() });
    let left = node.forward(TO_ENI, &packet.hop(), &redirected);
    left.is(Passed, &packet.hop());
    assert_eq!((left.skb.mark, node.flows().len()), (u32::MAX, 2));
}

#[test]
fn once_the_lease_has_run_out_new_connections_take_the_stack_and_open_ones_go_on() {
    let mut node = Node::new();
    let open = openers((A, 1234), (REMOTE, 80));
    for first in &open {
        node.carries(FROM_A, first, Out);
    }
    node.store("SCALARS", scalar::FAST_PATH_LEASE, 1_u32);
    node.configure(|_| ());
    for first in &open {
        node.carries(FROM_A, first, Out);
    }
    for first in openers((A, 1235), (REMOTE, 80)) {
        node.carries(FROM_A, &first, Passed);
    }
}

#[test]
fn a_udp_flow_keeps_its_port_while_the_lease_of_the_services_addresses_has_run_out() {
    let mut node = Node::new();
    let datagram = udp((A, 1234), (INTERNET, 53));
    let left = node.masquerades(FROM_A, &datagram);
    node.store("SCALARS", scalar::PROXIED_LEASE, 1_u32);
    node.configure(|_| ());
    assert_eq!(node.masquerades(FROM_A, &datagram), left);
}

#[test]
fn a_pod_sends_only_from_its_own_address() {
    let mut node = Node::new();
    node.carries(FROM_B, &udp((B, 1234), (REMOTE, 53)), Out);
    for source in [B, NODE, REMOTE, ANY, LOCALHOST] {
        node.drops(FROM_A, &udp((source, 1234), (REMOTE, 53)), DropReason::SPOOFED_SOURCE);
    }
}

#[test]
fn a_pod_may_send_only_arp_and_the_nodes_families_and_gets_no_ipv6_that_has_not_been_judged() {
    const IPV6: u16 = 0x86dd;
    const LLDP: u16 = 0x88cc;
    let (mut node, other) = (Node::new(), crate::FAMILY.pick(IPV6, LLDP));
    let frame = |ether_type: u16| [&MACS[..], &ether_type.to_be_bytes(), &[0; 60]].concat();
    assert_eq!(node.run(FROM_A, &frame(0x0806), Skb::default()).fate, Passed);
    assert_eq!(node.run(FROM_A, &frame(other), Skb::default()).fate, Dropped(DropReason::NOT_IPV4));
    for at in [FROM_ENI, TO_ENI, LOOPBACK] {
        assert_eq!(node.run(at, &frame(other), Skb::default()).fate, Passed);
    }
    assert_eq!(node.run(TO_A, &frame(LLDP), Skb::default()).fate, Passed);
    let unjudged = crate::FAMILY.pick(Dropped(DropReason::NOT_IPV4), Passed);
    assert_eq!(node.run(TO_A, &frame(other), Skb::default()).fate, unjudged);
}

#[test]
fn a_packet_on_its_last_hop_is_left_to_the_stack_to_report() {
    let mut node = Node::new();
    for (at, packet) in [
        (FROM_A, udp((A, 1), (B, 2))),
        (FROM_A, udp((A, 1), (REMOTE, 2))),
        (FROM_ENI, udp((REMOTE, 3), (A, 4))),
    ] {
        for ttl in [0, 1] {
            node.carries(at, &packet.ttl(ttl), Refused(DropReason::TTL_EXPIRED));
        }
    }
    node.carries(FROM_A, &udp((A, 1), (B, 2)).ttl(2), Into(B));
    node.carries(FROM_A, &udp((A, 1), (NODE, 2)).ttl(1), Passed);
}

#[test]
fn a_shaped_pod_and_a_node_without_the_fast_path_use_the_stack() {
    let mut node = Node::new();
    node.give(B, Holder::STACK_POD, 1);
    node.carries(FROM_A, &syn((A, 1), (B, 80)), Passed);
    node.carries(FROM_B, &syn((B, 1), (REMOTE, 80)), Passed);
    node.carries(FROM_ENI, &syn((REMOTE, 1), (B, 80)), Passed);
    node.configure(|config| config.fast_path = 0);
    node.carries(FROM_A, &syn((A, 1), (REMOTE, 80)), Passed);
}

#[test]
fn until_the_services_are_known_any_destination_may_be_one() {
    let mut node = Node::new();
    node.configure(|config| config.services_known = 0);
    node.carries(FROM_A, &syn((A, 1), (REMOTE, 80)), Passed);
    node.carries(FROM_ENI, &syn((REMOTE, 1), (A, 80)), Into(A));
}

#[test]
fn an_addresss_next_pod_inherits_no_flow() {
    let mut node = Node::new();
    let left = node.masquerades(FROM_A, &udp((A, 1234), (INTERNET, 53)));
    let probe = udp((REMOTE, 99), (A, 80));
    node.carries(TO_A, &probe, Passed);
    node.vacate(A);
    node.give(A, Holder::POD, 0);
    node.carries(FROM_ENI, &left.reply(), Passed);
    node.carries(FROM_A, &probe.reply(), Out);
}

#[test]
fn a_pod_whose_eni_has_gone_is_told_apart() {
    let mut node = Node::new();
    node.store("ENIS", 1, Eni { ifindex: 0, gateway: ANY });
    node.drops(FROM_B, &syn((B, 1), (REMOTE, 80)), DropReason::ENI_GONE);
    node.masquerades(FROM_B, &syn((B, 1), (INTERNET, 80)));
}
