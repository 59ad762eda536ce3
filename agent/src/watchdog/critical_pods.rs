//! Lets a system-critical pod that fits nowhere go to a full node, which keeps an address for it.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Resource};
use podlane_cni::protocol::PodName;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::cluster::{
    PodFacts, pod_facts,
    watch::{self, Change, Collection, Failure, WatchRegistry},
};

/// A critical pod for which the scheduler has found no node.
struct Unschedulable {
    name: PodName,
    facts: PodFacts,
    resource_version: String,
    tolerations: Vec<Value>,
}

pub async fn admit_to_full_nodes(watches: &WatchRegistry, client: Client, taint_key: &str) {
    let unbound = Collection::of::<Pod>().with_fields("spec.nodeName=");
    let (mut changes, _) = watches.follow(&client, unbound, unschedulable);
    while let Some(change) = changes.next().await {
        let pods: Vec<_> = match change {
            Change::All(all) => all.into_values().collect(),
            Change::One(_, pod) => pod.into_iter().collect(),
        };
        for pod in pods.into_iter().filter(|pod| !pod.facts.tolerates(taint_key)) {
            let name = pod.name.to_string();
            match tolerate(&client, pod, taint_key).await {
                Ok(()) => info!(pod = name, "a critical pod may now go to a full node"),
                // The watch is about to bring the newer pod.
                Err(failure) if failure.code() == Some(409) => {}
                Err(error) => {
                    warn!(pod = name, error = error.to_string(), "cannot add a toleration");
                }
            }
        }
    }
}

fn unschedulable(pod: Pod) -> Option<Unschedulable> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?;
    let resource_version = pod.metadata.resource_version.clone()?;
    let tolerations = pod.spec.as_ref()?.tolerations.iter().flatten().map(|it| json!(it)).collect();
    let (name, facts) = pod_facts(pod).filter(|(_, facts)| facts.is_critical)?;
    Some(Unschedulable { name, facts, resource_version, tolerations })
}

async fn tolerate(client: &Client, mut pod: Unschedulable, taint_key: &str) -> Result<(), Failure> {
    pod.tolerations.push(json!({"key": taint_key, "operator": "Exists", "effect": "NoSchedule"}));
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version}, "spec": {"tolerations": pod.tolerations}});
    let url = format!("{}/{}", Pod::url_path(&(), Some(&pod.name.namespace)), pod.name.name);
    watch::write(client, watch::MERGE_PATCH, &url, &patch).await.map(drop)
}
