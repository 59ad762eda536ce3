//! Policies that are odd, or that cannot be read.

use podlane_policy::Kind;
use serde_json::{Value, json};

use crate::node::{INTERNET, Node, address, admin, egress, pod};

fn networks(action: &str, network: &str) -> Value {
    json!({"action": action, "to": [{"networks": [network]}]})
}

fn flaw(node: &mut Node) -> String {
    let [(_, flaw)] = node.refusals().try_into().unwrap();
    flaw
}

#[test]
fn leading_zeros_in_a_range_are_decimal() {
    let mut node = Node::new();
    let block = json!({"ipBlock": {"cidr": "012.0.0.0/08", "except": ["::ffff:12.0.0.1/128"]}});
    node.policy("a/p", &egress(&json!({}), [json!({"to": [block]})]));
    let client = node.local(pod("a", &json!({})));
    let servers = [address(12, 2), address(12, 1), address(10, 99)];
    assert_eq!(servers.map(|server| node.lets_out(client, server, 1)), [true, false, false]);
}

#[test]
fn an_accept_rule_matches_nothing_beside_an_unknown_peer_but_does_beside_an_odd_domain_name() {
    for (odd, passes) in [(json!({}), false), (json!({"domainNames": ["*"]}), true)] {
        let mut node = Node::new();
        let accept = json!({"action": "Accept", "to": [{"networks": ["203.0.0.0/8"]}, odd]});
        node.policy("p", &admin([accept, networks("Deny", "0.0.0.0/0")]));
        let client = node.local(pod("a", &json!({})));
        assert_eq!(node.lets_out(client, INTERNET, 1), passes);
        assert_eq!(flaw(&mut node).contains(r#""*" is not a domain name"#), passes);
    }
}

#[test]
fn an_application_network_policy_is_a_network_policy_whose_domain_names_open_no_range() {
    let mut node = Node::new();
    node.compiler.facts.set_strict(true);
    let rules = [
        json!({"to": [{"domainNames": ["example.org"]}]}),
        json!({"to": [{"ipBlock": {"cidr": "12.0.0.0/8"}}]}),
    ];
    node.policy_of(Kind::ApplicationNetworkPolicy, "a/p", &egress(&json!({}), rules));
    let client = node.local(pod("a", &json!({})));
    assert!(node.lets_out(client, address(12, 1), 1) && !node.lets_out(client, INTERNET, 1));
    assert!(node.lets_in(INTERNET, client, 1), "strict spares a pod that some policy selects");
    assert_eq!(node.refusals(), []);
}

#[test]
fn domain_names_where_they_have_no_meaning_match_nothing_and_are_pointed_out() {
    let names = json!({"domainNames": ["example.org"]});
    let mixed = json!({"domainNames": ["example.org"], "ipBlock": {"cidr": "0.0.0.0/0"}});
    for (spec, words) in [
        (json!({"ingress": [{"from": [names]}], "egress": [{"to": [{}]}]}), "match no client"),
        (json!({"egress": [{"to": [mixed]}]}), "beside another kind"),
    ] {
        let mut node = Node::new();
        node.policy_of(Kind::ApplicationNetworkPolicy, "a/p", &spec);
        let client = node.local(pod("a", &json!({})));
        assert!(!node.lets_out(client, INTERNET, 1) && !node.lets_in(INTERNET, client, 1));
        assert!(flaw(&mut node).contains(words));
    }
}

#[test]
fn a_policy_whose_subject_cannot_be_read_isolates_its_namespace() {
    let expression = |operator| json!({"podSelector": {"matchExpressions": [{"key": "a", "operator": operator}]}, "ingress": [{}]});
    let too_many: Value = (0..5000).map(|number| (number.to_string(), "a")).collect();
    for spec in [
        Value::Null,
        expression("Gt"),
        expression("In"),
        json!({"podSelector": 1}),
        json!({"policyTypes": ["Sideways"]}),
        json!({"podSelector": {"matchLabels": too_many}}),
    ] {
        let mut node = Node::new();
        node.policy("a/p", &spec);
        let [inside, outside] = ["a", "b"].map(|name| node.local(pod(name, &json!({}))));
        assert!(
            !node.lets_out(inside, INTERNET, 1) && !node.lets_in(INTERNET, inside, 1),
            "{spec}"
        );
        assert!(node.lets_out(outside, INTERNET, 1));
        assert!(flaw(&mut node).contains("every pod of its namespace"));
    }
}

#[test]
fn rules_that_are_no_list_isolate() {
    let mut node = Node::new();
    node.policy("a/p", &json!({"egress": {}}));
    let client = node.local(pod("a", &json!({})));
    assert!(!node.lets_out(client, INTERNET, 1));
}

#[test]
fn a_cluster_wide_policy_whose_subject_or_rank_cannot_be_read_only_denies() {
    for (field, odd) in [("subject", json!({"serviceAccounts": {}})), ("tier", json!("Platform"))] {
        let mut node = Node::new();
        let rules = [("Accept", 12), ("Pass", 13), ("Deny", 12), ("Accept", 14)];
        let mut policy =
            admin(rules.map(|(action, first)| networks(action, &format!("{first}.0.0.0/8"))));
        policy[field] = odd;
        node.policy("p", &policy);
        let client = node.local(pod("a", &json!({})));
        let verdicts = [12, 13, 14].map(|first| node.lets_out(client, address(first, 1), 1));
        assert_eq!(verdicts, [false, false, true]);
        assert!(node.lets_in(INTERNET, client, 1));
        assert!(flaw(&mut node).contains("only denies"));
    }
}

#[test]
fn a_cluster_wide_policy_that_cannot_be_read_at_all_denies_everything() {
    let mut node = Node::new();
    node.policy("p", &Value::Null);
    let client = node.local(pod("a", &json!({})));
    assert!(!node.lets_out(client, INTERNET, 1) && !node.lets_in(INTERNET, client, 1));
    assert!(flaw(&mut node).contains("every connection of every pod"));
}
