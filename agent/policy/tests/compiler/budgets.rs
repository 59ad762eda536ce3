//! What one namespace can cost, and that it cannot harm another.

use std::net::IpAddr;

use podlane_policy::{NAMESPACE_BUDGET, Usage};
use serde_json::{Value, json};

use crate::node::{INTERNET, Node, address, admin, egress, pod, with_port};

/// The `number`th of many /24 ranges, no two of which are neighbours.
fn range(number: u32) -> String {
    format!("{}/24", inside(number))
}

fn inside(number: u32) -> IpAddr {
    address(100, number << 9)
}

fn ports(numbers: impl Iterator<Item = u32>) -> Value {
    numbers.map(|number| json!({"port": number})).collect()
}

/// Twenty pods, each with a policy of its own for every address on five ports.
fn victims(node: &mut Node) -> Vec<IpAddr> {
    let victim = |number: u32| {
        let own = json!({"app": number.to_string()});
        let ports = ports([53, 80, 443, 5432, 8080].into_iter());
        let rule = json!({"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}], "ports": ports});
        node.policy(&format!("victim/{number}"), &egress(&own, [rule]));
        node.local(pod("victim", &own))
    };
    (0..20).map(victim).collect()
}

#[track_caller]
fn assert_unharmed(node: &mut Node, victims: &[IpAddr]) {
    for &victim in victims {
        assert!(node.lets_out(victim, INTERNET, 443) && node.lets_out(victim, inside(1), 443));
        assert!(!node.lets_out(victim, inside(1), 444));
    }
}

/// Rules that each have a range and a port of their own, and so make a class each.
fn distinct_rules(numbers: std::ops::Range<u32>) -> Value {
    let rule = |number| json!({"to": [{"ipBlock": {"cidr": range(number)}}], "ports": [{"port": number + 1}]});
    egress(&json!({}), numbers.map(rule).collect::<Value>())
}

#[track_caller]
fn assert_refused(node: &mut Node, names: &[&str], words: &str) {
    let refusals = node.refusals();
    assert_eq!(refusals.iter().map(|(name, _)| name).collect::<Vec<_>>(), names, "{refusals:?}");
    assert!(refusals.iter().all(|(_, cause)| cause.contains(words)), "{refusals:?}");
}

#[test]
fn a_rule_with_4000_ranges_takes_an_entry_for_each() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    let blocks: Value =
        (0..4000).map(|number| json!({"ipBlock": {"cidr": range(number)}})).collect();
    node.policy("big/ranges", &egress(&json!({}), [json!({"to": blocks})]));
    let big = node.local(pod("big", &json!({})));
    assert_unharmed(&mut node, &victims);
    assert!(node.lets_out(big, inside(3999), 1) && !node.lets_out(big, inside(4000), 1));
    assert_eq!(node.refusals(), []);
    assert!(node.entries() < 4300, "{} entries", node.entries());
}

#[test]
fn ten_thousand_blocks_with_exceptions_cost_what_their_union_does() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    for policy in 0..5_u32 {
        let block = |number: u32| json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": [range(policy * 2000 + number)]}});
        let blocks: Value = (0..2000).map(block).collect();
        node.policy(&format!("big/{policy}"), &egress(&json!({}), [json!({"to": blocks})]));
    }
    let big = node.local(pod("big", &json!({})));
    assert_unharmed(&mut node, &victims);
    assert!(node.lets_out(big, inside(7), 1), "every other block has what one leaves out");
    assert_eq!(node.refusals(), []);
    assert!(node.entries() < 200, "{} entries", node.entries());
}

#[test]
fn rules_with_equal_ports_share_a_class_across_policies() {
    let mut node = Node::new();
    for number in 0..3000 {
        let rule = json!({"to": [{"ipBlock": {"cidr": range(number)}}], "ports": [{"port": 443}]});
        node.policy(&format!("big/{number}"), &egress(&json!({}), [rule]));
    }
    let big = node.local(pod("big", &json!({})));
    assert!(node.lets_out(big, inside(2999), 443) && !node.lets_out(big, inside(2999), 80));
    assert_eq!(node.entries(), 3002);
}

