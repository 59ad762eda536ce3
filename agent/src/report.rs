//! The agent's state as the operator's commands get it. Scripts read this: fields are only added.

use std::{collections::BTreeMap, fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;
use podlane_cni::protocol::HostPort;
use podlane_ipam::{Api, EniId, Housekeeping, Instance, Ledger, Millis, Summary};
use serde::{Deserialize, Serialize};

use crate::{
    cloud::Counts, cluster::MaxPods, datapath::Mechanism, notices::Warning, pod::Pods,
    policy::Mode, services::ServiceName, settings::ServiceMode,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AgentState {
    Serving,
    /// aws-node has the node.
    Waiting,
    NotReady,
    /// A command got no answer from the agent.
    Down,
}

impl fmt::Display for AgentState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub ready: bool,
    pub state: AgentState,
    /// Why the agent is not serving.
    pub reason: Option<String>,
    pub warnings: Vec<Warning>,
    /// Absent while the mode of network policy is not known.
    #[serde(default)]
    pub policy: Option<Mode>,
    /// Absent until the agent has taken charge of the node.
    #[serde(flatten)]
    pub node: Option<NodeReport>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<ServiceName>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub instance: Instance,
    pub profile: ProfileReport,
    pub pool: Summary,
    pub waiting_pods: u32,
    pub host_network_pods: u32,
    pub kubelet_max_pods: Option<u32>,
    pub datapath: DatapathReport,
    pub service_ranges: Vec<Ipv4Net>,
    pub housekeeping: Housekeeping,
    pub ec2_calls: BTreeMap<Api, Counts>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProfileReport {
    pub name: String,
    pub reason: String,
    pub max_pods: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatapathReport {
    pub attachment: Mechanism,
    pub services: ServiceMode,
    /// Whether connections skip the stack now.
    pub fast_path: bool,
    /// The firewall's rule that the fast path would skip, if it has one.
    pub foreign_rule: Option<String>,
    pub snat: bool,
    pub eni_mtu: u16,
    pub pod_mtu: u16,
    pub flows: u64,
    pub max_flows: u32,
    /// The connections of each pod that holds more than a quarter of the table.
    #[serde(default)]
    pub heavy_pods: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodReport {
    /// `namespace/name`, or outside Kubernetes the container's id.
    pub pod: String,
    pub address: Ipv4Addr,
    pub eni: Option<EniId>,
    pub link: String,
    pub container_id: String,
    pub ifname: String,
    pub host_ports: Vec<HostPort>,
    pub shaped: bool,
    /// aws-node set it up.
    pub inherited: bool,
    pub age_seconds: u64,
}

impl PodReport {
    /// A row for each interface, in the order of their addresses.
    pub fn list(pods: &Pods, ledger: &Ledger<()>, now: Millis) -> Vec<Self> {
        let rows = ledger.allocations().filter_map(|(address, held)| {
            let (pod, interface) = pods.get(&held.key)?;
            Some(Self {
                pod: pod.to_string(),
                address,
                eni: held.eni.clone(),
                link: interface.veth.link.clone(),
                container_id: held.key.container_id.clone(),
                ifname: held.key.interface.clone(),
                host_ports: interface.veth.host_ports.clone(),
                shaped: interface.veth.shaped,
                inherited: interface.is_inherited(),
                age_seconds: now.saturating_sub(held.since) / 1000,
            })
        });
        rows.collect()
    }
}

impl NodeReport {
    pub fn max_pods(&self) -> MaxPods<'_> {
        MaxPods {
            kubelet: self.kubelet_max_pods,
            addresses: self.pool.room.capacity,
            host_network: self.host_network_pods,
            profile: self.profile.max_pods.map(|pods| (self.profile.name.as_str(), pods)),
        }
    }
}
