//! Seeded streams of damaged and nonsensical packets.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fastrand::Rng;
use podlane_abi::{DropReason, Frontend, Hook};

use crate::mtu::mss;
use crate::node::{Fate::*, *};
use crate::services::flagged;
use crate::{Addr, FAMILY};
use podlane_tests::packet::*;

/// The bytes of a frame that say how the rest is to be read.
const FIELDS: [usize; 6] = FAMILY.pick([14, 16, 17, 20, 21, 23], [14, 18, 19, 20, 21, 14]);

fn end(rng: &mut Rng) -> End {
    let addresses = [A, B, NODE, REMOTE, INTERNET, INTERNET, SERVICE, LOCALHOST, GROUP];
    (rng.choice(addresses).unwrap(), rng.choice([0, 80, 8080, 40_000]).unwrap())
}

/// There are few addresses and ports, so that many packets meet an earlier one's entries.
fn any_packet(rng: &mut Rng, src: End) -> Packet {
    let dst = end(rng);
    let mut packet = match rng.u8(..8) {
        0 | 1 => syn(src, dst).tcp_options(&mss(rng.u16(..))),
        2 => syn(src, dst).flags(rng.u8(..)),
        3 | 4 => udp(src, dst),
        5 => packet(src, dst, Kind::Echo { is_reply: rng.bool() }),
        6 => udp(dst, src).error(src.0, (rng.choice([3, 5, 11]).unwrap(), 1), rng.usize(..60)),
        _ => packet(src, dst, Kind::Other(rng.u8(..))),
    };
    packet.ttl = rng.choice([1, 2, 64, 64, 64]).unwrap();
    packet.ip_options = vec![1; rng.choice([0, 0, 0, 4, 40]).unwrap()];
    match rng.u8(..8) {
        0 => packet.fragment(0, 8 * rng.usize(1..4)),
        1 => packet.fragment(8, 16),
        _ => packet,
    }
}

fn damage(rng: &mut Rng, frame: &mut Vec<u8>) {
    for _ in 0..rng.choice([0, 0, 1, 1, 2, 5]).unwrap() {
        let at = rng.usize(14..frame.len());
        match rng.u8(..4) {
            // Test-run accepts nothing shorter than an IP header.
            0 => frame.truncate(at.max(14 + HEADER)),
            1 => frame[at] ^= 1 << rng.u8(..8),
            2 => frame[rng.choice(FIELDS).unwrap()] = rng.u8(..),
            _ => frame[at] = rng.u8(..),
        }
    }
}

fn addresses(frame: &[u8]) -> [IpAddr; 2] {
    let places = FAMILY.pick([26, 30], [22, 38]);
    places.map(|at| Addr { octets: *frame[at..].first_chunk().unwrap() }.into())
}

/// Follows a frame as far as it gets. The stack is taken to forward whatever it is given, by the
/// primary ENI.
fn leaves_by_eni(node: &mut Node, outcome: &Outcome) -> Option<Vec<u8>> {
    let [_, dst] = addresses(&outcome.frame);
    if !matches!(outcome.fate, Out | Passed | Injected)
        || [A, B, NODE].contains(&dst)
        || dst.is_loopback()
    {
        return None;
    }
    let egress = node.run(TO_ENI, &outcome.frame, outcome.skb);
    let [_, dst] = addresses(&egress.frame);
    (matches!(egress.fate, Out | Passed) && ![A, B].contains(&dst)).then_some(egress.frame)
}

/// That every drop has exactly one reason is checked for each packet, by [`Node::run`].
#[test]
fn nothing_leaves_with_a_forged_or_untranslated_source() {
    let (mut node, mut fates) = (Node::new(), BTreeMap::<String, u32>::new());
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        node.reset();
        node.host_port((ANY, 8080), (B, 80));
        node.serve((SERVICE, 80), &[(REMOTE, 80)], flagged(Frontend::EXTERNAL));
        // Only these may be answered with a pod's address outside the VPC.
        let mut clients = vec![];
        for step in 0..400 {
            let (at, own) =
                rng.choice([(FROM_A, A), (FROM_A, A), (FROM_B, B), (FROM_ENI, REMOTE)]).unwrap();
            let src = if rng.u8(..8) == 0 { end(rng) } else { (own, end(rng).1) };
            let mut frame = any_packet(rng, src).frame();
            damage(rng, &mut frame);
            let context = format!("seed {seed}, step {step}, {at:?}: {frame:02x?}");
            let (outcome, [claimed, _]) = (node.run(at, &frame, Skb::default()), addresses(&frame));
            *fates.entry(format!("{:?}", outcome.fate)).or_default() += 1;
            if at.0 == Hook::FROM_ENI {
                clients.push([addresses(&outcome.frame)[1], claimed]);
                continue;
            }
            assert!(claimed == own || matches!(outcome.fate, Dropped(_)), "{context}");
            if let Some([src, dst]) =
                leaves_by_eni(&mut node, &outcome).map(|frame| addresses(&frame))
            {
                let may_keep = FAMILY.twin_range("10.0.0.0/16").contains(&dst)
                    || clients.contains(&[src, dst]);
                assert!(
                    [NODE, SERVICE].contains(&src) || (src == own && may_keep),
                    "left from {src}; {context}"
                );
            }
        }
    }
    let reasons = [DropReason::MALFORMED, DropReason::SPOOFED_SOURCE].map(Dropped);
    for fate in [Into(A), Into(B), Out, Passed].into_iter().chain(reasons) {
        assert!(fates[&format!("{fate:?}")] > 20, "too few packets were {fate:?}: {fates:?}");
    }
}

#[test]
fn a_pods_packet_that_is_cut_short_anywhere_is_malformed() {
    let mut node = Node::new();
    for packet in openers((A, 1), (INTERNET, 80)) {
        let frame = Packet { ip_options: vec![1; 8], ..packet }.frame();
        for length in 14 + HEADER..frame.len() {
            assert_eq!(
                node.run(FROM_A, &frame[..length], Skb::default()).fate,
                Dropped(DropReason::MALFORMED)
            );
        }
    }
}