#[test]
fn thousands_of_rules_with_distinct_ports_refuse_their_own_namespace() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    node.policy("big/a", &distinct_rules(0..2000));
    node.policy("big/b", &distinct_rules(2000..4000));
    let big = node.local(pod("big", &json!({})));
    assert_unharmed(&mut node, &victims);
    assert!(!node.lets_out(big, inside(0), 1));
    assert!(node.lets_in(INTERNET, big, 1), "no policy isolates it for ingress");
    assert_refused(
        &mut node,
        &["big/a", "big/b"],
        "4000 classes of peers, and a namespace's limit is 2048",
    );

    node.delete("big/b");
    assert!(node.lets_out(big, inside(0), 1));
    assert_eq!(node.refusals(), []);
}

#[test]
fn exceptions_with_distinct_ports_are_stopped_at_the_budget_of_work() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    let block = |number| json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": [range(number)]}});
    let rule = |number| json!({"to": [block(number)], "ports": [{"port": 2 * number + 1}]});
    node.policy("big/a", &egress(&json!({}), (0..1300).map(rule).collect::<Value>()));
    node.local(pod("big", &json!({})));
    assert_unharmed(&mut node, &victims);
    assert_refused(&mut node, &["big/a"], "at least");
    assert!(node.compiler.usage("big").unwrap().work < NAMESPACE_BUDGET.work * 101 / 100);
}

#[test]
fn a_full_node_refuses_the_namespace_that_multiplies_the_entries_of_others() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    // The bystander has the largest share of its budget, and its ranges are no victim's peers.
    let block = |number: u32| json!({"ipBlock": {"cidr": format!("fd00:{number:x}::/32")}});
    let rule = |number| json!({"to": [block(number)], "ports": [{"port": number + 1}]});
    node.policy("bystander/a", &egress(&json!({}), (0..2000).map(rule).collect::<Value>()));
    node.local(pod("bystander", &json!({})));
    node.policy("larger/a", &distinct_rules(0..1900));
    node.policy("smaller/a", &distinct_rules(2000..3000));
    let [larger, smaller] = ["larger", "smaller"].map(|name| node.local(pod(name, &json!({}))));
    assert_unharmed(&mut node, &victims);
    assert!(!node.lets_out(larger, inside(0), 1) && node.lets_out(smaller, inside(2000), 2001));
    assert_refused(&mut node, &["larger/a"], "more than 250000 entries");

    node.delete("smaller/a");
    node.wait_a_minute();
    assert!(node.lets_out(larger, inside(0), 1));
}

#[test]
fn cluster_wide_policies_still_apply_to_a_refused_namespace() {
    let mut node = Node::new();
    node.policy("big/a", &distinct_rules(0..2000));
    node.policy("big/b", &distinct_rules(2000..4000));
    let accept = |network| [json!({"action": "Accept", "to": [{"networks": [network]}]})];
    node.policy("first", &admin(accept("203.0.0.0/8")));
    let mut baseline = admin(accept("0.0.0.0/0"));
    baseline["tier"] = "Baseline".into();
    node.policy("last", &baseline);
    let big = node.local(pod("big", &json!({})));
    assert!(node.lets_out(big, INTERNET, 1) && !node.lets_out(big, inside(0), 1));
    assert_refused(&mut node, &["big/a", "big/b"], "classes");
}

#[test]
fn cluster_wide_policies_that_do_not_fit_close_their_pods_and_blame_no_namespace() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    let port = |number| json!({"tcp": {"destinationPort": {"number": number}}});
    let deny = |network, ports: Value| json!({"action": "Deny", "to": [{"networks": [network]}], "protocols": ports});
    let mut rules: Vec<_> =
        (0..130).map(|number| deny(range(number), json!([port(60_000 + number)]))).collect();
    rules.push(deny("100.0.0.0/8".into(), (0..2000).map(|number| port(2 * number + 1)).collect()));
    let mut policy = admin(rules);
    policy["subject"] = json!({"pods": {"podSelector": {"matchLabels": {"app": "big"}}}});
    node.policy("huge", &policy);
    node.policy("big/open", &egress(&json!({}), [json!({})]));
    let big = node.local(pod("big", &json!({"app": "big"})));
    assert!(!node.lets_out(big, INTERNET, 2));
    assert_unharmed(&mut node, &victims);
    assert_refused(&mut node, &["huge"], "more than 250000 entries");
}

