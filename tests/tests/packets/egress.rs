//! Egress addresses, which pods of the other family have.

use std::net::IpAddr;

use podlane_abi::{DropReason, Holder, IpFamily};
use podlane_tests::packet::*;

use crate::node::{Fate::*, *};

/// Gives the pod A an egress address, on a node that translates nothing else.
fn with_egress(node: &mut Node) -> IpAddr {
    let address = after(IpFamily::of(A).first_egress_address(), last_byte(A).into());
    node.give(address, Holder::POD, 0);
    node.range("203.0.113.0/24", 1500, false);
    address
}

#[test]
fn an_egress_address_is_translated_on_the_fast_path_also_inside_the_vpc() {
    let mut node = Node::new();
    let address = with_egress(&mut node);
    for first in [REMOTE, INTERNET].into_iter().flat_map(|to| openers((address, 1), (to, 80))) {
        let left = node.masquerades(FROM_A, &first);
        node.send(FROM_ENI, &left.reply()).is(Into(A), &first.reply().hop());
    }
    let tunnel = packet((address, 0), (REMOTE, 0), Kind::Other(47));
    node.drops(TO_ENI, &tunnel, DropReason::UNTRANSLATABLE);
}

#[test]
fn only_the_node_opens_a_connection_to_an_egress_address() {
    let mut node = Node::new();
    let address = with_egress(&mut node);
    for (at, client) in [(FROM_B, B), (FROM_ENI, REMOTE)] {
        node.carries(at, &syn((client, 1), (address, 80)), Refused(DropReason::NO_POD));
    }
    let probe = syn((NODE, 1), (address, 80));
    node.carries(TO_A, &probe, Passed);
    node.carries(FROM_A, &probe.reply(), Passed);
}
