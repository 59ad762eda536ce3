//! Reading, changing and deleting pods.

use podlane_tests::{BUSYBOX, Cluster, Context, Result, merge};
use serde_json::{Value, json};

use crate::request::Caller::{Agent, AgentWithoutNode, Watchdog};
use crate::request::Verdict::{Allowed, NotGranted, RefusedBy};
use crate::request::{Case, Verdict};

const PODS: &str = "namespaces/default/pods";
const ELSEWHERE: Verdict = RefusedBy("only pods of the node that it runs on");
const HAS_STARTED: Verdict = RefusedBy("never started a container");
const NOT_REPLACED: Verdict = RefusedBy("a controller can replace");

fn owned_by(kind: &str, is_controller: bool) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "owner", "uid": "1", "controller": is_controller});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// A status whose list `list` has one container, which waits unless `fields` say otherwise.
fn container(list: &str, name: &str, fields: &Value) -> Value {
    let mut status =
        json!({"name": name, "image": BUSYBOX, "imageID": "", "ready": false, "restartCount": 0});
    merge(&mut status, fields);
    if status["state"].is_null() {
        status["state"] = json!({"waiting": {"reason": "ContainerCreating"}});
    }
    json!({"status": {list: [status]}})
}

/// How each pod differs from a ReplicaSet's new pod on node1, and whether the agent may delete it.
fn variants() -> Vec<(&'static str, Value, Verdict)> {
    let main = |fields| container("containerStatuses", "main", &fields);
    let init = |fields| container("initContainerStatuses", "init", &fields);
    let ended = json!({"terminated": {"exitCode": 0}});
    let mirror = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}});
    vec![
        ("new", json!({}), Allowed),
        ("creating", main(json!({})), Allowed),
        ("stateful", owned_by("StatefulSet", true), Allowed),
        ("of-a-job", owned_by("Job", true), NOT_REPLACED),
        ("elsewhere", json!({"spec": {"nodeName": "bare"}}), ELSEWHERE),
        ("unscheduled", json!({"spec": {"nodeName": ""}}), ELSEWHERE),
        ("running", json!({"status": {"phase": "Running"}}), HAS_STARTED),
        ("partly-running", main(json!({"state": {"running": {}}})), HAS_STARTED),
        ("initialising", init(json!({"state": {"running": {}}})), HAS_STARTED),
        ("initialised", init(json!({"state": ended})), HAS_STARTED),
        ("backing-off", init(json!({"lastState": ended})), HAS_STARTED),
        ("restarted", init(json!({"restartCount": 1})), HAS_STARTED),
        ("unowned", json!({"metadata": {"ownerReferences": []}}), NOT_REPLACED),
        ("uncontrolled", owned_by("ReplicaSet", false), NOT_REPLACED),
        ("daemon", owned_by("DaemonSet", true), NOT_REPLACED),
        ("of-a-node", owned_by("Node", true), NOT_REPLACED),
        ("mirror", mirror, NOT_REPLACED),
    ]
}

fn pod(name: &str, differences: &Value) -> Value {
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeName": "node1",
            "automountServiceAccountToken": false,
            "initContainers": [{"name": "init", "image": BUSYBOX}],
            "containers": [{"name": "main", "image": BUSYBOX}],
        },
    });
    merge(&mut pod, &owned_by("ReplicaSet", true));
    merge(&mut pod, differences);
    pod
}

pub fn cases(cluster: &Cluster) -> Result<Vec<Case>> {
    let variants = variants();
    cluster.apply(&variants.iter().map(|(name, more, _)| pod(name, more)).collect::<Vec<_>>())?;
    for (name, status, _) in variants.iter().filter(|(_, more, _)| more["status"].is_object()) {
        cluster.run(&format!("patch pod {name} --subresource=status --patch={status}"))?;
    }
    let created = cluster.list("pods")?;
    let mut cases = Vec::new();
    for (name, _, verdict) in variants {
        let pod = created.iter().find(|pod| pod["metadata"]["name"] == name).context(name)?;
        // With a body, the API server takes the options from there and not from the URL.
        let body = json!({"dryRun": ["All"], "preconditions": {"uid": pod["metadata"]["uid"]}});
        let path = format!("{PODS}/{name}");
        cases.push(Case { caller: Agent, method: "DELETE", path, body, verdict });
    }
    let new = format!("{PODS}/new");
    for (caller, method, path, verdict) in [
        (AgentWithoutNode, "DELETE", new.as_str(), ELSEWHERE),
        (Agent, "DELETE", PODS, NotGranted),
        (Watchdog, "DELETE", &new, NotGranted),
        (Watchdog, "GET", "namespaces/kube-system/pods", Allowed),
        (Watchdog, "GET", "nodes", Allowed),
    ] {
        let body = json!({"dryRun": ["All"]});
        cases.push(Case { caller, method, path: path.into(), body, verdict });
    }
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "10.0.0.9"}}});
    let (address, refused) =
        ("vpc.amazonaws.com/pod-ips", RefusedBy("only the address annotation"));
    for (name, body, verdict) in [
        ("new", annotation(address), Allowed),
        ("elsewhere", annotation(address), refused),
        ("new", annotation("other"), refused),
        (
            "new",
            json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]),
            refused,
        ),
    ] {
        cases.push(Case {
            caller: Agent,
            method: "PATCH",
            path: format!("{PODS}/{name}"),
            body,
            verdict,
        });
    }
    cases.extend(toleration_cases(cluster)?);
    Ok(cases)
}

fn toleration_cases(cluster: &Cluster) -> Result<Vec<Case>> {
    let critical =
        |node| json!({"spec": {"nodeName": node, "priorityClassName": "system-cluster-critical"}});
    cluster
        .apply(&[pod("critical", &critical("")), pod("critical-and-bound", &critical("node1"))])?;
    let add = |key: &str, effect: &str| json!([{"op": "add", "path": "/spec/tolerations/-", "value": {"key": key, "operator": "Exists", "effect": effect}}]);
    let (full, refused) = (
        "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses",
        RefusedBy("tolerate a full node"),
    );
    let cases = [
        ("critical", add(full, "NoSchedule"), Allowed),
        ("critical", add(full, "NoExecute"), refused),
        ("critical", add("", "NoSchedule"), refused),
        (
            "critical",
            json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]),
            refused,
        ),
        ("critical", json!({"metadata": {"labels": {"app": "other"}}}), refused),
        ("critical-and-bound", add(full, "NoSchedule"), refused),
        ("unscheduled", add(full, "NoSchedule"), refused),
    ];
    let case = |(name, body, verdict)| Case {
        caller: Watchdog,
        method: "PATCH",
        path: format!("{PODS}/{name}"),
        body,
        verdict,
    };
    Ok(cases.map(case).into())
}
