//! What podlane writes on its Node: taints, conditions and the address resource.

use anyhow::{Context, Result};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    NodeFacts,
    objects::{NODES, Object},
};

pub const ADDRESS_RESOURCE: &str = "podlane.io/address";
pub const MAX_PODS_MISMATCH: &str = "PodlaneMaxPodsMismatch";
pub const TAKEOVER_READY: &str = "PodlaneTakeoverReady";
/// Marks podlane's taint, whose key is a setting and may have changed.
const TAINT_VALUE: &str = "podlane-has-no-address";

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: String) -> Self {
        let status = if holds { "True" } else { "False" };
        Self { kind: kind.into(), status: status.into(), reason: reason.into(), message }
    }
}

pub fn now() -> Time {
    Time(Timestamp::now())
}

pub fn taint(key: &str) -> Value {
    json!({"key": key, "value": TAINT_VALUE, "effect": "NoSchedule"})
}

pub fn is_our_taint(taint: &Value) -> bool {
    taint["value"] == TAINT_VALUE
}

#[derive(Clone)]
pub struct OwnNode {
    pub client: Client,
    pub name: String,
}

impl OwnNode {
    /// Fails if the Node has changed since `seen`, since taints can only be written all at once.
    pub async fn set_taints(&self, seen: &NodeFacts, taints: &[Value]) -> kube::Result<()> {
        let metadata = json!({"resourceVersion": seen.resource_version});
        let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
        let nodes = NODES.api(&self.client, None);
        nodes.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn set_condition(&self, condition: &Condition) -> kube::Result<()> {
        let Condition { kind, status, reason, message } = condition;
        let condition = json!({
            "type": kind, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now(), "lastTransitionTime": now(),
        });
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
        let (nodes, patch) =
            (NODES.api(&self.client, None), Patch::Strategic(json!({"status": status})));
        nodes.patch_status(&self.name, &PatchParams::default(), &patch).await.map(drop)
    }

    /// Takes away all that podlane has written.
    pub async fn clear(&self) -> Result<()> {
        self.advertise(None).await?;
        for kind in [MAX_PODS_MISMATCH, TAKEOVER_READY] {
            self.remove_condition(kind).await?;
        }
        let node = NODES.api(&self.client, None).get(&self.name).await?;
        let node = NodeFacts::of(Object(node)).context("cannot read the Node")?;
        let others: Vec<_> = node.taints.iter().filter(|t| !is_our_taint(t)).cloned().collect();
        if others != node.taints {
            self.set_taints(&node, &others).await?;
        }
        Ok(())
    }
}
