//! A full flow table.

use podlane_abi::wide::{Flow, FlowKey, Tuple};
use podlane_abi::{DropReason, Path, Route, Side, State, TableEvent};

use crate::lifetimes::establish;
use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

/// Fills the table up to `room` entries.
pub fn fill(node: &mut Node, room: u32) {
    for port in (0..).take((ENTRIES - room) as usize - node.flows().len()) {
        let tuple = Tuple { src: ANY, dst: ANY, src_port: port, dst_port: 0 };
        let route = Route { tuple, mtu: 0, exit: Side::POD, eni: 0, path: Path::STACK, flags: 0 };
        let flow = Flow::new(&route, State::OPENING, u32::MAX, 0);
        node.insert("FLOWS", FlowKey::new(tuple, 0, Side::POD), flow);
    }
}

#[test]
fn established_connections_go_on_while_new_nat_is_refused_and_counted() {
    let mut node = Node::new();
    let (pod, server) = establish(&mut node);
    fill(&mut node, 0);
    let overflows = node.counter("COUNTERS", TableEvent::OVERFLOWED.counter());
    for first in openers((B, 1), (INTERNET, 443)) {
        // UDP is left to the stack once the table has overflowed, and is refused on its way out.
        if node.send(FROM_B, &first).fate != Dropped(DropReason::TABLE_FULL) {
            node.carries(FROM_B, &first, Passed);
        }
        node.drops(TO_ENI, &first, DropReason::TABLE_FULL);
    }
    assert!(node.counter("COUNTERS", TableEvent::OVERFLOWED.counter()) >= overflows + 6);
    assert_eq!(node.masquerades(FROM_A, &pod).src, server.dst);
    assert_eq!(node.send(FROM_ENI, &server).fate, Into(A));
}

#[test]
fn new_plain_connections_take_the_stack_in_both_directions() {
    let mut node = Node::new();
    fill(&mut node, 0);
    for first in openers((A, 1), (REMOTE, 80)) {
        node.carries(FROM_A, &first, Passed);
        node.carries(TO_ENI, &first, Passed);
        node.carries(FROM_ENI, &first.reply(), Passed);
        node.carries(TO_A, &first.reply(), Passed);
    }
    node.carries(TO_ENI, &syn((NODE, 1), (INTERNET, 443)), Passed);
    node.carries(TO_ENI, &syn((B, 1), (REMOTE, 443)), Out);
}

#[test]
fn half_a_connection_is_never_left_behind() {
    let mut node = Node::new();
    fill(&mut node, 1);
    node.drops(FROM_A, &syn((A, 1), (INTERNET, 443)), DropReason::TABLE_FULL);
    assert_eq!(node.flows().len(), ENTRIES as usize - 1);
}

#[test]
fn a_reply_that_only_conntrack_expects_still_reaches_it_when_there_is_room_again() {
    let mut node = Node::new();
    fill(&mut node, 0);
    let rewritten = udp((A, 1), (REMOTE, 53));
    node.carries(TO_ENI, &rewritten, Passed);
    node.clear("FLOWS");
    node.carries(FROM_ENI, &rewritten.reply(), Passed);
}

#[test]
fn a_udp_stream_keeps_its_path_through_an_overflow_and_a_change() {
    let mut node = Node::new();
    let (translated, direct) = (udp((A, 1), (INTERNET, 53)), udp((A, 1), (REMOTE, 53)));
    let left = node.masquerades(FROM_A, &translated);
    node.carries(FROM_A, &direct, Out);
    fill(&mut node, 0);
    node.drops(FROM_A, &syn((A, 2), (INTERNET, 443)), DropReason::TABLE_FULL);
    node.configure(|_| ());
    assert_eq!(node.masquerades(FROM_A, &translated), left);
    node.carries(FROM_A, &direct, Out);
}

#[test]
fn a_client_outside_the_vpc_is_refused_since_its_replies_need_an_entry() {
    let mut node = Node::new();
    fill(&mut node, 0);
    for first in openers((INTERNET, 1), (A, 80)) {
        node.drops(FROM_ENI, &first, DropReason::TABLE_FULL);
        node.carries(FROM_ENI, &first.from((REMOTE, 1)), Passed);
    }
}
