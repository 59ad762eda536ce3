//! Other people's bits of the packet mark decide nothing, and stay as they are.

use podlane_abi::{Frontend, TRANSLATED_MARK};
use podlane_tests::packet::*;

use crate::node::{Fate::*, *};

/// The first is a VPN's.
pub const FOREIGN_MARKS: [u32; 4] = [0x1_bd20, 0x2000, 0x3800, u32::MAX];

#[test]
fn a_mark_neither_spares_a_packet_its_translation_nor_asks_for_one() {
    let mut node = Node::new();
    for (port, mark) in (2000..).zip(FOREIGN_MARKS) {
        let skb = Skb { mark, came_by: FROM_A.1, ..Skb::default() };
        let outward = node.run(TO_ENI, &udp((A, port), (INTERNET, 53)).frame(), skb);
        outward.borrowed();
        let inside = udp((A, port), (REMOTE, 53));
        let inward = node.run(TO_ENI, &inside.frame(), skb);
        inward.is(Passed, &inside);
        assert_eq!([outward.skb.mark, inward.skb.mark], [mark; 2]);
    }
}

#[test]
fn a_client_is_masqueraded_after_the_stack_although_a_rule_has_reset_the_mark() {
    let mut node = Node::new();
    node.configure(|config| config.fast_path = 0);
    let external = Frontend { flags: Frontend::EXTERNAL, ..Frontend::default() };
    node.serve((ANY, 30_000), &[(REMOTE, 80)], external);
    let first = syn((INTERNET, 2000), (NODE, 30_000));
    node.send(FROM_ENI, &first).is(Passed, &first.to((REMOTE, 80)));
    let skb = Skb { came_by: FROM_ENI.1, ..Skb::default() };
    node.run(TO_ENI, &first.to((REMOTE, 80)).frame(), skb).borrowed();
}

#[test]
fn a_fast_connections_fragments_leave_the_stack_as_they_are_also_with_a_foreign_mark() {
    let mut node = Node::new();
    let datagram = udp((A, 2000), (INTERNET, 53)).sized(2500);
    let entered = node.send(FROM_A, &datagram.fragment(0, 1000));
    assert_eq!(entered.skb.mark, TRANSLATED_MARK);
    let left = datagram.from(entered.borrowed()).fragment(0, 1000).hop();
    for (mark, after) in [(TRANSLATED_MARK, 0), (0x1_bd20, 0x1_bd20)] {
        let outcome = node.run(TO_ENI, &left.frame(), Skb { mark, ..entered.skb });
        outcome.is(Passed, &left);
        assert_eq!((outcome.skb.mark, node.flows().len()), (after, 2));
    }
}

#[test]
fn another_pods_packet_that_netfilter_has_given_the_same_port_gets_its_own() {
    let mut node = Node::new();
    let fast = node.masquerades(FROM_A, &udp((A, 2000), (INTERNET, 53)));
    let skb = Skb { mark: TRANSLATED_MARK, came_by: FROM_B.1, ..Skb::default() };
    assert_ne!(node.run(TO_ENI, &fast.frame(), skb).borrowed(), fast.src);
}

#[test]
fn a_datagram_that_kube_proxy_has_led_to_a_fast_flows_server_is_not_taken_for_that_flows() {
    let mut node = Node::new();
    let direct = udp((A, 2000), (REMOTE, 53));
    node.carries(FROM_A, &direct, Out);
    let entered = node.send(FROM_A, &direct.to((SERVICE, 53)));
    let [source, _] = ends(&node.forward(TO_ENI, &direct, &entered).frame);
    assert_ne!(source, direct.src);
    node.send(FROM_ENI, &direct.from(source).reply()).is(Passed, &direct.reply());
}

#[test]
fn a_udp_flow_that_moves_to_the_stack_is_kept_from_netfilter_and_keeps_its_port() {
    let mut node = Node::new();
    let datagram = udp((A, 2000), (INTERNET, 53));
    let left = node.masquerades(FROM_A, &datagram);
    node.trie("PROXIED", 32, INTERNET, 1_u8);
    node.configure(|_| ());
    let entered = node.send(FROM_A, &datagram);
    let outcome = node.forward(TO_ENI, &datagram, &entered);
    node.edit_trie("PROXIED", (INTERNET, crate::FAMILY.pick(32, 128)), None::<u8>);
    assert_eq!((entered.skb.mark, outcome.borrowed()), (TRANSLATED_MARK, left.src));
}
