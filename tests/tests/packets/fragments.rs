//! Fragmented datagrams. All fragments are translated, and then cross the stack.

use podlane_abi::DropReason;

use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

const PARTS: [(usize, usize); 3] = [(0, 1000), (1000, 2000), (2000, 3000)];

fn datagram() -> Packet {
    udp((A, 1234), (INTERNET, 53)).sized(2500)
}

#[test]
fn fragments_leave_translated_in_any_order() {
    let mut node = Node::new();
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        node.reset();
        let parts = order.map(|index| PARTS[index]);
        let outcomes =
            parts.map(|(start, end)| node.send(FROM_A, &datagram().fragment(start, end)));
        let first = order.iter().position(|&index| index == 0).unwrap();
        let left = datagram().from(outcomes[first].borrowed());
        for ((start, end), outcome) in parts.into_iter().zip(&outcomes) {
            let fragment = left.fragment(start, end);
            outcome.is(Passed, &fragment);
            node.forward(TO_ENI, &fragment.hop(), outcome).is(Passed, &fragment.hop());
        }
    }
}

#[test]
fn the_fragments_of_a_reply_follow_its_first() {
    let mut node = Node::new();
    let reply = node.masquerades(FROM_A, &datagram().sized(100)).reply().sized(2500);
    for (start, end) in [PARTS[0], PARTS[2], PARTS[1]] {
        node.send(FROM_ENI, &reply.fragment(start, end))
            .is(Passed, &datagram().reply().fragment(start, end));
    }
}

/// Test-run does not deliver the copies. The suite `datapath` shows that they arrive.
#[test]
fn a_reply_whose_first_fragment_comes_late_is_received_again_in_order() {
    let mut node = Node::new();
    let reply = node.masquerades(FROM_A, &datagram().sized(100)).reply().sized(2500);
    node.carries(FROM_ENI, &reply.fragment(1000, 2000), Passed);
    assert_eq!(node.send(FROM_ENI, &reply.fragment(0, 1000)).fate, Replayed);
    for (start, end) in PARTS {
        node.send(FROM_ENI, &reply.fragment(start, end))
            .is(Passed, &datagram().reply().fragment(start, end));
    }
}

#[test]
fn untranslated_fragments_all_take_the_stack_in_any_order() {
    let mut node = Node::new();
    for (at, src, dst) in
        [(FROM_A, A, B), (FROM_A, A, REMOTE), (FROM_ENI, REMOTE, A), (FROM_ENI, INTERNET, NODE)]
    {
        for (start, end) in [PARTS[2], PARTS[0], PARTS[1]] {
            node.carries(at, &udp((src, 1), (dst, 2)).sized(2500).fragment(start, end), Passed);
        }
    }
}

#[test]
fn fragments_that_the_stack_made_are_translated_alike() {
    let mut node = Node::new();
    let outcomes = PARTS.map(|(start, end)| node.send(TO_ENI, &datagram().fragment(start, end)));
    let left = datagram().from(outcomes[0].borrowed());
    for ((start, end), outcome) in PARTS.into_iter().zip(outcomes) {
        outcome.is(Passed, &left.fragment(start, end));
    }
}

#[test]
fn a_first_fragment_too_short_for_its_header_is_malformed() {
    let mut node = Node::new();
    node.drops(FROM_A, &syn((A, 1), (INTERNET, 80)).fragment(0, 8), DropReason::MALFORMED);
}
