//! Connections that take the node's address.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use podlane_abi::{DropReason, Holder, maps::scalar};

use crate::node::{Fate::*, *};
use podlane_tests::packet::*;
use podlane_tests::{Netns, close_socket};

const SERVER: End = (INTERNET, 443);

#[test]
fn tcp_udp_and_echo_are_translated_both_ways_with_or_without_ip_options() {
    let mut node = Node::new();
    for (port, words) in [(1, 0), (2, 1), (3, 10)] {
        for first in openers((B, port), SERVER) {
            let first = Packet { ip_options: vec![1; 4 * words], ..first };
            let left = node.masquerades(FROM_B, &first);
            node.send(FROM_ENI, &left.reply()).is(Into(B), &first.reply().hop());
            assert_eq!(node.masquerades(FROM_B, &first), left, "a repeat keeps the port");
        }
    }
}

#[test]
fn an_echo_with_identifier_zero_is_translated() {
    let mut node = Node::new();
    let first = ping((A, 0), INTERNET);
    let left = node.masquerades(FROM_A, &first);
    node.send(FROM_ENI, &left.reply()).is(Into(A), &first.reply().hop());
}

#[test]
fn udp_without_a_checksum_gets_none_and_udp_with_one_never_loses_it() {
    let mut node = Node::new();
    node.masquerades(FROM_A, &packet((A, 2001), SERVER, Kind::Udp { has_checksum: false }));

    // A payload that equals the checksum without it makes the sum zero, which is sent as 0xffff.
    let blank = Packet { payload: vec![0, 0], ..udp((A, 2001), SERVER) };
    let payload = node.masquerades(FROM_A, &blank).ip()[HEADER + 6..HEADER + 8].to_vec();
    let left = node.masquerades(FROM_A, &Packet { payload, ..blank });
    assert_eq!(left.ip()[HEADER + 6..HEADER + 8], [0xff, 0xff]);
}

#[test]
fn what_netfilter_has_failed_to_translate_is_translated_on_its_way_out_and_returns_to_the_stack() {
    let mut node = Node::new();
    for first in openers((B, 1234), SERVER) {
        let outcome = node.send(TO_ENI, &first);
        let left = first.from(outcome.borrowed());
        outcome.is(Passed, &left);
        node.send(FROM_ENI, &left.reply()).is(Passed, &first.reply());
    }
}

#[test]
fn every_port_of_the_range_is_used_once_and_then_connections_are_refused() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port + 63);
    let ports: BTreeSet<_> =
        (2000..2064).map(|port| node.masquerades(FROM_A, &syn((A, port), SERVER)).src.1).collect();
    assert_eq!(ports, (40_000..40_064).collect());
    node.drops(FROM_B, &syn((B, 2001), SERVER), DropReason::NO_FREE_PORT);
    node.masquerades(FROM_B, &syn((B, 2001), (INTERNET, 80)));
}

#[test]
fn the_search_for_the_last_of_many_ports_gives_up_and_a_retransmission_finds_it() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port + 199);
    for port in 40_000..40_199 {
        node.carries(TO_ENI, &syn((NODE, port), SERVER), Passed);
    }
    let mut fates = Vec::new();
    for port in 2000..2100 {
        let first = syn((A, port), SERVER);
        fates.push(node.send(FROM_A, &first).fate);
        node.send(FROM_A, &first.flags(RST));
    }
    assert!(fates.contains(&Out) && fates.contains(&Dropped(DropReason::NO_FREE_PORT)));
}

#[test]
fn a_connection_keeps_its_port_if_the_settings_say_so_and_it_is_free() {
    let mut node = Node::new();
    node.configure(|config| config.keeps_ports = 1);
    assert_eq!(node.masquerades(FROM_A, &udp((A, 41_234), SERVER)).src.1, 41_234);
    assert_ne!(node.masquerades(FROM_B, &udp((B, 41_234), SERVER)).src.1, 41_234);
    assert!(PORTS.contains(&node.masquerades(FROM_A, &udp((A, 2000), SERVER)).src.1));
    assert_eq!(node.masquerades(FROM_A, &udp((A, 700), SERVER)).src.1, 700);
}

#[test]
fn a_privileged_port_stays_in_its_class_and_no_other_enters_one() {
    let mut node = Node::new();
    for (ports, class) in [([1, 511], 1..=511), ([512, 1023], 600..=1023), ([1024, 65_535], PORTS)]
    {
        for first in ports.map(|port| [syn((A, port), SERVER), udp((A, port), SERVER)]).concat() {
            let port = node.masquerades(FROM_A, &first).src.1;
            assert!(class.contains(&port), "{first:?} has got the port {port}");
        }
    }
    assert!(PORTS.contains(&node.masquerades(FROM_A, &ping((A, 7), INTERNET)).src.1));
}

#[test]
fn a_pod_that_takes_every_port_that_it_can_leaves_some_to_the_others() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port + 255);
    let is_opened = |port: &u16| node.send(FROM_A, &syn((A, *port), SERVER)).fate == Out;
    let opened = (2000..2400).filter(is_opened).count();
    // The flow table's own limit, at which a pod's unanswered connections give way, is 228.
    assert!((200..228).contains(&opened), "{opened}");
    node.masquerades(FROM_B, &syn((B, 2000), SERVER));
}

