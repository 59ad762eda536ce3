//! The rules of other nodes' pods: what they deny here, and what they must leave alone.

use std::net::IpAddr;

use podlane_abi::{DenialCause, Frontend};
use podlane_policy::MAX_REMOTE_NAMESPACE_ENTRIES;
use podlane_tests::packet::*;
use serde_json::{Value, json};

use super::Guarded;
use super::paths::{every_protocol, pods};
use super::world::{Pod, World, Written, named};
use crate::capacity::fill;
use crate::node::*;

const BACKEND: IpAddr = ip(10, 0, 9, 10);

/// Isolates the pod `remote` in both directions, apart from these rules. No local pod has any.
fn isolating_remote(ingress: &Value, egress: &Value) -> World {
    let selector = json!({"matchLabels": {"name": "remote"}});
    World::with(&[
        json!({"podSelector": selector, "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress}),
    ])
}

/// The pods `remote` and `backend` are elsewhere, and no policy selects any pod.
fn with_backend() -> World {
    let mut world = World::with(&[]);
    world.pods.push(Pod::named("backend", BACKEND));
    world
}

#[test]
fn a_node_whose_pods_have_no_rules_judges_both_directions_of_a_remote_pod() {
    let mut world = isolating_remote(&json!([{"from": pods("a")}]), &json!([{"to": pods("b")}]));
    let mut guarded = Guarded::new(&world);
    for (client, server, passes) in
        [(A, REMOTE, true), (B, REMOTE, false), (REMOTE, B, true), (REMOTE, A, false)]
    {
        guarded.node.clear("EXCHANGES");
        for first in every_protocol((client, 1234), (server, 80)) {
            assert_eq!(guarded.lets_pass(&first), passes, "{first:?}");
            assert!(!passes || guarded.lets_pass(&first.reply()), "the reply to {first:?}");
        }
    }
    world.pods[2].is_published = false;
    guarded.follow(&world);
    assert!(guarded.lets_pass(&syn((B, 1), (REMOTE, 80))), "its own node may enforce nothing");
}

#[test]
fn a_packet_that_is_denied_behind_the_stack_invites_no_reply() {
    let mut guarded = Guarded::new(&isolating_remote(&json!([]), &json!([])));
    guarded.node.configure(|config| config.fast_path = 0);
    for first in every_protocol((A, 1234), (REMOTE, 80)) {
        assert!(!guarded.lets_pass(&first), "{first:?}");
        let opens = matches!(first.kind, Kind::Udp { .. } | Kind::Other(_));
        assert!(!opens || !guarded.lets_pass(&first.reply()), "the reply to {first:?}");
    }
}

#[test]
fn what_opens_no_connection_is_left_to_the_remote_pods_own_node() {
    let only_dns = json!([{"ports": [{"protocol": "UDP", "port": 53}]}]);
    let mut guarded = Guarded::new(&isolating_remote(&json!([]), &only_dns));
    for first in [syn((A, 1), (REMOTE, 80)), syn((REMOTE, 2), (A, 80))] {
        for flags in [ACK, SYN | ACK, FIN | ACK, RST] {
            assert!(guarded.lets_pass(&first.flags(flags)), "flags {flags}");
        }
        assert!(!guarded.lets_pass(&first), "those segments have opened nothing");
    }
    assert!(guarded.lets_pass(&udp((REMOTE, 3), (A, 80)).error(A, (3, 3), 28)));
    let datagram = udp((REMOTE, 4), (A, 53)).sized(2500);
    assert!(guarded.lets_pass(&datagram.fragment(1000, 3000)), "ahead of its first");
}

#[test]
fn the_remote_pods_own_node_judges_the_clients_whose_address_it_sees() {
    let mut guarded = Guarded::new(&isolating_remote(&json!([]), &json!([])));
    assert!(guarded.lets_out(TO_ENI, &syn((NODE, 1), (REMOTE, 80)), 0), "the node itself");
    assert!(guarded.lets_pass(&syn((REMOTE, 1), (NODE, 80))));
    assert!(
        !guarded.lets_out(TO_ENI, &syn((A, 2), (REMOTE, 80)), FROM_A.1),
        "after kube-proxy's DNAT"
    );
    assert!(
        guarded.lets_out(TO_ENI, &syn((NODE, 3), (REMOTE, 80)), FROM_A.1),
        "after its masquerade"
    );
    guarded.node.serve((SERVICE, 80), &[(REMOTE, 80)], Frontend::default());
    assert!(!guarded.lets_pass(&syn((A, 4), (SERVICE, 80))));
    guarded.node.host_port((NODE, 9000), (A, 80));
    assert!(
        guarded.lets_pass(&syn((REMOTE, 5), (NODE, 9000))),
        "a NetworkPolicy goes by the address that was called"
    );

    let outside = ip(203, 0, 113, 99);
    let mut world = isolating_remote(&json!([]), &json!([]));
    world.pods[2].address = outside;
    guarded.follow(&world);
    guarded.node.masquerades(FROM_A, &syn((A, 6), (outside, 80)));
}

#[test]
fn the_replies_of_a_flow_that_the_table_had_no_room_for_pass() {
    let any = json!([{}]);
    for (world, client, server) in [
        (isolating_remote(&any, &json!([])), A, REMOTE),
        (isolating_remote(&json!([]), &any), REMOTE, A),
    ] {
        let mut guarded = Guarded::new(&world);
        fill(&mut guarded.node, 0);
        let request = udp((client, 1), (server, 53));
        assert!(guarded.lets_pass(&request) && guarded.lets_pass(&request.reply()));
        assert!(!guarded.lets_pass(&request.from((client, 2)).reply()), "it answers nothing");
        guarded.node.clear("FLOWS");
        assert!(guarded.lets_pass(&request.reply()) && guarded.lets_pass(&request));
    }
}

#[test]
fn a_cluster_wide_egress_deny_holds_behind_a_host_port_and_a_node_port() {
    let world = with_backend().denying("Admin", "remote", "egress", &named("a"));
    let mut guarded =
        Guarded::new(&world.denying("Baseline", "remote", "egress", &named("backend")));
    let frontend = Frontend { flags: Frontend::EXTERNAL, ..Frontend::default() };
    guarded.node.host_port((NODE, 9000), (A, 80));
    guarded.node.serve((NODE, 30_000), &[(BACKEND, 80)], frontend);
    guarded.node.serve((NODE, 30_001), &[(B, 80)], frontend);
    for (port, backend, passes) in [(9000, A, false), (30_000, BACKEND, false), (30_001, B, true)] {
        assert_eq!(guarded.lets_pass(&syn((REMOTE, 1), (NODE, port))), passes, "{port}");
        assert!(guarded.lets_pass(&syn((INTERNET, 1), (NODE, port))));
        let (called, masqueraded) =
            (syn((REMOTE, 1), (NODE, 31_000)), syn((NODE, port), (backend, 80)));
        assert_eq!(guarded.lets_through(&called, &masqueraded), passes, "{port}, by kube-proxy");
    }
}

/// The client's own node sees only this node's address, and so cannot cut the connection.
#[test]
fn a_new_cluster_wide_egress_deny_cuts_what_is_open_behind_a_host_port_and_a_node_port() {
    let mut guarded = Guarded::new(&with_backend());
    guarded.node.host_port((NODE, 9000), (A, 80));
    let (called, masqueraded) = (syn((REMOTE, 1), (NODE, 31_000)), syn((NODE, 2), (BACKEND, 80)));
    let fast = syn((REMOTE, 3), (NODE, 9000));
    let both_pass = |guarded: &mut Guarded, flags| {
        let by_kube_proxy = guarded.lets_through(&called.flags(flags), &masqueraded.flags(flags));
        [by_kube_proxy, guarded.lets_pass(&fast.flags(flags))]
    };
    assert_eq!(both_pass(&mut guarded, SYN), [true; 2]);
    for (denied, passes) in [("b", [true, true]), ("backend", [false, true]), ("a", [true, false])]
    {
        guarded.follow(&with_backend().denying("Admin", "remote", "egress", &named(denied)));
        assert_eq!(both_pass(&mut guarded, ACK), passes, "{denied} is denied");
    }
}

#[test]
fn a_udp_reply_through_kube_proxy_is_no_new_connection_and_opens_no_hole() {
    let world = with_backend().denying("Admin", "backend", "egress", &json!({"namespaces": {}}));
    let mut guarded = Guarded::new(&world.denying("Admin", "remote", "egress", &named("a")));
    let (called, masqueraded) = (udp((REMOTE, 1), (NODE, 30_053)), udp((NODE, 2), (BACKEND, 53)));
    for _ in 0..2 {
        assert!(guarded.lets_through(&called, &masqueraded));
        assert!(guarded.lets_through(&masqueraded.reply(), &called.reply()));
        guarded.node.configure(|_| ());
    }
    assert!(
        !guarded.lets_through(&called, &masqueraded.to((A, 53))),
        "the Service has a new backend"
    );
}

#[test]
fn a_denial_by_a_remote_pods_rules_has_its_name_and_an_audit_leaves_it_to_that_pods_node() {
    for is_audit in [false, true] {
        let world = isolating_remote(&json!([]), &json!([]));
        let mut guarded = Guarded::new(&world);
        guarded.is_audit = is_audit;
        guarded.follow(&world);
        assert_eq!(guarded.lets_pass(&syn((A, 1), (REMOTE, 80))), is_audit);
        let counts: aya::maps::HashMap<_, DenialCause, u64> = guarded.node.map("DENIAL_COUNTS");
        let named = counts.iter().flatten().map(|(counted, count)| {
            let cause = guarded.compiler.remote_causes().find(|it| it.ruling() == counted.ruling);
            (cause.unwrap().to_string(), counted.is_audit, count)
        });
        let expected = (!is_audit).then(|| ("NetworkPolicy x/p0 (ingress)".to_owned(), 0, 1));
        assert_eq!(named.collect::<Vec<_>>(), Vec::from_iter(expected));
    }
}

#[test]
fn a_namespace_beyond_its_budget_has_its_remote_pods_closed_and_no_others() {
    let ports: Vec<_> = (0..2000).map(|number| json!({"port": 2 * number + 1})).collect();
    let count = MAX_REMOTE_NAMESPACE_ENTRIES / ports.len() + 1;
    let mut world = isolating_remote(&json!([{"from": pods("a")}]), &json!([]));
    world.namespaces.insert("big".into(), json!({}));
    let address = |number: usize| after(ip(10, 0, 64, 0), number.try_into().unwrap());
    for number in 0..count {
        let name = format!("big{number}");
        world.pods.push(Pod { namespace: "big".into(), ..Pod::named(&name, address(number)) });
        let spec =
            json!({"podSelector": {"matchLabels": {"name": name}}, "ingress": [{"ports": ports}]});
        world.policies.push(Written {
            namespace: "big".into(),
            name,
            spec,
            ..world.policies[0].clone()
        });
    }
    let mut guarded = Guarded::new(&world);
    assert_eq!(guarded.compiler.closed_remote_ends(), [Some("big")].into());
    assert!(!guarded.lets_pass(&syn((A, 1), (address(0), 1))));
    assert!(guarded.lets_pass(&syn((address(0), 1), (A, 80))), "no policy isolates it for egress");
    assert!(guarded.lets_pass(&syn((A, 1), (REMOTE, 1))));

    world.policies.truncate(3);
    guarded.follow(&world);
    assert!(guarded.lets_pass(&syn((A, 1), (address(0), 1))), "the rules fit again");
}
