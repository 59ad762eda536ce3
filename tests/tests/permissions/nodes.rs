//! Changes to Nodes.

use podlane_tests::{Cluster, Result};
use serde_json::{Map, Value, json};

use crate::STARTUP_TAINT;
use crate::request::Caller::{Agent, AgentWithoutNode, Watchdog};
use crate::request::Verdict::{Allowed, NotGranted, RefusedBy};
use crate::request::{Caller, Case, Verdict};

const NO_ADDRESS: &str = "podlane-has-no-address";
const AGENT_NOT_READY: &str =
    "status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready";
const BY_WATCHDOG_POLICY: Verdict = RefusedBy("only add its own taint");

fn taint(key: &str, value: &str, effect: &str) -> Value {
    json!({"key": key, "value": value, "effect": effect})
}

/// The taints that node1 has, each with whether the agent and the watchdog may remove it.
fn present_taints() -> [(Value, bool, bool); 5] {
    [
        (taint("dedicated", "payments", "NoSchedule"), false, false),
        (taint("podlane.io/not-ready", "", "NoSchedule"), false, false),
        (taint("evicts", NO_ADDRESS, "NoExecute"), false, false),
        (taint(STARTUP_TAINT, "", "NoExecute"), true, false),
        (taint("full", NO_ADDRESS, "NoSchedule"), true, false),
    ]
}

/// Makes node1 far larger than Nodes are in practice, so that every case also tests CEL's limits
/// on cost. Adds a Node `bare` that has none of the optional fields.
fn prepare(cluster: &Cluster) -> Result<()> {
    let keys: Map<_, _> = (0..500).map(|n| (format!("example.com/key-{n}"), json!("1"))).collect();
    let more_taints = (0..50).map(|n| taint(&format!("other-{n}"), "", "NoSchedule"));
    let taints: Vec<_> = present_taints().map(|row| row.0).into_iter().chain(more_taints).collect();
    let node =
        json!({"metadata": {"labels": keys, "annotations": keys}, "spec": {"taints": taints}});
    cluster.run(&format!("patch node node1 --patch={node}"))?;

    let image = |n| json!({"names": [format!("localhost/image@sha256:{n:064}")], "sizeBytes": 1});
    let images: Vec<_> = (0..300).map(image).collect();
    let kinds = (0..100).map(|n| format!("Other{n}")).chain(["PodlaneOld".into()]);
    let conditions: Vec<_> = kinds.map(|kind| json!({"type": kind, "status": "False"})).collect();
    let status = json!({"status": {"images": images, "conditions": conditions, "capacity": keys}});
    cluster.run(&format!("patch node node1 --subresource=status --patch={status}"))?;
    cluster.apply(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "bare"}})])?;
    // The API server taints each new Node as not ready.
    let empty = json!({"metadata": {"annotations": null}, "spec": {"taints": null}});
    cluster.run(&format!("patch node bare --patch={empty}")).map(drop)
}

fn patch(caller: Caller, target: &str, body: Value, verdict: Verdict) -> Case {
    Case { caller, method: "PATCH", path: format!("nodes/{target}"), body, verdict }
}

fn taint_cases() -> Vec<Case> {
    let mut changes = Vec::new();
    for (index, (_, agent, watchdog)) in present_taints().into_iter().enumerate() {
        let removal = json!([{"op": "remove", "path": format!("/spec/taints/{index}")}]);
        changes.push((removal, "remove only podlane's taints", agent, watchdog));
    }
    for (taint, agent, watchdog) in [
        (taint("new", NO_ADDRESS, "NoSchedule"), true, false),
        (taint(AGENT_NOT_READY, NO_ADDRESS, "NoSchedule"), true, true),
        (taint("new", NO_ADDRESS, "NoExecute"), false, false),
        (taint(AGENT_NOT_READY, NO_ADDRESS, "NoExecute"), false, false),
        (taint("new", "", "NoSchedule"), false, false),
        (taint(STARTUP_TAINT, "", "NoSchedule"), false, false),
    ] {
        let addition = json!([{"op": "add", "path": "/spec/taints/-", "value": taint}]);
        changes.push((addition, "add only its own taint", agent, watchdog));
    }
    let takeover = json!([{"op": "replace", "path": "/spec/taints/0/value", "value": NO_ADDRESS}]);
    changes.push((takeover, "remove only podlane's taints", false, false));
    changes.push((json!({"spec": {"taints": null}}), "remove only podlane's taints", false, false));

    let both = changes.into_iter().flat_map(|(body, words, agent, watchdog)| {
        [
            patch(Agent, "node1", body.clone(), if agent { Allowed } else { RefusedBy(words) }),
            patch(Watchdog, "node1", body, if watchdog { Allowed } else { BY_WATCHDOG_POLICY }),
        ]
    });
    both.collect()
}

