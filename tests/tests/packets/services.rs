//! Host ports, and Services under `services.mode: ebpf`.

use std::collections::BTreeSet;

use podlane_abi::wide::{Backend, ClientKey, FrontendKey, MemberKey};
use podlane_abi::{BackendSet, DropReason, Frontend, Holder, NO_ENI, SlotKey, protocol};

use crate::errors::PORT_UNREACHABLE;
use crate::mtu::{mss, segment};
use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

const WEB: End = (SERVICE, 80);

impl Node {
    pub fn host_port(&mut self, (address, port): End, pod: End) {
        for number in [protocol::TCP, protocol::UDP] {
            self.insert(
                "HOST_PORTS",
                FrontendKey::new(address, port, number),
                Backend::new(pod.0, pod.1),
            );
        }
    }

    /// Points a frontend at a new set of backends, which outside clients get too unless it keeps
    /// their address.
    pub fn serve(&mut self, (address, port): End, backends: &[End], frontend: Frontend) {
        let id = self.configure(|_| ());
        for (index, &(address, port)) in (0..).zip(backends) {
            let backend = Backend::new(address, port);
            self.insert("BACKENDS", SlotKey { set: id, index }, backend);
            self.insert("MEMBERS", MemberKey { set: id, backend }, 1_u8);
        }
        let inside = BackendSet { id, len: backends.len().try_into().unwrap() };
        let is_elsewhere =
            frontend.has(Frontend::KEEP_CLIENT) && backends.iter().all(|end| end.0 == REMOTE);
        let outside = if is_elsewhere { BackendSet::default() } else { inside };
        for number in [protocol::TCP, protocol::UDP] {
            self.insert(
                "FRONTENDS",
                FrontendKey::new(address, port, number),
                Frontend { inside, outside, ..frontend },
            );
        }
    }

    fn backend(&mut self, packet: &Packet) -> End {
        ends(&self.send(FROM_A, packet).frame)[1]
    }
}

pub fn flagged(flags: u32) -> Frontend {
    Frontend { flags, ..Frontend::default() }
}

#[test]
fn a_host_port_shows_the_pod_its_client_and_clamps_the_segment_size() {
    let mut node = Node::new();
    node.host_port((ANY, 8080), (B, 80));
    let offer = |size| syn((INTERNET, 1), (NODE, 8080)).tcp_options(&mss(size));
    node.send(FROM_ENI, &offer(8961)).is(Into(B), &offer(segment(1500)).to((B, 80)).hop());
    node.send(FROM_B, &offer(8961).to((B, 80)).reply())
        .is(Out, &offer(segment(1500)).reply().hop());
    let (_, replies) = node.flows().into_iter().find(|(_, flow)| flow.is_reply()).unwrap();
    assert_eq!(replies.eni, 0, "replies leave by the ENI of the node's address, not of the pod's");
}

#[test]
fn a_host_port_answers_only_on_its_address_and_only_on_the_node() {
    let mut node = Node::new();
    let second = ip(10, 0, 0, 99);
    node.give(second, Holder::NODE, 1);
    node.host_port((second, 8080), (B, 80));
    node.host_port((ANY, 9090), (B, 90));
    assert_eq!(node.send(FROM_ENI, &syn((REMOTE, 1), (second, 8080))).fate, Into(B));
    node.carries(FROM_ENI, &syn((REMOTE, 1), (NODE, 8080)), Passed);
    node.carries(FROM_ENI, &syn((REMOTE, 1), (A, 9090)), Into(A));
    node.carries(FROM_ENI, &syn((REMOTE, 1), (LOCALHOST, 9090)), Passed);
}

#[test]
fn a_pod_reaches_its_own_host_port_behind_the_nodes_address() {
    let mut node = Node::new();
    node.host_port((ANY, 8080), (A, 80));
    let first = udp((A, 2001), (NODE, 8080));
    let outcome = node.send(FROM_A, &first);
    let arrived = first.from(outcome.borrowed()).to((A, 80)).hop();
    outcome.is(Into(A), &arrived);
    node.send(FROM_A, &arrived.reply()).is(Into(A), &first.reply().hop());
}

