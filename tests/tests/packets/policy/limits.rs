//! What is too large, what cannot be enforced, and what churn costs.

use std::net::IpAddr;

use podlane_policy::{Compiler, Edit, Kind, MAX_ENTRIES, MAX_ITEMS};
use podlane_tests::packet::{syn, udp};
use serde_json::{Value, json};

use super::Guarded;
use super::paths::isolating_a;
use super::world::{Pod, World, Written};
use crate::node::{A, B, INTERNET, REMOTE, after, ip, range};

fn ports(count: usize) -> Vec<Value> {
    (0..count).map(|number| json!({"port": 2 * number + 1})).collect()
}

fn elsewhere(number: u32) -> IpAddr {
    after(ip(10, 0, 64, 0), number)
}

#[test]
fn a_policy_past_the_limit_is_refused_and_its_pods_stay_isolated() {
    for (count, fits) in [(MAX_ITEMS, true), (MAX_ITEMS + 1, false)] {
        let world = isolating_a(&json!([{"ports": ports(count)}]), &json!([]));
        let flaw = world.policies[0].read().flaw;
        assert_eq!(flaw.is_some_and(|flaw| flaw.contains("the limit is 4096")), !fits);
        assert_eq!(Guarded::new(&world).lets_in(&syn((REMOTE, 1), (A, 1))), fits);
    }
}

#[test]
fn rules_that_do_not_fit_close_their_own_pods_and_no_others() {
    // Each pod has other labels, and so is a class of its own, with an entry for every port.
    let count = u32::try_from(MAX_ENTRIES / 2000 + 1).unwrap();
    let peers: Vec<_> = (0..count)
        .map(|number| json!({"podSelector": {"matchLabels": {"name": number.to_string()}}}))
        .collect();
    let mut world = isolating_a(&json!([{"from": peers, "ports": ports(2000)}]), &json!([{}]));
    world.pods.extend((0..count).map(|number| Pod::named(&number.to_string(), elsewhere(number))));
    let spec =
        json!({"podSelector": {"matchLabels": {"name": "b"}}, "ingress": [{"from": [peers[0]]}]});
    world.policies.push(Written { name: "small".into(), spec, ..world.policies[0].clone() });
    let mut guarded = Guarded::new(&world);
    assert!(!guarded.lets_in(&syn((elsewhere(0), 1), (A, 1))));
    assert!(guarded.lets_in(&syn((elsewhere(0), 1), (B, 1))));
    let closed = guarded.compiler.policies().filter(|(_, is_closed)| *is_closed);
    assert_eq!(closed.map(|(policy, _)| &*policy.identity.name).collect::<Vec<_>>(), ["p0"]);

    world.pods.truncate(4);
    for _ in 0..60 {
        guarded.follow(&world);
    }
    assert!(guarded.lets_in(&syn((elsewhere(0), 1), (A, 1))), "the rules fit again");
}

#[test]
fn a_rule_with_domain_names_fails_closed() {
    for (action, reaches_remote) in [("Accept", true), ("Deny", false), ("Pass", false)] {
        let egress = json!([
            {"name": "by-name", "action": action, "to": [{"domainNames": ["example.org"]}]},
            {"action": "Deny", "to": [{"networks": [range("203.0.113.0/24")]}]},
        ]);
        let spec = json!({"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}, "egress": egress});
        let policy = Written {
            kind: Kind::ClusterNetworkPolicy,
            namespace: String::new(),
            name: "dns".into(),
            spec,
        };
        assert!(policy.read().flaw.unwrap().contains(r#"the rule "by-name" has domain names"#));
        let mut guarded = Guarded::new(&World { policies: vec![policy], ..World::with(&[]) });
        assert!(!guarded.lets_in(&udp((A, 1), (INTERNET, 53))));
        assert_eq!(guarded.lets_in(&udp((A, 1), (REMOTE, 53))), reaches_remote, "{action}");
    }
}

#[test]
fn pods_that_no_rule_names_come_and_go_with_no_edit() {
    let mut world = isolating_a(
        &json!([{"from": [{"podSelector": {"matchLabels": {"name": "b"}}}]}]),
        &json!([]),
    );
    let mut guarded = Guarded::new(&world);
    world.pods.push(Pod::named("stranger", elsewhere(1)));
    world.namespaces.insert("other".into(), json!({}));
    assert_eq!(guarded.follow(&world), 0);
    world.pods[3].labels = json!({"name": "b"});
    assert_eq!(guarded.follow(&world), 1);
}

#[test]
fn the_maps_stay_level_while_pods_of_ever_new_classes_come_and_go() {
    let mut world = isolating_a(&json!([]), &json!([{"ports": [{"port": "web"}]}]));
    let (mut compiler, mut entries) = (Compiler::new(0), 0);
    for number in 1..500 {
        let ports = vec![json!({"name": "web", "containerPort": number})];
        world.pods[2] = Pod { ports, ..Pod::named(&number.to_string(), elsewhere(number)) };
        world.tell(&mut compiler.facts);
        compiler.collect();
        let update = compiler.update();
        assert_eq!(update.generation, 1);
        for edit in update.edits {
            entries +=
                if matches!(edit, Edit::Rule(_, None) | Edit::Peer(_, None)) { -1 } else { 1 };
        }
        assert!(entries < 12, "{entries} entries after {number} pods");
    }
}