fn metadata_and_spec_cases() -> Vec<Case> {
    let refused = RefusedBy("of a Node's metadata");
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": "gone", "uid": "1"});
    let mut cases = Vec::new();
    for (metadata, verdict) in [
        (json!({"annotations": {"podlane.io/note": "x"}}), Allowed),
        (json!({"annotations": {"podlane.io.example.com/note": "x"}}), refused),
        (json!({"annotations": {"example.com/key-1": "changed"}}), refused),
        (json!({"annotations": {"example.com/key-1": null}}), refused),
        (json!({"annotations": null}), refused),
        (json!({"labels": {"node-restriction.kubernetes.io/trusted": "true"}}), refused),
        (json!({"labels": {"podlane.io/label": "x"}}), refused),
        (json!({"labels": null}), refused),
        (json!({"finalizers": ["example.com/stay"]}), refused),
        (json!({"ownerReferences": [owner]}), refused),
    ] {
        let body = json!({"metadata": metadata});
        cases.extend([
            patch(Agent, "node1", body.clone(), verdict),
            patch(Agent, "node1/status", body.clone(), verdict),
            patch(Watchdog, "node1", body, BY_WATCHDOG_POLICY),
        ]);
    }
    for spec in [
        json!({"unschedulable": true}),
        json!({"podCIDRs": ["10.9.0.0/24"], "podCIDR": "10.9.0.0/24"}),
    ] {
        let body = json!({"spec": spec});
        cases.push(patch(Agent, "node1", body.clone(), RefusedBy("of a Node's spec")));
        cases.push(patch(Watchdog, "node1", body, BY_WATCHDOG_POLICY));
    }
    cases
}

fn status_cases() -> Vec<Case> {
    let refused = RefusedBy("of a Node's status");
    let addresses = |amount| json!({"capacity": {"podlane.io/address": amount}, "allocatable": {"podlane.io/address": amount}});
    let changes = [
        (addresses(json!("3")), Allowed),
        (addresses(Value::Null), Allowed),
        (json!({"conditions": [{"type": "PodlaneNew", "status": "True"}]}), Allowed),
        (json!({"conditions": [{"type": "PodlaneOld", "status": "True"}]}), Allowed),
        (json!({"conditions": [{"type": "PodlaneOld", "$patch": "delete"}]}), Allowed),
        (json!({"conditions": [{"type": "Ready", "status": "False"}]}), refused),
        (json!({"conditions": [{"type": "Ready", "$patch": "delete"}]}), refused),
        (json!({"conditions": [{"type": "NetworkUnavailable", "status": "True"}]}), refused),
        (json!({"capacity": {"cpu": "999"}}), refused),
        (json!({"allocatable": {"example.com/gpu": "8"}}), refused),
        (json!({"allocatable": {"pods": null}}), refused),
        (json!({"addresses": [{"type": "ExternalIP", "address": "198.51.100.9"}]}), refused),
        (json!({"nodeInfo": {"kubeletVersion": "v9.9.9"}}), refused),
        (json!({"images": null}), refused),
    ];
    let case = |(status, verdict)| patch(Agent, "node1/status", json!({"status": status}), verdict);
    changes.map(case).into()
}

fn other_node_cases() -> Vec<Case> {
    let refused = RefusedBy("only the Node that it runs on");
    let tainted = |key| json!({"spec": {"taints": [taint(key, NO_ADDRESS, "NoSchedule")]}});
    let condition = json!({"status": {"conditions": [{"type": "PodlaneNew", "status": "True"}]}});
    vec![
        patch(Agent, "bare", tainted("new"), refused),
        patch(Agent, "bare/status", condition.clone(), refused),
        patch(AgentWithoutNode, "node1/status", condition.clone(), refused),
        patch(Watchdog, "bare", tainted(AGENT_NOT_READY), Allowed),
        patch(Watchdog, "node1/status", condition, NotGranted),
    ]
}

pub fn cases(cluster: &Cluster) -> Result<Vec<Case>> {
    prepare(cluster)?;
    let groups = [taint_cases(), metadata_and_spec_cases(), status_cases(), other_node_cases()];
    Ok(groups.into_iter().flatten().collect())
}