#[test]
fn the_node_reaches_a_host_port_on_its_own_address_and_on_loopback() {
    let mut node = Node::new();
    node.host_port((ANY, 8080), (A, 80));
    let first = syn((NODE, 1), (NODE, 8080));
    node.send(LOOPBACK, &first).is(Out, &first.to((A, 80)));
    node.send(FROM_A, &first.to((A, 80)).reply()).is(Passed, &first.reply());

    let first = syn((LOCALHOST, 2001), (LOCALHOST, 8080));
    let outcome = node.send(LOOPBACK, &first);
    let arrived = first.from(outcome.borrowed()).to((A, 80));
    outcome.is(Out, &arrived);
    node.send(FROM_A, &arrived.reply()).is(Injected, &first.reply());
}

#[test]
fn a_cluster_ip_leads_to_a_backend_here_or_elsewhere() {
    let mut node = Node::new();
    for (port, backend, there, back) in
        [(1, (B, 8080), Into(B), FROM_B), (2, (REMOTE, 8080), Out, FROM_ENI)]
    {
        node.serve(WEB, &[backend], Frontend::default());
        for first in [syn((A, port), WEB), udp((A, port), WEB)] {
            node.send(FROM_A, &first).is(there, &first.to(backend).hop());
            node.send(back, &first.to(backend).reply()).is(Into(A), &first.reply().hop());
            let error = node.send(back, &first.to(backend).error(backend.0, PORT_UNREACHABLE, 576));
            error.is(Into(A), &first.error(SERVICE, PORT_UNREACHABLE, 576).hop());
        }
    }
}

#[test]
fn a_backend_outside_the_vpc_sees_the_nodes_address() {
    let mut node = Node::new();
    node.serve(WEB, &[(INTERNET, 443)], Frontend::default());
    let first = syn((A, 2001), WEB);
    let outcome = node.send(FROM_A, &first);
    let left = first.from(outcome.borrowed()).to((INTERNET, 443)).hop();
    outcome.is(Out, &left);
    node.send(FROM_ENI, &left.reply()).is(Into(A), &first.reply().hop());
}

#[test]
fn connections_spread_over_the_backends_unless_there_is_affinity() {
    let mut node = Node::new();
    let backends = [(REMOTE, 1), (REMOTE, 2), (B, 3)];
    for (affinity_seconds, ports, used) in [(0, 0..80, 3), (600, 80..120, 1)] {
        node.serve(
            WEB,
            &backends,
            Frontend { affinity_seconds, affinity_group: 1, ..Frontend::default() },
        );
        let chosen: BTreeSet<_> = ports.map(|port| node.backend(&syn((A, port), WEB))).collect();
        assert!(
            chosen.len() == used && chosen.iter().all(|end| backends.contains(end)),
            "{chosen:?}"
        );
    }
}

#[test]
fn udp_leaves_a_backend_that_has_gone_and_established_tcp_stays() {
    let mut node = Node::new();
    node.serve(WEB, &[(REMOTE, 1)], Frontend::default());
    let (datagram, first) = (udp((A, 1), WEB), syn((A, 1), WEB));
    node.send(FROM_A, &first);
    node.send(FROM_ENI, &first.to((REMOTE, 1)).reply());
    node.send(FROM_A, &first.reply().reply());
    assert_eq!(node.backend(&datagram), (REMOTE, 1));
    node.serve(WEB, &(1..30).map(|port| (REMOTE, port)).collect::<Vec<_>>(), Frontend::default());
    assert_eq!(node.backend(&datagram), (REMOTE, 1));
    node.serve(WEB, &[(REMOTE, 2)], Frontend::default());
    assert_eq!(node.backend(&datagram), (REMOTE, 2));
    assert_eq!(node.backend(&first.reply().reply()), (REMOTE, 1));
}

