//! The facts about an EC2 instance that address management depends on.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{EniId, Features, Mac, SubnetId};

/// This node's instance. The agent keeps a copy, so that it can restart without EC2.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: String,
    pub instance_type: String,
    pub region: String,
    pub zone: String,
    pub vpc_id: String,
    pub vpc_ranges: Vec<Ipv4Net>,
    pub primary: PrimaryEni,
    pub tags: BTreeMap<String, String>,
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "Ipv6Facts::is_empty")]
    pub ipv6: Ipv6Facts,
    /// The network cards apart from the default one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_cards: Vec<NetworkCard>,
    /// When it was last started, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launched_at: Option<u64>,
    /// Absent until EC2 has been asked by a release that reads them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub features: Option<Features>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkCard {
    pub index: u32,
    /// How many ENIs it takes.
    pub enis: u32,
}

/// What the primary ENI, its subnet and the VPC have of IPv6.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ipv6Facts {
    pub addresses: Vec<Ipv6Addr>,
    pub subnet_ranges: Vec<Ipv6Net>,
    pub vpc_ranges: Vec<Ipv6Net>,
}

impl Ipv6Facts {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Whether EKS's controller attaches a trunk ENI to this instance type.
pub fn takes_trunk(instance_type: &str, limits: &Limits) -> bool {
    let is_burstable = matches!(instance_type.as_bytes(), [b't', b'0'..=b'9', ..]);
    let is_exception = instance_type == "i4i.large" || instance_type.starts_with("u-6tb1.");
    limits.prefixes && !is_burstable && !is_exception
}

impl Instance {
    /// The VPC's ranges of both families.
    pub fn all_vpc_ranges(&self) -> Vec<IpNet> {
        let ipv6 = self.ipv6.vpc_ranges.iter().copied().map(IpNet::V6);
        self.vpc_ranges.iter().copied().map(IpNet::V4).chain(ipv6).collect()
    }

    /// The primary ENI's own addresses, of both families.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let ipv6 = self.ipv6.addresses.iter().copied().map(IpAddr::V6);
        [self.primary.address.into()].into_iter().chain(ipv6)
    }

    /// The instance as the pool of another network card sees it. That pool is shown the primary ENI
    /// too, to copy its security groups, and so gets a slot for it.
    pub fn on_card(&self, card: u32) -> Option<Self> {
        let enis = self.other_cards.iter().find(|other| other.index == card)?.enis;
        let limits = Limits { enis: enis + 1, network_card: card, ..self.limits };
        Some(Self { limits, ..self.clone() })
    }

    /// The cluster that its tags name, if they name exactly one.
    pub fn cluster(&self) -> Option<&str> {
        const NAMING: [&str; 4] = [
            "KubernetesCluster",
            "aws:eks:cluster-name",
            "eks:cluster-name",
            "eks:eks-cluster-name",
        ];
        let in_keys = self.tags.keys().filter_map(|key| key.strip_prefix("kubernetes.io/cluster/"));
        let in_values = NAMING.iter().filter_map(|&key| self.tags.get(key)).map(String::as_str);
        let mut names: BTreeSet<_> = in_keys.chain(in_values).collect();
        names.pop_first().filter(|name| names.is_empty() && !name.is_empty())
    }

    /// Whether it is known that Nitro encrypts its traffic with other such instances.
    pub fn encrypts(&self) -> bool {
        self.features.is_some_and(|it| it.encrypts)
    }

    pub fn can_have_trunk(&self) -> bool {
        takes_trunk(&self.instance_type, &self.limits)
    }

    /// Why its pods cannot have IPv6 addresses, if they cannot.
    pub fn obstacle_to_ipv6(&self) -> Option<String> {
        let Self { instance_type, primary: PrimaryEni { id, subnet_id, .. }, .. } = self;
        if !self.limits.prefixes {
            Some(format!(
                "a {instance_type} takes no prefixes; use a Nitro or bare-metal instance type"
            ))
        } else if self.ipv6.subnet_ranges.is_empty() {
            Some(format!("the subnet {subnet_id} has no IPv6 range; give it one"))
        } else if self.ipv6.addresses.is_empty() {
            Some(format!("the primary ENI {id} has no IPv6 address; have the subnet assign one"))
        } else {
            None
        }
    }
}

/// The ENI that the instance was launched with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrimaryEni {
    pub id: EniId,
    pub mac: Mac,
    pub address: Ipv4Addr,
    pub subnet_id: SubnetId,
    pub subnet: Ipv4Net,
}

/// What an instance type allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// ENIs on the default network card, the primary included.
    pub enis: u32,
    /// Addresses on one ENI, its own included.
    pub ips_per_eni: u32,
    /// The index of the default network card.
    pub network_card: u32,
    /// Whether ENIs take prefixes, which needs Nitro or bare metal.
    pub prefixes: bool,
    pub vcpus: u32,
    pub memory_mib: u64,
}

impl Limits {
    /// The secondary addresses or prefixes that one ENI takes.
    pub fn slots_per_eni(&self) -> u32 {
        self.ips_per_eni.saturating_sub(1)
    }
}
