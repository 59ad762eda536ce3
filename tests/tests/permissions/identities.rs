//! Changes to PodIdentities.

use podlane_tests::{Cluster, Result, ensure, eventually};
use serde_json::{Value, json};

use crate::request::Caller::{Agent, AgentWithoutNode, Watchdog};
use crate::request::Case;
use crate::request::Verdict::{Allowed, NotGranted, RefusedBy};

const PATH: &str = "/apis/podlane.io/v1/podidentities";

fn identity(name: &str) -> Value {
    json!({"apiVersion": "podlane.io/v1", "kind": "PodIdentity", "metadata": {"name": name}})
}

/// Waits until the real agent has written through the policy.
pub fn the_agent_publishes(cluster: &Cluster, pod: &str) -> Result<()> {
    let address = cluster.get(&format!("pod {pod}"))?["status"]["podIP"].take();
    eventually("the agent to publish a pod", || {
        let spec = cluster.get("podidentity node1.0")?["spec"].take();
        ensure!(spec["name"] == pod && spec["addresses"] == json!([address]), "{spec}");
        Ok(())
    })
}

pub fn cases(cluster: &Cluster) -> Result<Vec<Case>> {
    cluster.apply(&[identity("node2.0")])?;
    let refused = RefusedBy("only the PodIdentities of the node");
    let create = |caller, name, verdict| Case {
        caller,
        method: "POST",
        path: PATH.to_owned(),
        body: identity(name),
        verdict,
    };
    let change = |name, verdict| Case {
        caller: Agent,
        method: "PATCH",
        path: format!("{PATH}/{name}"),
        body: json!([{"op": "add", "path": "/spec", "value": null}]),
        verdict,
    };
    Ok(vec![
        create(Agent, "node1.99", Allowed),
        create(Agent, "node2.99", refused),
        create(Agent, "node1.other.99", refused),
        create(AgentWithoutNode, "node1.99", refused),
        create(Watchdog, "node1.99", NotGranted),
        change("node1.0", Allowed),
        change("node2.0", refused),
        Case { method: "DELETE", body: json!({"dryRun": ["All"]}), ..create(Agent, "", refused) },
    ])
}
