//! Which pods must be watched, and what holds while some facts are missing or in dispute.

use podlane_policy::{PodScope, RemotePod};
use serde_json::{Value, json};

use crate::node::{INTERNET, Node, address, admin, egress, pod};

/// A pod in `own` with one egress rule, among ten namespaces of which two are of the team `a`.
fn with_rule(rule: Value) -> Node {
    let mut node = Node::new();
    for number in 0..10 {
        node.namespace(&format!("n{number}"), &json!({"team": if number < 2 { "a" } else { "b" }}));
    }
    node.policy("own/p", &egress(&json!({}), [rule]));
    node.local(pod("own", &json!({})));
    node
}

fn scopes(node: &mut Node) -> Vec<PodScope> {
    node.compiler.needs().pods.into_iter().collect()
}

fn team(name: &str) -> Value {
    json!({"matchLabels": {"team": name}})
}

fn namespaces(names: &[&str]) -> Vec<PodScope> {
    names.iter().map(|&name| PodScope::Namespace(name.into())).collect()
}

#[test]
fn a_rule_needs_the_narrowest_scopes_that_hold_its_peers() {
    let everywhere = |value: &str| json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"a.io/app": value}}});
    let (block, web) = (json!({"ipBlock": {"cidr": "10.0.0.0/8"}}), json!([{"port": "web"}]));
    for (rule, expected) in [
        (json!({"to": [block]}), vec![]),
        (json!({"to": [{"podSelector": {}}], "ports": web}), namespaces(&["own"])),
        (json!({"to": [{"namespaceSelector": team("a")}]}), namespaces(&["n0", "n1"])),
        (json!({"to": [everywhere("dns")]}), vec![PodScope::Labelled("a.io/app=dns".into())]),
        (json!({"to": [everywhere("no label, this")]}), vec![PodScope::All]),
        (json!({"to": [{"namespaceSelector": team("b")}]}), vec![PodScope::All]),
        (json!({"to": [{"namespaceSelector": {}}, {"podSelector": {}}]}), vec![PodScope::All]),
        (json!({"to": [block], "ports": web}), vec![PodScope::All]),
        (json!({"ports": web}), vec![PodScope::All]),
        (
            json!({"to": (0..201).map(|number| everywhere(&format!("v{number}"))).collect::<Value>()}),
            vec![PodScope::All],
        ),
    ] {
        assert_eq!(scopes(&mut with_rule(rule.clone())), expected, "{rule}");
    }
}

#[test]
fn a_domain_name_needs_every_pod_since_it_must_open_none() {
    let mut node = with_rule(json!({"to": [{"podSelector": {}}]}));
    node.policy(
        "names",
        &admin([json!({"action": "Accept", "to": [{"domainNames": ["a.test"]}]})]),
    );
    assert_eq!(scopes(&mut node), [PodScope::All]);
}

#[test]
fn scopes_follow_the_labels_of_namespaces() {
    let mut node = with_rule(json!({"to": [{"namespaceSelector": team("a")}]}));
    assert_eq!(scopes(&mut node), namespaces(&["n0", "n1"]));
    node.namespace("n0", &json!({}));
    node.namespace("n7", &json!({"team": "a"}));
    assert_eq!(scopes(&mut node), namespaces(&["n1", "n7"]));
}

#[test]
fn namespaces_are_needed_for_a_policy_that_selects_no_local_pod() {
    let mut node = with_rule(json!({}));
    assert!(!node.compiler.needs().namespaces);
    node.policy("far/p", &egress(&json!({}), [json!({"to": [{"namespaceSelector": team("a")}]})]));
    assert!(node.compiler.needs().namespaces);
    assert_eq!(scopes(&mut node), []);
    node.delete("far/p");
    assert!(!node.compiler.needs().namespaces);
}

/// Whether a connection passes under an Admin rule that depends on the labels of the namespace `new`:
/// before they are known, when they match, and when they do not. A later rule says the opposite.
fn verdicts(action: &str, is_subject: bool) -> [bool; 3] {
    let mut node = Node::new();
    let (all, some) = (json!({"namespaces": {}}), json!({"namespaces": team("a")}));
    let (subject, peer) = if is_subject { (&some, &all) } else { (&all, &some) };
    let policy = |priority, subject, action, peer| {
        let rules = [json!({"action": action, "to": [peer]})];
        json!({"tier": "Admin", "priority": priority, "subject": subject, "egress": rules})
    };
    node.policy("first", &policy(1, subject, action, peer));
    node.policy("next", &policy(2, &all, if action == "Deny" { "Accept" } else { "Deny" }, &all));
    let (client, server) =
        (node.local(pod("new", &json!({}))), node.remote(pod("new", &json!({}))));
    [None, Some("a"), Some("b")].map(|name| {
        name.inspect(|name| node.namespace("new", &json!({"team": name})));
        node.lets_out(client, server, 1)
    })
}

#[test]
fn a_pod_of_an_unknown_namespace_matches_every_deny_and_no_accept_or_pass() {
    for is_subject in [false, true] {
        assert_eq!(verdicts("Deny", is_subject), [false, false, true]);
        assert_eq!(verdicts("Accept", is_subject), [false, true, false]);
        assert_eq!(verdicts("Pass", is_subject), [false, true, false]);
    }
}

#[test]
fn of_two_claims_to_an_address_the_later_holds_and_then_the_published() {
    let mut node = Node::new();
    node.namespace("bad", &json!({"team": "a"}));
    node.namespace("good", &json!({}));
    node.policy("deny", &admin([json!({"action": "Deny", "to": [{"namespaces": team("a")}]})]));
    let (client, server) = (node.local(pod("good", &json!({}))), address(12, 1));
    let mut passes_after = |name: &str, claim: Option<(&str, i64, bool)>| {
        let claim = claim.map(|(namespace, created, is_published)| RemotePod {
            pod: pod(namespace, &json!({})),
            addresses: [server].into(),
            created,
            is_published,
        });
        node.compiler.facts.set_remote_pod(name.into(), claim);
        assert!(node.lets_out(client, INTERNET, 1));
        node.lets_out(client, server, 1)
    };
    assert!(!passes_after("a", Some(("bad", 5, true))));
    assert!(!passes_after("z", Some(("good", 5, false))));
    assert!(passes_after("z", Some(("good", 6, false))));
    assert!(!passes_after("z", None));
}
