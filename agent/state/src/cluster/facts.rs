//! What the agent knows of a Node and of a pod.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1;
use podlane_cni_types::protocol::HostPort;
use podlane_ipam::NodeRole;
use podlane_messages::workload::Workload;
use podlane_policy::NamedPort;

use super::Grant;
use crate::settings::Capacity;

/// The condition that the agent sets on each Node that it serves.
pub const MAX_PODS_MISMATCH: &str = "PodlaneMaxPodsMismatch";
/// The annotation in which the agent publishes a pod's addresses.
pub const ADDRESS_ANNOTATION: &str = "vpc.amazonaws.com/pod-ips";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub role: NodeRole,
    /// Those that its status lists.
    pub addresses: Vec<IpAddr>,
    /// As the API has them, so that others' can be written back whole.
    pub taints: Vec<v1::Taint>,
    pub conditions: Vec<Condition>,
    pub max_pods: Option<u32>,
    /// The capacity and the allocatable amount of the address resource.
    pub advertised: [Option<u32>; 2],
    /// Pods with security groups of their own can be scheduled to it.
    pub offers_branches: bool,
    pub is_being_deleted: bool,
}

impl NodeFacts {
    /// Whether an agent has served it, and has not been uninstalled.
    pub fn is_served_by_podlane(&self) -> bool {
        self.condition(MAX_PODS_MISMATCH).is_some()
    }

    /// Whether it is also Ready, so that the scheduler sends it pods.
    pub fn depends_on_podlane(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.holds) && self.is_served_by_podlane()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}

/// A Node's condition, without its times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: String,
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: String) -> Self {
        Self { kind: kind.into(), holds, reason: reason.into(), message }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct PodFacts {
    pub uid: String,
    /// If it mirrors a static pod, the uid that kubelet has for that.
    pub static_uid: Option<String>,
    pub address: Option<IpAddr>,
    /// The value of [`ADDRESS_ANNOTATION`], or nothing.
    pub annotated_address: String,
    pub host_network: bool,
    /// Its ADD is still to come.
    pub awaits_address: bool,
    /// How much of the address resource it requests.
    pub requests: u32,
    pub wants_own_eni: bool,
    /// What its annotation says of that ENI, or why it cannot be read.
    pub branch: Option<Box<Result<Grant, String>>>,
    pub wants_every_card: bool,
    pub is_aws_node: bool,
    /// The tool that it runs, if that reads conntrack.
    pub conntrack_reader: Option<&'static str>,
    pub workload: Option<Workload>,
    /// It has never started, and could run on another node.
    pub is_movable: bool,
    /// It is movable and not tied to this node, and its controller would replace it at no cost.
    pub is_returnable: bool,
    /// Its priority is system-cluster-critical or above.
    pub is_critical: bool,
    /// The uid of the DaemonSet that it belongs to.
    pub daemon_set: Option<String>,
    /// The keys of the `NoSchedule` taints that it tolerates. An empty one stands for all.
    pub tolerated: Vec<String>,
    pub shaped: bool,
    /// Its annotation asks for the stack.
    pub declines_fast_path: bool,
    pub labels: BTreeMap<String, String>,
    pub host_ports: Vec<HostPort>,
    pub named_ports: Box<[NamedPort]>,
}

impl PodFacts {
    pub fn has_uid(&self, uid: &str) -> bool {
        self.uid == uid || self.static_uid.as_deref() == Some(uid)
    }

    /// Whether the scheduler would keep a pod like this one off a node that has no address left.
    pub fn avoids_full_nodes(&self, settings: &Capacity) -> bool {
        (settings.taint && !self.tolerates(&settings.taint_key))
            || (settings.advertise && self.requests > 0)
    }

    pub fn tolerates(&self, taint_key: &str) -> bool {
        self.tolerated.iter().any(|key| key.is_empty() || key == taint_key)
    }
}
