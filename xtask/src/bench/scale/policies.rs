//! The policies of the large cluster.

use std::net::Ipv4Addr;

use fastrand::Rng;
use serde_json::{Value, json};

use super::pods::{namespace_name, time, uid};

fn policy(namespace: &str, name: &str, spec: &Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
}

/// Every tenth namespace has the label that the measured node's rules name.
pub fn namespace_labels(number: u32) -> Value {
    json!({"tier": if number.is_multiple_of(10) { "shared" } else { "private" }})
}

fn shared_namespaces() -> Value {
    json!([{"namespaceSelector": {"matchLabels": namespace_labels(0)}}])
}

/// The measured node's pods talk to every pod of the shared namespaces, in both directions.
pub fn of_local_pods() -> Value {
    let (peers, ports) = (shared_namespaces(), json!([{"port": 8080}]));
    let spec = json!({"podSelector": {}, "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers, "ports": ports}]});
    policy("default", "shared", &spec)
}

/// A default deny, a way in from the shared namespaces, and one rule for each of three applications.
/// They are complete, as if they had been stored.
pub fn of_namespace(number: u32) -> Vec<Value> {
    let app = |number: u32| json!({"matchLabels": {"app": format!("app{number}")}});
    let ingress = |pods: Value, from: Value| json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [{"from": from, "ports": [{"protocol": "TCP", "port": "http"}]}]});
    let own_and_outside =
        json!([{"podSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}]);
    let mut specs = vec![
        json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [{"to": own_and_outside}]}),
        ingress(app(0), shared_namespaces()),
    ];
    specs.extend(
        (1..4).map(|number| ingress(app(number), json!([{"podSelector": app(number - 1)}]))),
    );
    let mut random = Rng::with_seed(number.into());
    let stored = |(index, spec)| {
        let mut object = policy(&namespace_name(number), &format!("policy{index}"), spec);
        object["metadata"]["uid"] = uid(&mut random).into();
        object["metadata"]["creationTimestamp"] = time(&mut random).into();
        object
    };
    specs.iter().enumerate().map(stored).collect()
}

/// One rule with 4,000 ranges, and five with 2,000 peers that are each everything but one /24.
pub fn hostile(namespace: &str) -> Vec<Value> {
    let range = |number: u32| {
        format!("{}/24", Ipv4Addr::from_bits(Ipv4Addr::new(11, 0, 0, 0).to_bits() + (number << 9)))
    };
    let block = |number| json!({"ipBlock": {"cidr": range(number)}});
    let all_but = |number| json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": [range(number)]}});
    let one = |number: u32| {
        let ranges = 4000 * number..;
        let to: Value = match number {
            0 => ranges.take(4000).map(block).collect(),
            _ => ranges.take(2000).map(all_but).collect(),
        };
        let spec =
            json!({"podSelector": {}, "egress": [{"to": to, "ports": [{"port": number + 1}]}]});
        policy(namespace, &format!("hostile{number}"), &spec)
    };
    (0..6).map(one).collect()
}
