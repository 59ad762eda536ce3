//! Chains of extension headers.

use podlane_abi::DropReason;
use podlane_tests::packet::*;

use crate::node::{Fate::*, *};

const HOP_BY_HOP: (u8, usize) = (0, 8);
const ROUTING: (u8, usize) = (43, 24);
const ATOMIC_FRAGMENT: (u8, usize) = (44, 8);
const AUTHENTICATION: (u8, usize) = (51, 24);
const OPTIONS: (u8, usize) = (60, 16);

/// The packet's frame, with headers of these kinds and lengths before its transport header.
fn behind(chain: &[(u8, usize)], packet: &Packet) -> Vec<u8> {
    const LENGTH_AT: usize = 18;
    const NEXT_AT: usize = 20;
    let mut frame = packet.frame();
    for &(kind, length) in chain.iter().rev() {
        let units = if kind == AUTHENTICATION.0 { length / 4 - 2 } else { length / 8 - 1 };
        let mut header = vec![frame[NEXT_AT], units.try_into().unwrap()];
        header.resize(length, 0);
        frame.splice(14 + HEADER..14 + HEADER, header);
        frame[NEXT_AT] = kind;
    }
    let length = u16::try_from(frame.len() - 14 - HEADER).unwrap();
    frame[LENGTH_AT..NEXT_AT].copy_from_slice(&length.to_be_bytes());
    frame
}

#[test]
fn the_ports_are_found_and_translated_behind_every_kind() {
    let mut node = Node::new();
    node.host_port((ANY, 8080), (B, 80));
    let longest = [HOP_BY_HOP, OPTIONS, ROUTING, ATOMIC_FRAGMENT, AUTHENTICATION, (OPTIONS.0, 96)];
    for chain in longest.chunks(1).chain([&longest[..]]) {
        for first in [syn, udp].map(|open| open((REMOTE, 1), (NODE, 8080))) {
            let outcome = node.run(FROM_ENI, &behind(chain, &first), Skb::default());
            let wanted = behind(chain, &first.to((B, 80)).hop());
            assert_eq!((outcome.fate, &outcome.frame[12..]), (Into(B), &wanted[12..]), "{chain:?}");
        }
    }
}

#[test]
fn a_chain_that_is_too_long_is_malformed_from_a_pod_and_left_to_the_stack_otherwise() {
    let mut node = Node::new();
    for chain in [&[OPTIONS; 7][..], &[(OPTIONS.0, 184)], &[(OPTIONS.0, 2048)]] {
        let mut fate = |at, packet| node.run(at, &behind(chain, &packet), Skb::default()).fate;
        assert_eq!(fate(FROM_A, udp((A, 1), (B, 2))), Dropped(DropReason::MALFORMED));
        assert_eq!(fate(FROM_ENI, udp((REMOTE, 1), (NODE, 2))), Passed);
    }
}
