//! How a node runs its pool: as people write it, and resolved.

use std::{collections::BTreeMap, fmt, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ConnectionTracking, EnaExpress, EniOptions, Limits, Millis, Network, NetworkName, SECOND,
    SecurityGroupId, SubnetId, capacity::Mode, tags,
};

/// One layer of pool settings. What is left out comes from the layer below.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolSettings {
    /// Size the pool by recent demand, even if a lower layer sets a warm target.
    pub adaptive: Option<bool>,
    /// Free addresses to keep. Overrides `warmEnis` and `warmPrefixes`.
    pub warm_ips: Option<u16>,
    /// Whole ENIs' worth of free addresses to keep, without prefix delegation.
    pub warm_enis: Option<u16>,
    /// Whole prefixes' worth of free addresses to keep, with prefix delegation.
    pub warm_prefixes: Option<u16>,
    /// The fewest addresses to hold, used or not.
    pub minimum_ips: Option<u16>,
    /// The most addresses to hold, used or not.
    pub max_ips: Option<u32>,
    /// The most ENIs to have attached, the primary included.
    pub max_enis: Option<NonZeroU32>,
    /// Take /28 prefixes instead of single addresses.
    pub prefix_delegation: Option<bool>,
    /// Take the pods' subnet and security groups from the node's ENIConfig.
    pub custom_networking: Option<bool>,
    /// Let new ENIs use subnets tagged `kubernetes.io/role/cni`. On by default.
    pub subnet_discovery: Option<bool>,
    /// Subnets for pods; those in the node's zone are used. The primary ENI then carries no pods.
    pub subnets: Option<Vec<SubnetId>>,
    /// Security groups for pods' ENIs. The primary ENI then carries no pods.
    pub security_groups: Option<Vec<SecurityGroupId>>,
    /// Networks for each of which the node holds an ENI even while it has none of their pods.
    pub reserved_networks: Option<Vec<NetworkName>>,
    /// For every ENI that carries pods, where the instance type has it. Default: as the primary ENI has it.
    pub ena_express: Option<EnaExpress>,
    /// The queues of each ENI that is attached from now on, where the instance type lets one choose.
    pub ena_queues: Option<NonZeroU32>,
    /// For every ENI that carries pods. Default: as the primary ENI has it.
    pub connection_tracking: Option<ConnectionTracking>,
}

impl PoolSettings {
    /// These settings on top of `lower`. The warm targets and the minimum go together, so that
    /// `warmIps: 0` means none, whatever the lower layer asks for.
    #[must_use]
    pub fn over(&self, lower: &Self) -> Self {
        let sets_target = self.adaptive == Some(true)
            || self.warm_ips.or(self.warm_enis).or(self.warm_prefixes).is_some();
        let target = if sets_target { self } else { lower };
        Self {
            adaptive: target.adaptive,
            warm_ips: target.warm_ips,
            warm_enis: target.warm_enis,
            warm_prefixes: target.warm_prefixes,
            minimum_ips: self.minimum_ips.or(target.minimum_ips),
            max_ips: self.max_ips.or(lower.max_ips),
            max_enis: self.max_enis.or(lower.max_enis),
            prefix_delegation: self.prefix_delegation.or(lower.prefix_delegation),
            custom_networking: self.custom_networking.or(lower.custom_networking),
            subnet_discovery: self.subnet_discovery.or(lower.subnet_discovery),
            subnets: self.subnets.clone().or_else(|| lower.subnets.clone()),
            security_groups: self.security_groups.clone().or_else(|| lower.security_groups.clone()),
            reserved_networks: self
                .reserved_networks
                .clone()
                .or_else(|| lower.reserved_networks.clone()),
            ena_express: self.ena_express.or(lower.ena_express),
            ena_queues: self.ena_queues.or(lower.ena_queues),
            connection_tracking: self.connection_tracking.or(lower.connection_tracking),
        }
    }

    /// The part of these settings that decides capacity.
    pub fn mode(&self) -> Mode {
        Mode {
            prefix_delegation: self.prefix_delegation == Some(true),
            custom_networking: self.custom_networking == Some(true)
                || self.subnets.iter().flatten().next().is_some()
                || self.security_groups.iter().flatten().next().is_some(),
            max_enis: self.max_enis.map(NonZeroU32::get),
            reserved_enis: 0,
            max_ips: self.max_ips,
        }
    }

    pub(crate) fn target(&self, limits: &Limits) -> Target {
        let coarse = if self.mode().uses_prefixes(limits) {
            self.warm_prefixes.map(|n| Target::WarmPrefixes(n.into()))
        } else {
            self.warm_enis.map(|n| Target::WarmEnis(n.into()))
        };
        self.warm_ips.map(|n| Target::WarmIps(n.into())).or(coarse).unwrap_or_default()
    }
}

/// How many free addresses a pool keeps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[default]
    Adaptive,
    WarmIps(u32),
    WarmEnis(u32),
    WarmPrefixes(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Adaptive => f.write_str("adaptive"),
            Self::WarmIps(n) => write!(f, "warmIps: {n}"),
            Self::WarmEnis(n) => write!(f, "warmEnis: {n}"),
            Self::WarmPrefixes(n) => write!(f, "warmPrefixes: {n}"),
        }
    }
}

