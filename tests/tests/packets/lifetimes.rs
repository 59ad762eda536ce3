//! How long a connection is remembered, and what can end it.

use podlane_abi::{Config, DropReason, State};
use rustix::time::{ClockId, clock_gettime};

use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

/// Opens a translated connection. Returns the next ACK of the pod, and of the server.
pub fn establish(node: &mut Node) -> (Packet, Packet) {
    let first = syn((A, 1234), (INTERNET, 443));
    let answer = node.masquerades(FROM_A, &first).reply();
    node.send(FROM_ENI, &answer).is(Into(A), &first.reply().hop());
    let ack = first.reply().reply();
    let left = node.masquerades(FROM_A, &ack);
    (ack, left.reply())
}

#[track_caller]
fn assert_state(node: &mut Node, state: State) {
    assert_eq!(node.state(), state);
    assert_timeout(node, TIMEOUTS[usize::from(state.0)].into());
}

#[track_caller]
fn assert_timeout(node: &mut Node, timeout: i64) {
    let left = i64::from(node.flows()[0].1.expires) - clock_gettime(ClockId::Monotonic).tv_sec;
    assert!((timeout - 9..=timeout).contains(&left), "{left} s are left, and not {timeout}");
}

#[test]
fn unacknowledged_data_shortens_the_timeout_until_it_is_acknowledged() {
    let mut node = Node::new();
    node.configure(|config| config.timeouts[Config::UNACKNOWLEDGED] = 305);
    let (pod, _) = establish(&mut node);
    let left = node.masquerades(FROM_A, &pod);
    assert_timeout(&mut node, 305);
    let acknowledgement = Packet { payload: vec![], ..left.seq_ahead(15).reply() };
    assert_eq!(node.send(FROM_ENI, &acknowledgement).fate, Into(A));
    assert_state(&mut node, State::ESTABLISHED);
}

#[test]
fn after_an_orderly_close_a_port_rests_unless_no_other_is_left() {
    let mut node = Node::new();
    for _ in 0..20 {
        node.reset();
        node.configure(|config| {
            config.last_port = config.first_port + 1;
            config.timeouts[Config::TIME_WAIT] = 65;
        });
        let (pod, server) = establish(&mut node);
        node.send(FROM_ENI, &server.flags(FIN | ACK));
        node.masquerades(FROM_A, &pod.flags(FIN | ACK));
        assert_timeout(&mut node, 65);
        assert_ne!(node.masquerades(FROM_B, &syn((B, 2001), (INTERNET, 443))).src, server.dst);
        assert_eq!(node.masquerades(FROM_B, &syn((B, 2002), (INTERNET, 443))).src, server.dst);
    }
}

#[test]
fn the_timeout_follows_the_state_of_tcp() {
    let mut node = Node::new();
    node.masquerades(FROM_A, &syn((A, 1234), (INTERNET, 443)));
    assert_state(&mut node, State::OPENING);
    let (pod, server) = establish(&mut node);
    assert_state(&mut node, State::ESTABLISHED);
    node.masquerades(FROM_A, &pod.flags(FIN | ACK));
    assert_state(&mut node, State::HALF_CLOSED);
    node.send(FROM_ENI, &server.flags(FIN | ACK));
    assert_state(&mut node, State::CLOSED);
    node.masquerades(FROM_A, &pod.seq_ahead(1));
    assert_state(&mut node, State::CLOSED);
}

#[test]
fn traffic_renews_a_connection_and_silence_ends_it() {
    let mut node = Node::new();
    let (_, server) = establish(&mut node);
    node.idle(431_000);
    assert_eq!(node.send(FROM_ENI, &server).fate, Into(A));
    assert_state(&mut node, State::ESTABLISHED);
    node.idle(432_002);
    node.carries(FROM_ENI, &server, Passed);
    assert_eq!(node.flows(), []);
}

#[test]
fn a_refused_connection_is_closed() {
    let mut node = Node::new();
    let left = node.masquerades(FROM_A, &syn((A, 2001), (INTERNET, 443)));
    assert_eq!(node.send(FROM_ENI, &left.reply().flags(RST | ACK)).fate, Into(A));
    assert_state(&mut node, State::CLOSED);
}

#[test]
fn a_reset_connections_port_is_free_at_once() {
    let mut node = Node::new();
    node.configure(|config| config.last_port = config.first_port);
    let ((pod, _), next) = (establish(&mut node), syn((B, 2001), (INTERNET, 443)));
    node.drops(FROM_B, &next, DropReason::NO_FREE_PORT);
    node.masquerades(FROM_A, &pod.flags(RST));
    let left = node.masquerades(FROM_B, &next);
    node.send(FROM_ENI, &left.reply()).is(Into(B), &next.reply().hop());
    assert_state(&mut node, State::OPENING);
}

#[test]
fn a_client_may_use_its_port_again_straight_after_closing() {
    let mut node = Node::new();
    let (pod, _) = establish(&mut node);
    node.masquerades(FROM_A, &pod.flags(RST));
    establish(&mut node);
    assert_state(&mut node, State::ESTABLISHED);
}

#[test]
fn stray_segments_do_not_end_a_connection() {
    let mut node = Node::new();
    let (pod, server) = establish(&mut node);
    for distance in [1 << 20, 1 << 31, u32::MAX - 100] {
        for flags in [RST, RST | ACK, FIN | ACK, SYN, SYN | ACK] {
            assert_eq!(node.send(FROM_ENI, &server.flags(flags).seq_ahead(distance)).fate, Into(A));
            assert_eq!(
                node.masquerades(FROM_A, &pod.flags(flags).seq_ahead(distance)).src,
                server.dst
            );
            assert_state(&mut node, State::ESTABLISHED);
        }
    }
}

#[test]
fn a_reset_that_the_pod_only_challenges_is_undone() {
    let mut node = Node::new();
    let (pod, server) = establish(&mut node);
    node.send(FROM_ENI, &server.flags(RST).seq_ahead(100));
    assert_state(&mut node, State::CLOSED);
    assert_eq!(node.masquerades(FROM_A, &pod).src, server.dst);
    assert_state(&mut node, State::ESTABLISHED);
}

#[test]
fn udp_is_a_stream_once_it_is_answered_and_goes_on() {
    let mut node = Node::new();
    let query = udp((A, 2001), (INTERNET, 53));
    let left = node.masquerades(FROM_A, &query);
    node.idle(3);
    node.masquerades(FROM_A, &query);
    assert_state(&mut node, State::DATAGRAM);
    node.send(FROM_ENI, &left.reply());
    assert_state(&mut node, State::STREAM);
}

#[test]
fn an_entry_that_was_swept_from_under_a_live_connection_comes_back() {
    let mut node = Node::new();
    let (pod, server) = establish(&mut node);
    let (key, _) = node.flows().into_iter().find(|(_, flow)| flow.is_reply()).unwrap();
    node.map::<aya::maps::HashMap<_, _, Stored<podlane_abi::wide::Flow>>>("FLOWS")
        .remove(&narrow(key))
        .unwrap();
    node.idle(2);
    node.masquerades(FROM_A, &pod);
    assert_eq!(node.send(FROM_ENI, &server).fate, Into(A));
    assert_state(&mut node, State::ESTABLISHED);
}
