//! Which ports of its own node a pod is denied, however it comes to them.

use std::{net::IpAddr, ops::RangeInclusive};

use podlane_abi::protocol::{SCTP, TCP, UDP};
use serde_json::json;

use crate::node::{Node, address, admin, egress, labels, pod};

const OWN: IpAddr = address(10, 200);

fn denied(node: &mut Node, pod: IpAddr) -> Vec<(u8, RangeInclusive<u16>)> {
    node.update();
    node.compiler.own_node_denials(&[OWN]).remove(&pod).map_or(Vec::new(), |ports| ports.to_vec())
}

#[test]
fn a_cluster_wide_deny_counts_apart_from_the_ports_that_are_accepted_first() {
    let mut node = Node::new();
    let (client, to) = (node.local(pod("a", &json!({}))), json!([{"networks": ["10.0.0.0/8"]}]));
    let api_server = json!([{"tcp": {"destinationPort": {"number": 6443}}}]);
    let accept = json!({"action": "Accept", "to": to, "protocols": api_server});
    node.policy("fence", &admin([accept, json!({"action": "Deny", "to": to})]));
    let expected = [(TCP, 0..=6442), (TCP, 6444..=65_535), (UDP, 0..=65_535), (SCTP, 0..=65_535)];
    assert_eq!(denied(&mut node, client), expected);
}

#[test]
fn isolation_denies_no_port_of_the_node() {
    let mut node = Node::new();
    let client = node.local(pod("a", &json!({})));
    node.policy("a/closed", &egress(&json!({}), json!([])));
    node.policy("other", &admin([json!({"action": "Deny", "to": [{"networks": ["11.0.0.0/8"]}]})]));
    assert_eq!(denied(&mut node, client), []);
}

#[test]
fn a_deny_of_nodes_follows_the_nodes_labels() {
    let mut node = Node::new();
    let client = node.local(pod("a", &json!({})));
    let to = json!([{"nodes": {"matchLabels": {"role": "guarded"}}}]);
    node.policy("fence", &admin([json!({"action": "Deny", "to": to})]));
    assert_eq!(denied(&mut node, client).len(), 3, "the labels are not known");
    for (role, protocols) in [("guarded", 3), ("open", 0), ("guarded", 3)] {
        let own = podlane_policy::SelectableNode {
            labels: labels(&json!({"role": role})),
            addresses: vec![OWN],
        };
        node.compiler.facts.set_node("own".into(), Some(own));
        assert_eq!(denied(&mut node, client).len(), protocols, "{role}");
    }
}
