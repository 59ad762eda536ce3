//! What the rules of other nodes' pods cost. The packet tests judge their verdicts.

use podlane_policy::{Edit, Kind, MAX_REMOTE_ENTRIES};
use serde_json::{Value, json};

use crate::node::{Node, admin, pod};

fn in_namespace(name: &str) -> Value {
    json!({"namespaceSelector": {"matchLabels": {"name": name}}})
}

/// Each namespace has ten policies, each for three pods. They allow the next application, the
/// namespace `monitoring`, the VPC and DNS.
fn cluster(namespaces: u32) -> Node {
    let mut node = Node::new();
    node.policy(
        "metadata",
        &admin([json!({"action": "Deny", "to": [{"networks": ["169.254.0.0/16"]}]})]),
    );
    node.namespace("monitoring", &json!({"name": "monitoring"}));
    for namespace in (0..namespaces).map(|number| format!("n{number}")) {
        node.namespace(&namespace, &json!({"name": namespace}));
        for app in 0..10 {
            let labels = |app: u32| json!({"app": app.to_string()});
            let ingress = json!([
                {"from": [{"podSelector": {"matchLabels": labels(app + 1)}}], "ports": [{"port": 80}]},
                {"from": [in_namespace("monitoring")], "ports": [{"port": 9090}]},
            ]);
            let egress = json!([
                {"to": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": 443}]},
                {"to": [{"namespaceSelector": {}}], "ports": [{"port": 53, "protocol": "UDP"}]},
            ]);
            let spec = json!({"podSelector": {"matchLabels": labels(app)}, "ingress": ingress, "egress": egress});
            node.policy(&format!("{namespace}/{app}"), &spec);
            (0..3).for_each(|_| _ = node.remote(pod(&namespace, &labels(app))));
        }
    }
    node.local(pod("n0", &json!({"app": "1"})));
    node.compiler.update();
    node
}

/// How many entries of remote pods' rules the next update writes or deletes.
fn remote_edits(node: &mut Node) -> usize {
    let update = node.compiler.update();
    let is_remote = |edit: &&Edit| match edit {
        Edit::Rule((key, _), _) => key.generation != update.generation,
        Edit::Peer((key, _), _) => key.group != update.generation,
        Edit::Subject(..) => false,
    };
    update.edits.iter().filter(is_remote).count()
}

#[test]
fn a_pod_a_policy_and_an_add_cost_the_same_in_a_cluster_of_any_size() {
    let costs = |namespaces| {
        let mut node = cluster(namespaces);
        node.remote(pod("n1", &json!({"app": "1"})));
        let of_pod = remote_edits(&mut node);
        node.local(pod("n1", &json!({"app": "5"})));
        let of_add = remote_edits(&mut node);
        node.policy("n1/new", &json!({"podSelector": {"matchLabels": {"app": "2"}}}));
        [of_pod, of_add, remote_edits(&mut node)]
    };
    assert_eq!(costs(2), [3, 2, 4]);
    assert_eq!(costs(100), [3, 2, 4]);
}

#[test]
fn a_pod_that_every_policy_names_takes_one_entry_for_each() {
    let mut node = cluster(20);
    node.local(pod("monitoring", &json!({})));
    assert_eq!(remote_edits(&mut node), 200 + 1);
}

#[test]
fn nothing_is_in_force_once_the_last_policy_has_gone() {
    let mut node = Node::new();
    node.remote(pod("x", &json!({})));
    node.local(pod("y", &json!({})));
    assert_eq!(node.compiler.update(), podlane_policy::Update::default());
    node.policy("x/p", &json!({"podSelector": {}}));
    node.policy("c", &admin([json!({"action": "Deny", "to": [{"namespaces": {}}]})]));
    assert_ne!(node.compiler.update().generation, 0);
    node.compiler.facts.set_policy(Kind::ClusterNetworkPolicy, "c".into(), None);
    assert_ne!(node.compiler.update().generation, 0);
    node.delete("x/p");
    assert_eq!(node.compiler.update().generation, 0);
}

#[test]
fn the_entries_stay_level_while_policies_and_pods_keep_changing() {
    let (mut node, mut entries) = (Node::new(), std::collections::BTreeSet::new());
    node.remote(pod("x", &json!({})));
    for round in 1..200_u32 {
        let rule = json!({"from": [{"namespaceSelector": {"matchLabels": {"name": "y"}}}], "ports": [{"port": round}]});
        node.policy("x/p", &json!({"podSelector": {}, "ingress": [rule]}));
        node.namespace("y", &json!({"name": "y", "round": round.to_string()}));
        if round == 1 {
            node.local(pod("y", &json!({})));
        }
        for edit in node.compiler.update().edits {
            match edit {
                Edit::Rule(key, Some(_)) => assert!(entries.insert(key)),
                Edit::Rule(key, None) => assert!(entries.remove(&key)),
                _ => {}
            }
        }
        assert!(entries.len() <= 6, "{entries:?} in round {round}");
    }
}

#[test]
fn a_full_node_closes_the_namespace_with_the_most_entries() {
    let mut node = Node::new();
    let ports: Value = (0..2000).map(|number| json!({"port": 2 * number + 1})).collect();
    for (namespace, sets) in
        (0..10).map(|number| (format!("n{number}"), if number == 3 { 12 } else { 10 }))
    {
        for set in (0..sets).map(|set: u32| set.to_string()) {
            let spec = json!({"podSelector": {"matchLabels": {"app": set}}, "ingress": [{"ports": ports}]});
            node.policy(&format!("{namespace}/{set}"), &spec);
            node.remote(pod(&namespace, &json!({"app": set})));
        }
    }
    let written = remote_edits(&mut node);
    assert!(written <= MAX_REMOTE_ENTRIES, "{written} edits");
    assert_eq!(node.compiler.closed_remote_ends(), [Some("n3")].into());
}
