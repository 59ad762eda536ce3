//! A policy holds for every kind of packet, on every way through the node.

use podlane_abi::{
    DenialCause, DropReason, Frontend, Note, Ruling, protocol,
    wide::{Denial, FlowKey},
};
use podlane_tests::packet::*;
use serde_json::{Value, json};

use super::world::World;
use super::{DENIED, Guarded};
use crate::capacity::fill;
use crate::node::{Fate::*, *};

const ENI: u32 = FROM_ENI.1;
const TO_B: At = At(TO_A.0, FROM_B.1);

/// Isolates the pod `a` in both directions, apart from these rules.
pub fn isolating_a(ingress: &Value, egress: &Value) -> World {
    let selector = json!({"matchLabels": {"name": "a"}});
    World::with(&[
        json!({"podSelector": selector, "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress}),
    ])
}

fn closed() -> World {
    isolating_a(&json!([]), &json!([]))
}

/// The pod `a` may open any connection, and accepts none.
fn only_outwards() -> World {
    isolating_a(&json!([]), &json!([{}]))
}

pub fn pods(name: &str) -> Value {
    json!([{"podSelector": {"matchLabels": {"name": name}}}])
}

pub fn every_protocol(client: End, server: End) -> Vec<Packet> {
    const GRE: u8 = 47;
    let others = [protocol::SCTP, GRE].map(|number| packet(client, server, Kind::Other(number)));
    openers(client, server).into_iter().chain(others).collect()
}

#[test]
fn replies_pass_in_every_protocol_until_a_change_cuts_both_directions() {
    let mut guarded = Guarded::new(&only_outwards());
    let firsts = every_protocol((A, 1234), (REMOTE, 80));
    for first in &firsts {
        assert!(!guarded.lets_in(&first.reply()), "{first:?} was answered before it was sent");
        assert!(guarded.lets_in(first) && guarded.lets_in(&first.reply()), "{first:?}");
    }
    // Now the server could open a connection of its own, but must not go on with this one.
    guarded.follow(&isolating_a(&json!([{}]), &json!([])));
    for first in &firsts {
        for _ in 0..2 {
            assert!(!guarded.lets_in(&first.reply()) && !guarded.lets_in(first), "{first:?}");
        }
    }
    guarded.follow(&only_outwards());
    assert!(firsts.iter().all(|first| guarded.lets_in(&first.reply())));
}

#[test]
fn a_segment_of_no_connection_does_not_reach_an_isolated_pod() {
    let mut guarded = Guarded::new(&only_outwards());
    let first = syn((REMOTE, 80), (A, 1234));
    for flags in [ACK, SYN | ACK, FIN | ACK, FIN, RST, 0] {
        assert!(!guarded.lets_in(&first.flags(flags)), "flags {flags}");
    }
    assert!(guarded.node.flows().is_empty());
}

#[test]
fn two_pods_that_call_each_other_at_once_open_no_hole() {
    let mut guarded = Guarded::new(&World::with(&[json!({"podSelector": {}})]));
    guarded.node.configure(|config| config.fast_path = 0);
    let gossip = udp((A, 7946), (B, 7946));
    for datagram in [&gossip, &gossip.reply(), &gossip] {
        assert!(!guarded.lets_in(datagram));
    }
}

#[test]
fn a_service_and_a_host_port_are_judged_by_the_backend_and_the_true_client() {
    let mut guarded = Guarded::new(&isolating_a(
        &json!([{"from": pods("remote")}]),
        &json!([{"to": pods("b"), "ports": [{"port": 8080}]}]),
    ));
    let node = &mut guarded.node;
    node.serve((SERVICE, 80), &[(B, 8080)], Frontend::default());
    node.serve((SERVICE, 8080), &[(B, 80)], Frontend::default());
    node.serve((SERVICE, 81), &[(A, 8080)], Frontend::default());
    node.serve(
        (NODE, 30_080),
        &[(A, 80)],
        Frontend { flags: Frontend::EXTERNAL, ..Frontend::default() },
    );
    node.host_port((NODE, 9000), (A, 80));
    assert_eq!(node.send(FROM_A, &syn((A, 1), (SERVICE, 80))).fate, Into(B));
    assert_eq!(node.send(FROM_A, &syn((A, 1), (SERVICE, 8080))).fate, DENIED);
    assert_eq!(
        node.send(FROM_A, &syn((A, 1), (SERVICE, 81))).fate,
        DENIED,
        "itself, through a Service"
    );
    for port in [30_080, 9000] {
        assert_eq!(node.send(FROM_ENI, &syn((REMOTE, port), (NODE, port))).fate, Into(A));
        assert_eq!(node.send(FROM_ENI, &syn((INTERNET, port), (NODE, port))).fate, DENIED);
        assert_eq!(node.send(FROM_B, &syn((B, port), (NODE, port))).fate, DENIED);
    }
}

#[test]
fn what_kube_proxy_translates_is_judged_on_its_way_out_of_the_stack() {
    let mut guarded =
        Guarded::new(&isolating_a(&json!([{"from": pods("b")}]), &json!([{"to": pods("remote")}])));
    guarded.node.carries(FROM_A, &syn((A, 1), (SERVICE, 80)), Passed);
    // The second source is what masquerade makes of it.
    for source in [A, NODE] {
        assert!(guarded.lets_out(TO_ENI, &syn((source, 1), (REMOTE, 80)), FROM_A.1));
        assert!(!guarded.lets_out(TO_ENI, &syn((source, 1), (INTERNET, 80)), FROM_A.1));
        assert!(!guarded.lets_out(TO_B, &syn((source, 1), (B, 80)), FROM_A.1));
    }
    assert!(guarded.lets_out(TO_A, &syn((NODE, 2), (A, 80)), FROM_B.1));
    assert!(
        !guarded.lets_out(TO_A, &syn((NODE, 3), (A, 80)), ENI),
        "a client that only looks like the node"
    );
}

#[test]
fn no_mark_takes_a_client_past_a_denial() {
    let mut guarded = Guarded::new(&closed());
    for mark in crate::marks::FOREIGN_MARKS.into_iter().chain([podlane_abi::TRANSLATED_MARK]) {
        let skb = Skb { mark, came_by: ENI, ..Skb::default() };
        for source in [REMOTE, NODE] {
            assert_eq!(
                guarded.node.run(TO_A, &syn((source, 1), (A, 80)).frame(), skb).fate,
                DENIED
            );
        }
    }
}

#[test]
fn a_masqueraded_client_whose_note_is_lost_is_not_taken_for_the_node() {
    let block = json!([{"from": [{"ipBlock": {"cidr": range("10.0.0.0/16")}}]}]);
    let mut guarded = Guarded::new(&isolating_a(&block, &json!([])));
    let hidden = udp((NODE, 2000), (A, 80)).sized(77);
    assert!(!guarded.lets_out(TO_A, &hidden, ENI));
    assert!(guarded.lets_through(&hidden.from((REMOTE, 2000)).to((NODE, 30_080)), &hidden));
}

#[test]
fn isolation_keeps_no_pod_from_its_own_node() {
    let mut guarded = Guarded::new(&closed());
    // A service mesh has probes come from a link-local address.
    let by_mesh = crate::FAMILY.pick(ip(169, 254, 7, 127), NODE);
    for probe in [NODE, by_mesh].map(|source| udp((source, 1), (A, 80))) {
        assert!(guarded.lets_out(TO_A, &probe, 0));
        guarded.follow(&closed());
        assert!(guarded.lets_in(&probe.reply()));
    }
    assert!(guarded.lets_in(&syn((A, 1), (NODE, 10_250))));
    assert!(!guarded.lets_in(&syn((A, 1), (ip(169, 254, 169, 254), 80))));
    assert!(!guarded.lets_in(&syn((NODE, 2), (A, 80))), "the node's address, forged from outside");
}

#[test]
fn a_cluster_wide_deny_keeps_a_pod_from_its_own_node_but_not_the_node_from_the_pod() {
    for peer in [json!({"nodes": {}}), json!({"networks": [range("10.0.0.0/24")]})] {
        for (tier, is_isolated, passes) in [
            ("Admin", false, false),
            ("Admin", true, false),
            ("Baseline", false, false),
            ("Baseline", true, true),
        ] {
            let world = if is_isolated { closed() } else { World::with(&[]) };
            let mut guarded = Guarded::new(&world.denying(tier, "a", "egress", &peer));
            assert_eq!(guarded.lets_in(&syn((A, 1), (NODE, 10_250))), passes, "{tier} {peer}");
            let probe = udp((NODE, 1), (A, 80));
            assert!(guarded.lets_out(TO_A, &probe, 0));
            guarded.node.configure(|_| ());
            assert!(guarded.lets_in(&probe.reply()));
        }
    }
}

/// The last release wrote no notes, and let every pod reach its node.
#[test]
fn a_generation_without_notes_gives_the_verdicts_of_the_release_that_wrote_it() {
    let everything = json!({"networks": [range("0.0.0.0/0")]});
    let world = World::with(&[]).denying("Admin", "a", "egress", &everything);
    let mut guarded = Guarded::new(&world.denying("Admin", "remote", "egress", &everything));
    let listing = guarded.compiler.listing();
    let of_denials = listing.causes().into_keys().map(Note::IsClusterWide);
    for note in of_denials.chain([Note::RemoteGeneration, Note::TransitGeneration]) {
        let key = (note.key(listing.generation), Note::BITS);
        guarded.node.edit_trie("POLICY_RULES", key, None::<Ruling>);
    }
    guarded.node.host_port((NODE, 9000), (B, 80));
    assert!(!guarded.lets_in(&syn((A, 1), (REMOTE, 80))));
    for first in
        [syn((A, 1), (NODE, 80)), syn((REMOTE, 1), (B, 80)), syn((REMOTE, 2), (NODE, 9000))]
    {
        assert!(guarded.lets_in(&first), "{first:?}");
    }
}

#[test]
fn fragments_follow_their_first() {
    let mut guarded = Guarded::new(&isolating_a(
        &json!([{"ports": [{"protocol": "UDP", "port": 53}]}]),
        &json!([]),
    ));
    for (id, port, is_allowed) in [(1, 53, true), (2, 54, false)] {
        let datagram = Packet { id, ..udp((REMOTE, 1), (A, port)).sized(2500) };
        assert!(!guarded.lets_in(&datagram.fragment(2000, 3000)), "ahead of its first");
        assert_eq!(guarded.lets_in(&datagram.fragment(0, 1000)), is_allowed);
        assert_eq!(guarded.lets_in(&datagram.fragment(1000, 2000)), is_allowed);
    }
    let without_its_flags = syn((REMOTE, 1), (A, 80)).sized(100).fragment(0, 8);
    guarded.node.drops(TO_A, &without_its_flags, DropReason::MALFORMED);
    guarded.node.carries(TO_B, &without_its_flags.to((B, 80)), Passed);
}

#[test]
fn an_isolated_pod_learns_of_a_smaller_path_only_for_its_own_connection() {
    const FRAGMENTATION_NEEDED: (u8, u8) = (3, 4);
    let mut guarded = Guarded::new(&only_outwards());
    let (sent, router) = (syn((A, 1), (REMOTE, 80)), ip(10, 0, 0, 1));
    assert!(guarded.lets_in(&sent));
    assert!(guarded.lets_in(&sent.error(router, FRAGMENTATION_NEEDED, 28)));
    assert!(!guarded.lets_in(&sent.from((A, 2)).error(router, FRAGMENTATION_NEEDED, 28)));
}

#[test]
fn a_full_table_refuses_an_isolated_pod_and_opens_nothing() {
    let mut guarded = Guarded::new(&only_outwards());
    let node = &mut guarded.node;
    fill(node, 0);
    node.drops(FROM_A, &syn((A, 1), (REMOTE, 80)), DropReason::TABLE_FULL);
    assert_eq!(node.send(FROM_ENI, &syn((REMOTE, 1), (A, 80))).fate, DENIED);
    node.carries(FROM_B, &syn((B, 1), (REMOTE, 80)), Passed);
}

#[test]
fn a_denial_is_counted_once_for_each_connection_and_an_audit_lets_it_pass() {
    for is_audit in [false, true] {
        let mut guarded = Guarded::new(&closed());
        guarded.is_audit = is_audit;
        for port in [1, 1, 2] {
            guarded.follow(&closed());
            assert_eq!(guarded.lets_in(&udp((REMOTE, port), (A, 80))), is_audit);
        }
        let causes = guarded.compiler.listing().causes();
        let counts: aya::maps::HashMap<_, DenialCause, u64> = guarded.node.map("DENIAL_COUNTS");
        let [Ok((cause, 2))] = counts.iter().collect::<Vec<_>>()[..] else {
            panic!("other counts")
        };
        assert_eq!(causes[&cause.ruling].to_string(), "NetworkPolicy x/p0 (ingress)");
        assert_eq!(cause.is_audit != 0, is_audit);
        assert_eq!(
            guarded
                .node
                .map::<aya::maps::HashMap<_, Stored<FlowKey>, Stored<Denial>>>("DENIALS")
                .keys()
                .count(),
            2
        );
    }
}
