//! What the agent tells the cluster about its node.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_cni_types::protocol::PodName;
use podlane_ipam::Room;

use crate::settings::Capacity;

/// The addresses of each pod that has any. `None` while the setting is off.
pub type PodAddresses = Option<BTreeMap<PodName, Vec<IpAddr>>>;

/// The node's room, as the agent sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct CapacityReport {
    /// Pods have been able to start.
    pub has_served: bool,
    /// The node's own addresses on its ENIs, in both families.
    pub node_addresses: Vec<IpAddr>,
    /// The readiness probe passes.
    pub is_ready: bool,
    /// No pod can start, because aws-node runs here.
    pub aws_node_runs: bool,
    pub room: Room,
    /// The part of the room that is kept for DaemonSets and critical pods.
    pub reserve: u32,
    /// A DaemonSet that does not tolerate the taint has just lost its pod here.
    pub awaits_daemon_set: bool,
    /// The node has lately had no room for a network's pod.
    pub has_full_network: bool,
    /// Pods that are on their way to an address.
    pub expected: u32,
    /// Addresses of containers that are no pods to the API server.
    pub unlisted: u32,
    pub profile: String,
    pub max_pods: Option<u32>,
    pub uses_eni_config: bool,
    pub settings: Capacity,
}