#[test]
fn a_namespace_whose_pods_make_ever_more_classes_is_refused() {
    let mut node = Node::new();
    let victims = victims(&mut node);
    let peer = |bit: u32| json!({"podSelector": {"matchLabels": {bit.to_string(): "1"}}});
    let rule = |bit| json!({"to": [peer(bit)], "ports": [{"port": bit + 1}]});
    node.policy("big/bits", &egress(&json!({}), (0..12).map(rule).collect::<Value>()));
    node.local(pod("big", &json!({})));
    assert_eq!(node.refusals(), []);
    for number in 0..4096_u32 {
        let bits = (0..12).map(|bit| (bit.to_string(), (number >> bit & 1).to_string()));
        node.remote(pod("big", &bits.collect()));
    }
    assert_unharmed(&mut node, &victims);
    assert_refused(&mut node, &["big/bits"], "4095 classes");
}

#[test]
fn the_port_numbers_of_other_tenants_pods_do_not_refuse_a_namespace() {
    let mut node = Node::new();
    node.policy("victim/web", &egress(&json!({}), [json!({"ports": [{"port": "web"}]})]));
    let victim = node.local(pod("victim", &json!({})));
    let servers: Vec<_> =
        (1..3000).map(|port| node.remote(with_port(pod("big", &json!({})), "web", port))).collect();
    assert!(node.lets_out(victim, servers[79], 80) && !node.lets_out(victim, servers[79], 81));
}

#[test]
fn hundreds_of_policies_and_a_selector_of_30000_pods_are_well_within_the_budget() {
    let mut node = Node::new();
    for number in 0..30_000 {
        let own = json!({"app": (number % 300).to_string(), "name": number.to_string()});
        node.remote(pod(&format!("n{}", number % 1000), &own));
    }
    for app in 0..300 {
        let peer = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": app.to_string()}}});
        let rule = json!({"to": [peer], "ports": [{"port": 1000 + app}, {"port": 2000 + app}]});
        node.policy(&format!("big/{app}"), &egress(&json!({}), [rule]));
    }
    let all = json!({"to": [{"namespaceSelector": {}}], "ports": [{"port": 53}]});
    node.policy("big/all", &egress(&json!({}), [all]));
    let big = node.local(pod("big", &json!({})));
    assert!(node.lets_out(big, address(11, 30_000), 1299));
    assert!(!node.lets_out(big, address(11, 30_000), 1298));
    let Usage { entries, classes, work } = node.compiler.usage("big").unwrap();
    assert!(
        entries < 1000 && classes == 301 && work < NAMESPACE_BUDGET.work / 8,
        "{entries} {classes} {work}"
    );
}

#[test]
fn pods_and_policies_of_other_namespaces_cost_no_work() {
    let work = |others: u32| {
        let mut node = Node::new();
        for number in 0..others {
            node.remote(pod(&format!("n{number}"), &json!({"app": "a"})));
            node.policy(&format!("n{number}/p"), &egress(&json!({}), [json!({})]));
        }
        node.policy("own/p", &egress(&json!({}), [json!({"to": [{"podSelector": {}}]})]));
        node.local(pod("own", &json!({})));
        (node.update(), node.compiler.usage("own").unwrap())
    };
    assert_eq!(work(1000), work(0));
}

#[test]
fn a_namespace_that_stores_too_much_is_isolated_until_it_has_made_room() {
    let mut node = Node::new();
    let values: Vec<_> = (0..4000).map(|number| number.to_string()).collect();
    let selector = json!({"matchExpressions": [{"key": "a", "operator": "In", "values": values}]});
    let policy = egress(&json!({"app": "other"}), [json!({"to": [{"podSelector": selector}]})]);
    for number in 0..13 {
        node.policy(&format!("big/{number}"), &policy);
    }
    let [big, other] = ["big", "other"].map(|name| node.local(pod(name, &json!({}))));
    assert!(!node.lets_out(big, INTERNET, 1) && !node.lets_in(INTERNET, big, 1));
    assert!(node.lets_out(other, INTERNET, 1));
    assert_refused(&mut node, &["big/12"], "52143 items, and a namespace's limit is 50000");
    assert!(!node.compiler.facts.has_room_for_dropped_policies());

    node.delete("big/0");
    assert!(node.compiler.facts.has_room_for_dropped_policies());
    node.policy("big/12", &policy);
    assert!(node.lets_out(big, INTERNET, 1));
    assert_eq!(node.refusals(), []);
}
