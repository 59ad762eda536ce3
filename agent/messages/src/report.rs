//! The agent's state as the operator's commands get it. Scripts read this: fields are only added.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;
use podlane_cni_types::protocol::HostPort;
use podlane_ipam::{
    Api, EniId, EniSummary, Housekeeping, Instance, Mac, NetworkName, SecurityGroupId, Subnets,
    Summary, Trunk,
};
use podlane_settings::{EnforcingMode, IpFamilies, PolicyMode, ServiceMode};
use serde::{Deserialize, Serialize};

use crate::workload::Workload;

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
    /// Its room is that for ordinary pods.
    pub pool: Summary,
    /// The further room that is kept for DaemonSets and critical pods.
    #[serde(default)]
    pub kept_addresses: u32,
    /// The limit on the agent's memory, if it is known.
    #[serde(default)]
    pub memory_limit_bytes: Option<u64>,
    /// The pools of the further network cards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<CardReport>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<NetworkReport>,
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

impl NodeReport {
    /// The ordinary pool, and those of the networks.
    pub fn pools(&self) -> impl Iterator<Item = &Summary> {
        [&self.pool].into_iter().chain(self.networks.iter().filter_map(|it| it.pool.as_ref()))
    }

    /// The ENIs of [`Self::pools`].
    pub fn enis(&self) -> impl Iterator<Item = &EniSummary> {
        self.pools().flat_map(|pool| &pool.enis)
    }

    pub fn eni_of(&self, pod: &PodReport) -> Option<&EniSummary> {
        self.enis().find(|eni| pod.eni.as_ref() == Some(&eni.id))
    }
}

/// Whether a new pod of the same namespace would get the same network, subnets and security groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    #[default]
    Current,
    Outdated,
    /// That depends on the namespace's labels, which are not known.
    Unknown,
}

impl Placement {
    #[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
    fn is_current(&self) -> bool {
        *self == Self::Current
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NetworkReport {
    pub name: NetworkName,
    /// Absent if it has left the settings.
    pub subnets: Option<Subnets>,
    /// Absent while it has nothing on the node.
    pub pool: Option<Summary>,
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
#[expect(clippy::struct_excessive_bools, reason = "each is a field of the JSON")]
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
    /// The node's pods that run a tool which reads conntrack, and that tool.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conntrack_readers: BTreeMap<String, String>,
    /// Whether the metrics include OpenCost's series.
    #[serde(default)]
    pub open_cost_metrics: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodReport {
    /// `namespace/name`, or outside Kubernetes the container's id.
    pub pod: String,
    /// Absent unless the API server has described the pod.
    #[serde(flatten)]
    pub workload: Option<Workload>,
    /// The first of `addresses`.
    pub address: IpAddr,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub egress_address: Option<IpAddr>,
    pub eni: Option<EniId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<BranchReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkName>,
    #[serde(default, skip_serializing_if = "Placement::is_current")]
    pub placement: Placement,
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

/// A problem that stands now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// The reason of its Event. It is text, because a later agent knows more problems.
    pub reason: String,
    pub message: String,
}

/// The mode of network policy that is in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub mode: PolicyMode,
    /// The settings name none.
    pub is_default: bool,
}

impl Mode {
    /// For a node that has no cluster.
    pub const WITHOUT_CLUSTER: Self = Self { mode: PolicyMode::Off, is_default: true };

    pub fn of(setting: Option<PolicyMode>) -> Self {
        Self { mode: setting.unwrap_or(PolicyMode::Enforce), is_default: setting.is_none() }
    }
}

/// How the watches of one kind are doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchReport {
    pub kind: String,
    pub current: bool,
    /// For how long the one that has been behind longest has been, and why.
    pub behind_seconds: Option<u64>,
    pub cause: Option<String>,
}

/// The Service that a frontend belongs to. A NodePort has the unspecified address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceName {
    pub address: IpAddr,
    pub port: u16,
    pub protocol: u8,
    pub name: String,
}

/// How often one EC2 action was called. Each page of a description is a call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub calls: u64,
    /// Calls that failed, the throttled ones included.
    pub errors: u64,
    pub throttled: u64,
}

/// How the programs are attached to links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mechanism {
    Tcx,
    ClassicTc,
}

impl fmt::Display for BranchReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "VLAN {}, {}", self.vlan, self.mode.as_str())?;
        self.security_groups.iter().try_for_each(|group| write!(formatter, ", {group}"))
    }
}

impl PodReport {
    /// Its addresses, the egress one included.
    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().copied().chain(self.egress_address)
    }
}
