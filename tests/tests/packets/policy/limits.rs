//! What is too large, what cannot be enforced, and what churn costs.

use std::net::IpAddr;

use podlane_policy::{Compiler, Edit, Kind, MAX_ITEMS, NAMESPACE_BUDGET};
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
        let flaw = world.policies[0].read(None).flaw;
        assert_eq!(flaw.is_some_and(|flaw| flaw.contains("the limit is 4096")), !fits);
        assert_eq!(Guarded::new(&world).lets_in(&syn((REMOTE, 1), (A, 1))), fits);
    }
}

#[test]
fn a_namespace_past_its_budget_stays_isolated_and_no_other_does() {
    // Each pod has a port of its own, and so is a class of its own, with an entry for every port.
    let count = u32::try_from(NAMESPACE_BUDGET.entries / 2000 + 1).unwrap();
    let named = |number: u32| json!({"podSelector": {"matchLabels": {"name": number.to_string()}}});
    let own_port = |number| json!({"from": [named(number)], "ports": [{"port": 10_000 + number}]});
    let mut rules: Vec<_> = (0..count).map(own_port).collect();
    rules.push(json!({"from": [{"podSelector": {}}], "ports": ports(2000)}));
    let mut world = isolating_a(&rules.into(), &json!([{}]));
    world.pods.extend((0..count).map(|number| Pod::named(&number.to_string(), elsewhere(number))));
    world.pods[1].namespace = "y".into();
    let spec = json!({"ingress": [{"from": [{"namespaceSelector": {}}]}]});
    let (namespace, name) = ("y".into(), "small".into());
    world.policies.push(Written { kind: Kind::NetworkPolicy, namespace, name, spec });
    let mut guarded = Guarded::new(&world);
    assert!(!guarded.lets_in(&syn((elsewhere(0), 1), (A, 1))));
    assert!(guarded.lets_in(&syn((elsewhere(0), 1), (B, 1))));
    let refused = guarded.compiler.refusals().into_iter().map(|(policy, _)| policy.name);
    assert_eq!(refused.collect::<Vec<_>>(), ["p0"]);

    world.pods.truncate(4);
    for _ in 0..60 {
        guarded.follow(&world);
    }
    assert!(guarded.lets_in(&syn((elsewhere(0), 1), (A, 1))), "the rules fit again");
}

#[test]
fn a_rule_that_has_domain_names_and_does_not_accept_denies_everything() {
    for action in ["Deny", "Pass"] {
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
        assert!(policy.read(None).flaw.unwrap().contains(r#"the rule "by-name" has domain names"#));
        let mut guarded = Guarded::new(&World { policies: vec![policy], ..World::with(&[]) });
        assert!(!guarded.lets_in(&udp((A, 1), (INTERNET, 53))));
        assert!(!guarded.lets_in(&udp((A, 1), (REMOTE, 53))), "{action}");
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
