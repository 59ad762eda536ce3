//! The agent's state as the operator's commands get it. Scripts read this: fields are only added.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;
use podlane_cni::protocol::HostPort;
use podlane_ipam::{Api, EniId, Housekeeping, Instance, Mac, Millis, SecurityGroupId, Summary};
use serde::{Deserialize, Serialize};

use crate::{
    cloud::Counts,
    cluster::{MaxPods, watch::WatchReport},
    datapath::Mechanism,
    notices::Warning,
    pod::Branch,
    policy::Mode,
    services::ServiceName,
    settings::{EnforcingMode, IpFamilies, ServiceMode},
    state::{Inventory, Trunk},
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
    /// Absent if the agent is down.
    #[serde(default)]
    pub policy: Option<Mode>,
    /// Whether changes of each watched kind reach the node.
    #[serde(default)]
    pub watches: Vec<WatchReport>,
    #[serde(default)]
    pub ip_family: IpFamilies,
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
    /// The pools of the further network cards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<CardReport>,
    /// The mode of new pods' security groups. Absent if pods can have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_security_groups: Option<EnforcingMode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trunk: Option<Trunk>,
    pub waiting_pods: u32,
    pub host_network_pods: u32,
    pub kubelet_max_pods: Option<u32>,
    pub datapath: DatapathReport,
    pub service_ranges: Vec<IpNet>,
    pub housekeeping: Housekeeping,
    pub ec2_calls: BTreeMap<Api, Counts>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardReport {
    pub card: u32,
    pub pool: Summary,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchReport {
    pub vlan: u8,
    pub mac: Mac,
    pub mode: EnforcingMode,
    /// Empty until EC2 has described the branch.
    pub security_groups: Vec<SecurityGroupId>,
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
    /// Whether pods get an egress address.
    #[serde(default)]
    pub other_family_egress: bool,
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
    /// The first of `addresses`.
    pub address: IpAddr,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub egress_address: Option<IpAddr>,
    pub eni: Option<EniId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<BranchReport>,
    /// Absent on the default one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_card: Option<u32>,
    pub link: String,
    pub container_id: String,
    pub ifname: String,
    pub host_ports: Vec<HostPort>,
    pub shaped: bool,
    /// aws-node set it up.
    pub inherited: bool,
    pub age_seconds: u64,
}

impl fmt::Display for BranchReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "VLAN {}, {}", self.vlan, self.mode.as_str())?;
        self.security_groups.iter().try_for_each(|group| write!(formatter, ", {group}"))
    }
}

impl PodReport {
    /// A row for each interface, in the order of their addresses.
    pub fn list(inventory: &Inventory, now: Millis) -> Vec<Self> {
        let branch = |branch: &Branch| BranchReport {
            vlan: branch.vlan,
            mac: branch.mac,
            mode: if branch.is_strict { EnforcingMode::Strict } else { EnforcingMode::Standard },
            security_groups: branch
                .eni
                .as_ref()
                .and_then(|eni| inventory.trunking.groups.get(eni))
                .cloned()
                .unwrap_or_default(),
        };
        let rows = inventory.pods().interfaces().map(|(pod, interface)| Self {
            pod: pod.to_string(),
            address: interface.addresses.first,
            addresses: interface.addresses.own().collect(),
            egress_address: interface.addresses.egress(),
            eni: inventory.eni_id(interface).cloned(),
            branch: interface.carrier.branch().map(branch),
            network_card: interface.carrier.card(),
            link: interface.veth.link.clone(),
            container_id: interface.key.container_id.clone(),
            ifname: interface.key.interface.clone(),
            host_ports: interface.veth.host_ports.clone(),
            shaped: interface.veth.shaped,
            inherited: interface.is_inherited(),
            age_seconds: now.saturating_sub(interface.since) / 1000,
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| row.address);
        rows
    }

    /// Its addresses, the egress one included. An earlier release's agent lists only the first.
    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        [self.address].into_iter().chain(self.addresses.get(1).copied()).chain(self.egress_address)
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
