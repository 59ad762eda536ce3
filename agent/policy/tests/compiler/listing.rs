//! The rules in words.

use podlane_policy::{ListedRule, Listing};
use serde_json::json;

use crate::node::{Node, admin, egress, pod, with_port};

fn lines(listing: &Listing, set: u32) -> Vec<String> {
    let list = |items: Option<Vec<String>>| items.map_or("any".into(), |items| items.join(", "));
    let line = |ListedRule { action, peers, ports, policy, .. }| {
        format!("{action} [{}] [{}] {policy}", list(peers), list(ports))
    };
    listing.enforced(set).into_iter().map(line).collect()
}

#[test]
fn exemptions_stand_where_they_take_effect() {
    let mut node = Node::new();
    node.policy("nodes", &admin([json!({"action": "Deny", "to": [{"nodes": {}}]})]));
    let ports = json!([{"port": "web"}, {"port": "dns"}, {"port": 80}, {"protocol": "UDP"}]);
    node.policy(
        "a/p",
        &json!({"policyTypes": ["Ingress", "Egress"], "ingress": [{"ports": ports}]}),
    );
    let isolated = node.local(with_port(pod("a", &json!({})), "web", 8080));
    let other = node.local(pod("b", &json!({})));
    let (isolated, other) = (node.subject(isolated), node.subject(other));
    let listing = node.compiler.listing();
    let itself = "Accept [itself, unless through a Service] [any] exemption";
    let (denied, isolation) =
        ("Deny [all nodes] [any] ClusterNetworkPolicy nodes", "Deny [any] [any] NetworkPolicy a/p");
    let allowed = "Accept [any] [web/tcp, dns/tcp (no such port), 80/tcp, udp] NetworkPolicy a/p";
    assert_eq!(
        lines(&listing, isolated.ingress),
        [itself, "Accept [its node] [any] exemption", allowed, isolation]
    );
    assert_eq!(
        lines(&listing, isolated.egress),
        [itself, denied, "Accept [its node's primary address] [any] exemption", isolation]
    );
    assert_eq!(lines(&listing, other.egress), [itself, denied]);
    assert!(lines(&listing, other.ingress).is_empty());
}

#[test]
fn a_refusal_is_listed_for_its_own_namespace() {
    let mut node = Node::new();
    node.policy("a/p", &egress(&json!({}), [json!({"to": [{"ipBlock": {"cidr": "nonsense"}}]})]));
    node.local(pod("a", &json!({})));
    node.update();
    let listing = node.compiler.listing();
    let refusal = listing.refusals("a").next().unwrap();
    assert!(refusal.policy == "NetworkPolicy a/p" && refusal.reason.contains("nonsense"));
    assert_eq!(listing.refusals("b").count(), 0);
}

#[test]
fn a_listing_without_named_ports_and_refusals_opens() {
    let rule = json!({
        "direction": "ingress", "tier": "NetworkPolicy", "policy": "NetworkPolicy a/p",
        "action": "Accept", "peers": null, "ports": ["web/tcp"],
    });
    let stored = json!({"generation": 7, "rules": [rule], "sets": {"1": [0]}});
    let listing = serde_json::from_str(&stored.to_string()).unwrap();
    assert_eq!(lines(&listing, 1)[2], "Accept [any] [web/tcp] NetworkPolicy a/p");
}