#[test]
fn a_packet_that_netfilter_has_not_translated_keeps_its_source_only_if_a_rule_has_exempted_it() {
    let mut node = Node::new();
    let exempt = Skb { mark: podlane_abi::NODE_ROUTE_BIT, ..Skb::default() };
    let [older, newer, unmarked] = [2001, 2002, 2003].map(|port| syn((A, port), SERVER));
    node.run(TO_ENI, &older.frame(), exempt).borrowed();
    node.store("SCALARS", scalar::HAS_SNAT_EXEMPTIONS, 1_u32);
    node.run(TO_ENI, &newer.frame(), exempt).is(Passed, &newer);
    node.send(TO_ENI, &unmarked).borrowed();
    node.configure(|_| ());
    node.run(TO_ENI, &older.frame(), exempt).borrowed();
}

#[test]
fn the_nodes_own_connection_keeps_its_port_and_its_replies() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port + 1);
    let own = syn((NODE, 40_000), SERVER);
    node.carries(TO_ENI, &own, Passed);
    assert_eq!(node.masquerades(FROM_A, &syn((A, 2001), SERVER)).src.1, 40_001);
    node.drops(FROM_A, &syn((A, 2002), SERVER), DropReason::NO_FREE_PORT);
    node.carries(FROM_ENI, &own.reply(), Passed);
}

#[test]
fn the_node_gets_another_port_if_a_pod_had_its_own_first() {
    let mut node = Node::new();
    let first = syn((A, 2001), SERVER);
    let own = node.masquerades(FROM_A, &first);
    let outcome = node.send(TO_ENI, &own);
    let moved = own.from(outcome.borrowed());
    outcome.is(Passed, &moved);
    assert_ne!(moved.src, own.src);
    node.send(FROM_ENI, &moved.reply()).is(Passed, &own.reply());
    node.send(FROM_ENI, &own.reply()).is(Into(A), &first.reply().hop());
}

#[test]
fn a_port_on_which_the_node_listens_is_not_lent() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port);
    let socket = UdpSocket::bind((NODE, 40_000)).unwrap();
    node.drops(FROM_A, &udp((A, 2001), SERVER), DropReason::NO_FREE_PORT);
    close_socket(&Netns("/proc/thread-self/ns/net".into()), socket).unwrap();
    node.masquerades(FROM_A, &udp((A, 2001), SERVER));
}

#[test]
fn only_the_server_reaches_a_pod_through_its_borrowed_port() {
    let mut node = Node::new();
    let reply = node.masquerades(FROM_A, &udp((A, 2001), SERVER)).reply();
    node.carries(FROM_ENI, &reply.from((INTERNET, 444)), Passed);
    node.carries(FROM_ENI, &reply.from((REMOTE, 443)), Passed);
}

#[test]
fn a_reply_needs_a_ttl_of_two_to_reach_the_pod() {
    let mut node = Node::new();
    let first = udp((A, 2001), SERVER);
    let reply = node.masquerades(FROM_A, &first).reply();
    assert_eq!(node.send(FROM_ENI, &reply.ttl(1)).fate, Refused(DropReason::TTL_EXPIRED));
    node.send(FROM_ENI, &reply.ttl(2)).is(Into(A), &first.reply().ttl(1));
}

#[test]
fn a_protocol_without_ports_leaves_the_vpc_only_translated_or_as_an_answer() {
    let mut node = Node::new();
    for number in [47, 50, 132] {
        let inside = packet((A, 0), (REMOTE, 0), Kind::Other(number));
        node.carries(FROM_A, &inside, Passed);
        node.carries(TO_ENI, &inside, Passed);
        node.carries(FROM_A, &inside.to(SERVER), Passed);
        node.drops(TO_ENI, &inside.to(SERVER), DropReason::UNTRANSLATABLE);
        node.carries(TO_ENI, &inside.to(SERVER).from((NODE, 0)), Passed);
        node.carries(TO_A, &inside.to(SERVER).reply(), Passed);
        node.carries(TO_ENI, &inside.to(SERVER), Passed);
    }
}

#[test]
fn a_late_fin_or_reset_never_leaves_untranslated() {
    let mut node = Node::new();
    for flags in [FIN | ACK, RST, RST | ACK, SYN | ACK, SYN | FIN, 0] {
        let late = syn((A, 2001), SERVER).flags(flags);
        node.carries(FROM_A, &late, Passed);
        node.drops(TO_ENI, &late, DropReason::NO_FLOW);
    }
}

#[test]
fn an_exclusion_applies_at_once_but_spares_established_tcp() {
    let mut node = Node::new();
    let (first, datagram) = (syn((A, 2001), SERVER), udp((A, 2001), SERVER));
    let left = node.masquerades(FROM_A, &first);
    node.send(FROM_ENI, &left.reply());
    node.masquerades(FROM_A, &first.reply().reply());
    node.masquerades(FROM_A, &datagram);

    node.range("203.0.113.0/24", 1500, false);
    assert_eq!(node.masquerades(FROM_A, &first.reply().reply()).src, left.src);
    node.carries(FROM_A, &datagram, Out);
    node.carries(FROM_A, &first.from((A, 2002)), Out);

    node.range("203.0.113.0/24", 1500, true);
    node.masquerades(FROM_A, &datagram);
}

#[test]
fn connections_move_to_the_nodes_new_address() {
    let mut node = Node::new();
    let (first, new) = (udp((A, 2001), SERVER), ip(10, 0, 0, 99));
    node.masquerades(FROM_A, &first);
    node.give(new, Holder::NODE, 0);
    node.configure(|config| config.node = new);
    assert_eq!(ends(&node.send(FROM_A, &first).frame)[0].0, new);
    assert_eq!(node.flows().len(), 2);
}
