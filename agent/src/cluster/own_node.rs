//! What podlane writes on its Node: taints, conditions and the address resource.

use anyhow::{Context, Result};
use hyper::Method;
use k8s_openapi::{
    api::core::v1::{NodeCondition, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::Client;
pub use podlane_messages::handover::TAKEOVER_READY;
pub use podlane_state::cluster::MAX_PODS_MISMATCH;
use serde_json::{Value, json};

use super::{
    ADDRESS_RESOURCE, Condition, NodeFacts, node_facts,
    taints::is_our_taint,
    watch::{self, Failure},
};

/// Lists the node's addresses that its status lacks, such as the IPv4 one in an IPv6 cluster, so that a
/// network policy that selects the Node covers them too.
pub const FURTHER_ADDRESSES: &str = "podlane.io/further-addresses";

/// The Node that this agent runs on.
#[derive(Clone)]
pub struct OwnNode {
    pub client: Client,
    pub name: String,
}

impl OwnNode {
    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// The Node as it is now, if there is one.
    pub async fn facts(&self) -> Result<Option<NodeFacts>, Failure> {
        Ok(watch::get(&self.client, &self.path()).await?.and_then(|(node, _)| node_facts(node)))
    }

    /// Fails if the Node has changed since `seen`, since taints can only be written all at once.
    pub async fn set_taints(&self, seen: &NodeFacts, taints: &[Taint]) -> Result<(), Failure> {
        let metadata = json!({"resourceVersion": seen.resource_version});
        let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
        watch::write(&self.client, watch::MERGE_PATCH, &self.path(), &patch).await.map(drop)
    }

    /// `None` removes the annotation.
    pub async fn set_further_addresses(&self, list: Option<&str>) -> Result<(), Failure> {
        let patch = json!({"metadata": {"annotations": {FURTHER_ADDRESSES: list}}});
        watch::write(&self.client, watch::MERGE_PATCH, &self.path(), &patch).await.map(drop)
    }

    pub async fn set_condition(&self, condition: &Condition) -> Result<(), Failure> {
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

    async fn remove_condition(&self, kind: &str) -> Result<(), Failure> {
        self.patch_status(json!({"conditions": [{"type": kind, "$patch": "delete"}]})).await
    }

    /// kubelet would derive the allocatable amount, but only seconds later.
    pub async fn advertise(&self, addresses: Option<u32>) -> Result<(), Failure> {
        let amount = json!({ADDRESS_RESOURCE: addresses.map(|addresses| addresses.to_string())});
        self.patch_status(json!({"capacity": amount, "allocatable": amount})).await
    }

    async fn patch_status(&self, status: Value) -> Result<(), Failure> {
        let how = (Method::PATCH, "application/strategic-merge-patch+json");
        let (url, patch) = (self.path() + "/status", json!({"status": status}));
        watch::write(&self.client, how, &url, &patch).await.map(drop)
    }

    /// Takes away all that podlane has written.
    pub async fn clear(&self) -> Result<()> {
        self.advertise(None).await?;
        self.set_further_addresses(None).await?;
        for kind in [MAX_PODS_MISMATCH, TAKEOVER_READY] {
            self.remove_condition(kind).await?;
        }
        let node = self.facts().await?.context("the Node has gone")?;
        let others: Vec<_> = node.taints.iter().filter(|t| !is_our_taint(t)).cloned().collect();
        if others != node.taints {
            self.set_taints(&node, &others).await?;
        }
        Ok(())
    }
}
