//! Segment sizes, and packets that are too big for their path.

use podlane_abi::DropReason;

use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

/// The largest TCP segment on a path.
pub fn segment(mtu: u16) -> u16 {
    mtu - crate::FAMILY.pick(40, 60)
}

pub fn mss(size: u16) -> [u8; 4] {
    let [high, low] = size.to_be_bytes();
    [2, 4, high, low]
}

#[test]
fn both_ends_of_a_connection_out_of_the_vpc_learn_the_paths_limit() {
    let mut node = Node::new();
    let first = syn((A, 2001), (INTERNET, 443)).tcp_options(&mss(segment(9001)));
    let clamped = first.tcp_options(&mss(segment(1500)));
    let outcome = node.send(FROM_A, &first);
    outcome.is(Out, &clamped.hop().from(outcome.borrowed()));
    node.send(FROM_ENI, &first.from(outcome.borrowed()).reply())
        .is(Into(A), &clamped.reply().hop());

    let inbound = |packet: &Packet| packet.from((INTERNET, 5)).to((A, 80));
    node.send(FROM_ENI, &inbound(&first)).is(Into(A), &inbound(&clamped).hop());
    node.send(FROM_A, &inbound(&first).reply()).is(Out, &inbound(&clamped).reply().hop());
}

#[test]
fn the_option_is_found_wherever_it_sits() {
    let mut node = Node::new();
    node.range("203.0.113.0/24", 1400, false);
    let timestamps = [8, 10, 2, 4, 0xff, 0xff, 2, 4, 0xff, 0xff];
    let padded = (0..=36).map(|count| vec![1; count]);
    for before in padded.chain([
        timestamps.into(),
        vec![3, 3, 7],
        [&[4, 2][..], &timestamps, &[3, 3, 2]].concat(),
    ]) {
        let offer =
            |size| syn((A, 1), (INTERNET, 443)).tcp_options(&[&before[..], &mss(size)].concat());
        node.send(FROM_A, &offer(segment(9001))).is(Out, &offer(segment(1400)).hop());
    }
}

#[test]
fn a_size_is_never_raised_and_broken_options_are_left_alone() {
    let mut node = Node::new();
    node.range("203.0.113.0/24", 1500, false);
    let cases: [&[u8]; 7] = [
        &mss(segment(1500)),
        &mss(536),
        &[],
        &[0, 0, 0, 0, 2, 4, 0xff, 0xff],
        &[9, 0, 1, 1, 2, 4, 0xff, 0xff],
        &[9, 200, 1, 1, 2, 4, 0xff, 0xff],
        &[1, 1, 2, 4],
    ];
    for options in cases {
        node.carries(FROM_A, &syn((A, 1), (INTERNET, 443)).tcp_options(options), Out);
    }
}

#[test]
fn jumbo_segments_stay_in_the_vpc_and_on_the_node() {
    let mut node = Node::new();
    node.carries(FROM_A, &syn((A, 1), (REMOTE, 80)).tcp_options(&mss(segment(9001))), Out);
    node.carries(FROM_A, &syn((A, 1), (B, 80)).tcp_options(&mss(segment(9001))), Into(B));
}

#[test]
fn connections_through_the_stack_are_clamped_too() {
    let mut node = Node::new();
    let offer = |size| syn((NODE, 1), (INTERNET, 443)).tcp_options(&mss(size));
    node.send(TO_ENI, &offer(segment(9001))).is(Passed, &offer(segment(1500)));
    node.send(FROM_ENI, &offer(segment(9001)).reply()).is(Passed, &offer(segment(1500)).reply());
}

#[test]
fn a_packet_that_is_too_big_is_left_to_the_stack_to_refuse_or_fragment() {
    let mut node = Node::new();
    node.range("203.0.113.0/24", 1500, false);
    let datagram = udp((A, 1), (INTERNET, 53));
    node.carries(FROM_A, &datagram.sized(1500), Out);
    node.carries(FROM_A, &datagram.sized(1501), Refused(DropReason::TOO_BIG));
    // In IPv6, only a sender may fragment.
    let fate = crate::FAMILY.pick(Passed, Refused(DropReason::TOO_BIG));
    node.carries(FROM_A, &Packet { dont_fragment: false, ..datagram.sized(1501) }, fate);
    node.range("203.0.113.0/24", 1501, false);
    node.carries(FROM_A, &datagram.sized(1501), Out);
}

#[test]
fn a_batch_of_segments_is_judged_by_their_size() {
    let mut node = Node::new();
    for (packet, fits) in [
        (syn((A, 1), (INTERNET, 443)), segment(1500)),
        (udp((A, 1), (INTERNET, 443)), segment(1500) + 12),
    ] {
        let mut fate = |gso_size| {
            node.run(FROM_A, &packet.sized(3200).frame(), Skb { gso_size, ..Skb::default() }).fate
        };
        assert_eq!(
            [fate(fits.into()), fate(u32::from(fits) + 1)],
            [Out, Refused(DropReason::TOO_BIG)]
        );
    }
}