#[test]
fn a_node_port_hides_the_client_unless_the_policy_is_local() {
    let mut node = Node::new();
    let first = syn((INTERNET, 2001), (NODE, 30_000));
    node.serve((ANY, 30_000), &[(REMOTE, 80)], flagged(Frontend::EXTERNAL));
    let outcome = node.send(FROM_ENI, &first);
    let left = first.from(outcome.borrowed()).to((REMOTE, 80)).hop();
    outcome.is(Out, &left);
    node.send(FROM_ENI, &left.reply()).is(Out, &first.reply().hop());

    let (first, local) =
        (first.from((INTERNET, 2)), flagged(Frontend::EXTERNAL | Frontend::KEEP_CLIENT));
    node.serve((ANY, 30_000), &[(REMOTE, 80)], local);
    node.drops(FROM_ENI, &first, DropReason::NO_LOCAL_ENDPOINTS);
    node.serve((ANY, 30_000), &[(B, 80)], local);
    node.send(FROM_ENI, &first).is(Into(B), &first.to((B, 80)).hop());
}

#[test]
fn a_load_balancer_admits_only_its_source_ranges() {
    let mut node = Node::new();
    node.trie("SOURCE_RANGES", 32 + 24, ClientKey { group: 7, address: INTERNET }, 1_u8);
    node.serve(WEB, &[(B, 80)], Frontend { sources: 7, ..flagged(Frontend::EXTERNAL) });
    assert_eq!(node.send(FROM_ENI, &syn((INTERNET, 1), WEB)).fate, Into(B));
    node.drops(FROM_ENI, &syn((REMOTE, 1), WEB), DropReason::SOURCE_NOT_ALLOWED);
}

#[test]
fn a_service_without_endpoints_is_refused_in_its_own_name() {
    let mut node = Node::new();
    node.serve(WEB, &[], flagged(Frontend::NO_ENDPOINTS));
    let first = syn((A, 1), WEB);
    node.send(FROM_A, &first).is(Refused(DropReason::NO_ENDPOINTS), &first.to((NODE, 0)));
    let reset = first.reply().flags(RST | ACK);
    node.send(TO_A, &reset.from((NODE, 0))).is(Passed, &reset);
}

#[test]
fn a_cluster_ip_that_the_node_has_is_served_by_the_node_only_at_its_untracked_ports() {
    let mut node = Node::new();
    node.serve(WEB, &[(B, 80)], Frontend::default());
    node.give(SERVICE, Holder::NODE, NO_ENI);
    node.insert("UNTRACKED_PORTS", FrontendKey::new(WEB.0, WEB.1, protocol::UDP), 1_u8);
    node.carries(FROM_A, &udp((A, 1), WEB), Passed);
    assert_eq!(node.send(FROM_A, &syn((A, 1), WEB)).fate, Into(B));
    node.clear("UNTRACKED_PORTS");
    node.configure(|_| ());
    assert_eq!(node.send(FROM_A, &udp((A, 1), WEB)).fate, Into(B));
}

#[test]
fn a_port_that_is_used_again_does_not_lead_to_a_backend_that_died_silently() {
    let mut node = Node::new();
    node.serve(WEB, &[(REMOTE, 1)], Frontend::default());
    let first = syn((A, 1), WEB);
    node.send(FROM_A, &first);
    node.send(FROM_ENI, &first.to((REMOTE, 1)).reply());
    node.send(FROM_A, &first.reply().reply());
    node.serve(WEB, &[(B, 2)], Frontend::default());
    assert_eq!(node.backend(&first.reply().reply().flags(FIN | ACK)), (REMOTE, 1));
    assert_eq!(node.backend(&first), (B, 2));

    node.vacate(B);
    node.serve(WEB, &[(REMOTE, 3)], Frontend::default());
    node.carries(FROM_A, &first.reply().reply(), Passed);
    assert_eq!(node.backend(&first), (REMOTE, 3));
}
