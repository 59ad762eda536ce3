//! What podlane writes on its Node: taints, conditions and the address resource.

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
pub use kubectl_podlane::TAKEOVER_READY;
use serde_json::{Value, json};

use super::{ADDRESS_RESOURCE, Condition, NodeFacts, taints::is_our_taint};

pub const MAX_PODS_MISMATCH: &str = "PodlaneMaxPodsMismatch";

/// The Node that this agent runs on.
#[derive(Clone)]
pub struct OwnNode {
    pub client: Client,
    pub name: String,
}

impl OwnNode {
    fn api(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    /// Fails if the Node has changed since `seen`, since taints can only be written all at once.
    pub async fn set_taints(&self, seen: &NodeFacts, taints: &[Taint]) -> kube::Result<()> {
        let metadata = json!({"resourceVersion": seen.resource_version});
        let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
        let nodes = self.api();
        nodes.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn set_condition(&self, condition: &Condition) -> kube::Result<()> {
        let now = Some(Time(Timestamp::now()));
        let condition = NodeCondition {
            type_: condition.kind.clone(),
            status: if condition.holds { "True" } else { "False" }.into(),
            reason: Some(condition.reason.clone()),
            message: Some(condition.message.clone()),
            last_heartbeat_time: now.clone(),
            last_transition_time: now,
        };
        self.patch_status(json!({"conditions": [condition]})).await
    }

    async fn remove_condition(&self, kind: &str) -> kube::Result<()> {
        self.patch_status(json!({"conditions": [{"type": kind, "$patch": "delete"}]})).await
    }

    /// kubelet would derive the allocatable amount, but only seconds later.
    pub async fn advertise(&self, addresses: Option<u32>) -> kube::Result<()> {
        let amount = json!({ADDRESS_RESOURCE: addresses.map(|addresses| addresses.to_string())});
        self.patch_status(json!({"capacity": amount, "allocatable": amount})).await
    }

    async fn patch_status(&self, status: Value) -> kube::Result<()> {
        let (nodes, patch) = (self.api(), Patch::Strategic(json!({"status": status})));
        nodes.patch_status(&self.name, &PatchParams::default(), &patch).await.map(drop)
    }

    /// Takes away all that podlane has written.
    pub async fn clear(&self) -> Result<()> {
        self.advertise(None).await?;
        for kind in [MAX_PODS_MISMATCH, TAKEOVER_READY] {
            self.remove_condition(kind).await?;
        }
        let node = self.api().get(&self.name).await?;
        let node = NodeFacts::of(node).context("cannot read the Node")?;
        let others: Vec<_> = node.taints.iter().filter(|t| !is_our_taint(t)).cloned().collect();
        if others != node.taints {
            self.set_taints(&node, &others).await?;
        }
        Ok(())
    }
}
