//! Which answers count, and the ways in which one can arrive.

use std::net::IpAddr;

use hickory_proto::op::{Message, ResponseCode};
use podlane_tests::packet::*;

use super::Guarded;
use super::dns::{CLIENT_PORT, RESOLVER, address, allowing, answer, datagram, query};
use crate::node::*;

const CLIENT: End = (A, CLIENT_PORT);
const READ: [u64; 4] = [1, 0, 0, 0];
const MALFORMED: [u64; 4] = [0, 1, 0, 0];
const UNASKED: [u64; 4] = [0, 0, 1, 0];

fn hosts(count: u32) -> Vec<IpAddr> {
    (0..count).map(|number| after(ip(10, 0, 128, 0), number)).collect()
}

fn giving(addresses: &[IpAddr]) -> Message {
    answer(&query("a.test"), addresses.iter().map(|&it| address("a.test", it)))
}

#[test]
fn an_answer_that_no_query_of_the_pod_has_asked_for_opens_nothing() {
    let mut other_id = giving(&[INTERNET]);
    other_id.metadata.id += 1;
    for (asker, asked, given) in [
        (CLIENT, "a.test", other_id),
        (CLIENT, "b.test", giving(&[INTERNET])),
        ((A, CLIENT_PORT + 1), "a.test", giving(&[INTERNET])),
        ((B, CLIENT_PORT), "a.test", giving(&[INTERNET])),
    ] {
        let mut guarded = Guarded::new(&allowing(&["*.test"]));
        guarded.carry(&datagram(asker, RESOLVER, &query(asked)));
        assert_eq!(
            guarded.count_answers(|it| it.carry(&datagram(RESOLVER, CLIENT, &given))),
            UNASKED
        );
        assert!(!guarded.connects(A, INTERNET) && !guarded.connects(B, INTERNET));
    }
}

#[test]
fn a_query_is_answered_once_and_only_by_a_trusted_resolver() {
    let (mut guarded, stranger) = (Guarded::new(&allowing(&["a.test"])), (ip(10, 0, 7, 7), 53));
    guarded.carry(&datagram(CLIENT, stranger, &query("a.test")));
    guarded.carry(&datagram(CLIENT, RESOLVER, &query("a.test")));
    guarded.carry(&datagram(stranger, CLIENT, &giving(&[INTERNET])));
    assert_eq!(
        guarded.count_answers(|it| it.carry(&datagram(RESOLVER, CLIENT, &giving(&[])))),
        READ
    );
    assert_eq!(
        guarded.count_answers(|it| it.carry(&datagram(RESOLVER, CLIENT, &giving(&[INTERNET])))),
        UNASKED
    );
    assert!(!guarded.connects(A, INTERNET));
}

#[test]
fn a_malformed_answer_is_delivered_and_counted_and_opens_not_even_its_sound_records() {
    let mut guarded = Guarded::new(&allowing(&["a.test"]));
    let whole = datagram(RESOLVER, CLIENT, &giving(&hosts(2)));
    guarded.carry(&datagram(CLIENT, RESOLVER, &query("a.test")));
    for length in 0..whole.payload.len() {
        let cut = Packet { payload: whole.payload[..length].into(), ..whole.clone() };
        assert_eq!(guarded.count_answers(|it| it.carry(&cut)), MALFORMED, "{length} bytes");
    }
    assert!(guarded.lookups(A).is_empty());
    assert_eq!(guarded.count_answers(|it| it.carry(&whole)), READ);
}

#[test]
fn an_answer_that_reports_an_error_opens_nothing() {
    let (mut guarded, mut refusal) = (Guarded::new(&allowing(&["a.test"])), giving(&[INTERNET]));
    refusal.metadata.response_code = ResponseCode::NXDomain;
    guarded.exchange(A, &query("a.test"), &refusal);
    assert!(!guarded.connects(A, INTERNET));
}

#[test]
fn a_fragmented_answer_opens_its_addresses_with_its_last_fragment() {
    for order in [[0, 1, 2], [0, 2, 1], [2, 1, 0]] {
        let mut guarded = Guarded::new(&allowing(&["a.test"]));
        guarded.carry(&datagram(CLIENT, RESOLVER, &query("a.test")));
        let whole = datagram(RESOLVER, CLIENT, &giving(&hosts(200)));
        for number in order {
            assert!(guarded.lookups(A).is_empty(), "{order:?}");
            let fragment =
                whole.fragment(1400 * number, if number == 2 { 7000 } else { 1400 * (number + 1) });
            let arrival = guarded.node.send(FROM_ENI, &fragment);
            if arrival.fate == Fate::Passed {
                assert_eq!(
                    guarded.node.forward(TO_A, &fragment.hop(), &arrival).fate,
                    Fate::Passed
                );
            }
        }
        assert_eq!(guarded.lookups(A).len(), 200, "{order:?}");
    }
}

/// One direction of a connection, whose SYN has been sent.
struct Stream(Packet);

impl Stream {
    fn segments(&self, messages: &[&Message], size: usize) -> Vec<Packet> {
        let framed = |message: &&Message| {
            let bytes = message.to_vec().unwrap();
            [&u16::try_from(bytes.len()).unwrap().to_be_bytes()[..], &bytes].concat()
        };
        let bytes: Vec<_> = messages.iter().flat_map(framed).collect();
        let segment = |(payload, start): (&[u8], usize)| Packet {
            payload: payload.into(),
            ..self.0.flags(ACK).seq_ahead((1 + start).try_into().unwrap())
        };
        bytes.chunks(size).zip((0..).step_by(size)).map(segment).collect()
    }
}

fn connect(guarded: &mut Guarded) -> [Stream; 2] {
    let opening = Packet { payload: vec![], ..syn(CLIENT, RESOLVER) };
    [opening.clone(), opening.reply()].map(|packet| {
        guarded.carry(&packet);
        Stream(packet)
    })
}

#[test]
fn an_answer_over_tcp_counts_however_its_segments_are_cut_repeated_or_swapped() {
    for (count, size) in [(1, 1400), (2, 1), (100, 333), (1800, 1400)] {
        let mut guarded = Guarded::new(&allowing(&["a.test"]));
        let [up, down] = connect(&mut guarded);
        up.segments(&[&query("a.test")], size).iter().for_each(|segment| guarded.carry(segment));
        let mut segments = down.segments(&[&giving(&hosts(count))], size);
        segments.chunks_mut(3).for_each(<[_]>::reverse);
        let last = segments.pop().unwrap();
        for segment in &segments {
            guarded.carry(segment);
            guarded.carry(segment);
        }
        assert!(guarded.lookups(A).is_empty());
        assert_eq!(
            guarded.count_answers(|it| it.carry(&last)),
            READ,
            "{count} addresses by {size} bytes"
        );
        assert!(guarded.lookups(A).into_keys().eq(hosts(count)));
    }
}

#[test]
fn several_messages_can_share_a_segment() {
    let mut guarded = Guarded::new(&allowing(&["*.test"]));
    let ([up, down], second) = (connect(&mut guarded), query("b.test"));
    guarded.carry(&up.segments(&[&query("a.test"), &second], 1400)[0]);
    let answers = [&answer(&second, [address("b.test", INTERNET)]), &giving(&hosts(1))];
    guarded.carry(&down.segments(&answers, 1400)[0]);
    assert!(guarded.connects(A, INTERNET) && guarded.connects(A, hosts(1)[0]));
}