/// Where pods' addresses come from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// The node's own subnet and, with discovery, tagged ones.
    Node { discovery: bool },
    /// Secondary ENIs only. An empty list stands for the primary ENI's subnet or groups.
    Custom { subnets: Vec<SubnetId>, security_groups: Vec<SecurityGroupId> },
    /// Custom networking is on, but the node's ENIConfig is not known.
    AwaitingEniConfig,
    /// The ENIs that are tagged with this network's name.
    Network { network: Network, is_reserved: bool, ipv6: Ipv6Use },
}

/// Whether a network's pods get IPv6 addresses. Each of its ENIs then has a prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ipv6Use {
    None,
    BesideIpv4,
    Alone,
}

/// The settings that are the same for every profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Housekeeping {
    /// How long an address rests between two pods.
    pub cooldown: Millis,
    pub cluster_name: Option<String>,
    /// The cluster that the instance's tags name. It tags new ENIs and widens the sweep, if no name is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_cluster: Option<String>,
    pub eni_tags: BTreeMap<String, String>,
    /// Delete ENIs that other instances of the cluster have left behind.
    pub sweep_cluster: bool,
    /// Put pods on attached ENIs that nobody has tagged.
    pub use_untagged_enis: bool,
    /// If false, the pool is whatever others have attached, and nothing in EC2 is changed.
    pub provisions: bool,
}

impl Housekeeping {
    pub fn cluster(&self) -> Option<&String> {
        self.cluster_name.as_ref().or(self.found_cluster.as_ref())
    }

    /// The tags of an ENI, apart from its creation time.
    pub fn tags_for(&self, instance_id: &str) -> BTreeMap<String, String> {
        let mut tags = self.eni_tags.clone();
        tags.insert(tags::INSTANCE.to_owned(), instance_id.to_owned());
        if let Some(name) = self.cluster() {
            tags.insert(tags::CLUSTER.to_owned(), name.clone());
            // EC2 allows 50 tags, and the creation time is still to come.
            if tags.len() < 49 {
                tags.entry(tags::OWNER.0.to_owned()).or_insert_with(|| tags::OWNER.1.to_owned());
            }
        }
        tags
    }

    /// Whether ENIs that exist already are tagged too. The instance's tag alone is not worth a call.
    pub fn tags_existing_enis(&self) -> bool {
        self.provisions && (self.cluster_name.is_some() || !self.eni_tags.is_empty())
    }
}

impl Default for Housekeeping {
    fn default() -> Self {
        Self {
            cooldown: 30 * SECOND,
            cluster_name: None,
            found_cluster: None,
            eni_tags: BTreeMap::new(),
            sweep_cluster: true,
            use_untagged_enis: false,
            provisions: true,
        }
    }
}

/// Everything that the planner needs to know of the settings, resolved for one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub target: Target,
    pub minimum_ips: u32,
    pub max_ips: Option<u32>,
    pub max_enis: Option<u32>,
    /// Counts hostNetwork pods too.
    pub max_pods: Option<u32>,
    pub prefix_delegation: bool,
    pub placement: Placement,
    pub housekeeping: Housekeeping,
    pub networks: Vec<Network>,
    pub reserved_networks: Vec<NetworkName>,
    pub eni_options: EniOptions,
    /// A node on which Nitro does not encrypt takes no pod.
    pub requires_encryption: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            target: Target::Adaptive,
            minimum_ips: 0,
            max_ips: None,
            max_enis: None,
            max_pods: None,
            prefix_delegation: false,
            placement: Placement::Node { discovery: true },
            housekeeping: Housekeeping::default(),
            networks: Vec::new(),
            reserved_networks: Vec::new(),
            eni_options: EniOptions::default(),
            requires_encryption: false,
        }
    }
}

impl Policy {
    /// The part of the policy that decides capacity.
    pub fn mode(&self) -> Mode {
        Mode {
            prefix_delegation: self.prefix_delegation,
            custom_networking: !matches!(self.placement, Placement::Node { .. }),
            max_enis: self.max_enis,
            reserved_enis: 0,
            max_ips: self.max_ips,
        }
    }

    /// The policy for a further network card, which holds only what pods ask for, and no pod on the
    /// primary ENI.
    #[must_use]
    pub fn for_other_card(&self) -> Self {
        let placement = match &self.placement {
            Placement::Node { .. } => {
                Placement::Custom { subnets: vec![], security_groups: vec![] }
            }
            other => other.clone(),
        };
        Self {
            target: Target::WarmIps(0),
            prefix_delegation: self.prefix_delegation,
            placement,
            housekeeping: self.housekeeping.clone(),
            eni_options: self.eni_options,
            ..Self::default()
        }
    }

    /// The policy for a network's pool. The limits on ENIs and on pods are the whole node's.
    #[must_use]
    pub fn for_network(&self, name: NetworkName, ipv6: Ipv6Use) -> Self {
        let known = self.networks.iter().find(|it| it.name == name).cloned();
        let is_reserved = known.is_some() && self.reserved_networks.contains(&name);
        Self {
            max_enis: self.max_enis,
            max_pods: self.max_pods,
            prefix_delegation: self.prefix_delegation,
            placement: Placement::Network {
                network: known.unwrap_or_else(|| Network::removed(name)),
                is_reserved,
                ipv6,
            },
            housekeeping: Housekeeping { use_untagged_enis: false, ..self.housekeeping.clone() },
            eni_options: self.eni_options,
            ..Self::default()
        }
    }

    /// How long an ADD may wait for an address.
    pub fn add_deadline(&self) -> Millis {
        self.housekeeping.cooldown + 15 * SECOND
    }
}
