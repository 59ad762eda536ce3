//! `ClusterIP`s and host ports that podlane translates in netfilter's place.

use podlane_abi::{Frontend, Holder, maps::scalar};
use rustix::time::{ClockId, clock_gettime};

use crate::node::{Fate::*, *};
use crate::services::flagged;
use podlane_tests::packet::*;

const WEB: End = (SERVICE, 80);
const BACKEND: End = (REMOTE, 8080);

fn node_with_lease(seconds_left: i64) -> Node {
    let mut node = Node::new();
    node.serve(WEB, &[BACKEND], flagged(Frontend::SHORTCUT));
    set_lease(&mut node, scalar::FRONTENDS_LEASE, seconds_left);
    node
}

fn set_lease(node: &mut Node, place: u32, seconds_left: i64) {
    let until = (clock_gettime(ClockId::Monotonic).tv_sec + seconds_left).max(1);
    node.store("SCALARS", place, u32::try_from(until).unwrap());
    node.configure(|_| ());
}

#[test]
fn only_a_pod_on_the_fast_path_takes_the_shortcut() {
    let mut node = node_with_lease(600);
    let first = syn((A, 1), WEB);
    node.send(FROM_A, &first).is(Out, &first.to(BACKEND).hop());
    node.carries(FROM_ENI, &first.from((REMOTE, 1)), Passed);
    node.carries(TO_ENI, &first.from((NODE, 1)), Passed);
    node.give(B, Holder::STACK_POD, 1);
    node.carries(FROM_B, &first.from((B, 1)), Passed);
    node.configure(|config| config.fast_path = 0);
    node.carries(FROM_A, &first.from((A, 2)), Passed);
}

#[test]
fn only_an_outside_client_takes_the_shortcut_to_a_node_port_and_only_on_the_primary_address() {
    let (mut node, second) = (node_with_lease(600), ip(10, 0, 0, 99));
    node.give(second, Holder::NODE, 1);
    let (masked, kept) = (Frontend::SHORTCUT | Frontend::EXTERNAL, Frontend::KEEP_CLIENT);
    node.serve((ANY, 30_000), &[BACKEND], flagged(masked));
    node.serve((ANY, 30_001), &[(B, 80)], flagged(masked | kept));
    let (far, near) =
        (syn((INTERNET, 2000), (NODE, 30_000)), syn((INTERNET, 2000), (NODE, 30_001)));
    let outcome = node.send(FROM_ENI, &far);
    outcome.is(Out, &far.from(outcome.borrowed()).to(BACKEND).hop());
    node.send(FROM_ENI, &near).is(Into(B), &near.to((B, 80)).hop());
    node.carries(FROM_ENI, &far.to((second, 30_000)), Passed);
    node.carries(FROM_A, &far.from((A, 2000)), Passed);
    node.carries(FROM_ENI, &far.from((A, 2000)), Passed);
    set_lease(&mut node, scalar::FRONTENDS_LEASE, -2);
    node.carries(FROM_ENI, &far.from((INTERNET, 2001)), Passed);
}

#[test]
fn a_connection_that_the_table_has_no_room_for_is_left_to_kube_proxy() {
    let mut node = node_with_lease(600);
    node.serve((ANY, 30_000), &[BACKEND], flagged(Frontend::SHORTCUT | Frontend::EXTERNAL));
    crate::capacity::fill(&mut node, 0);
    node.carries(FROM_A, &syn((A, 1), WEB), Passed);
    node.carries(FROM_ENI, &syn((INTERNET, 2000), (NODE, 30_000)), Passed);
}

#[test]
fn without_the_agent_new_connections_go_to_kube_proxy_and_open_ones_stay() {
    let mut node = node_with_lease(600);
    let (first, datagram) = (syn((A, 1), WEB), udp((A, 1), WEB));
    node.send(FROM_A, &datagram);
    node.send(FROM_A, &first);
    node.send(FROM_ENI, &first.to(BACKEND).reply());
    node.send(FROM_A, &first.reply().reply());
    set_lease(&mut node, scalar::FRONTENDS_LEASE, -2);
    for open in [first.reply().reply(), datagram.clone()] {
        node.send(FROM_A, &open).is(Out, &open.to(BACKEND).hop());
    }
    for new in [first, datagram] {
        node.carries(FROM_A, &new.from((A, 2)), Passed);
    }
}

#[test]
fn a_flow_that_kube_proxy_has_stays_with_it_when_the_shortcut_opens() {
    let mut node = node_with_lease(-2);
    let datagram = udp((A, 1), WEB);
    node.carries(FROM_A, &datagram, Passed);
    set_lease(&mut node, scalar::FRONTENDS_LEASE, 600);
    node.carries(FROM_A, &datagram, Passed);
    node.carries(FROM_A, &syn((A, 1), WEB).flags(ACK), Passed);
}

#[test]
fn without_the_agent_any_destination_may_be_a_new_service() {
    let mut node = Node::new();
    set_lease(&mut node, scalar::PROXIED_LEASE, 600);
    let open = syn((A, 1), BACKEND);
    node.send(FROM_A, &open).is(Out, &open.hop());
    set_lease(&mut node, scalar::PROXIED_LEASE, -2);
    node.carries(FROM_A, &open.from((A, 2)), Passed);
    node.send(FROM_A, &open.flags(ACK)).is(Out, &open.flags(ACK).hop());
}

/// Conntrack's entry would stay behind, and give the fragments of a reply another source port.
#[test]
fn a_flow_to_a_host_port_that_netfilter_has_stays_with_it_when_the_fast_path_opens() {
    let mut node = Node::new();
    node.host_port((ANY, 8080), (B, 80));
    let flows =
        [(FROM_A, A), (FROM_ENI, REMOTE)].map(|(at, client)| (at, udp((client, 1), (NODE, 8080))));
    for fast_path in [0, 1] {
        node.configure(|config| config.fast_path = fast_path);
        for (at, datagram) in &flows {
            node.carries(*at, datagram, Passed);
        }
    }
    let new = udp((A, 2), (NODE, 8080));
    node.send(FROM_A, &new).is(Into(B), &new.to((B, 80)).hop());
}
