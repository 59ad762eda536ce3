//! What the simulated cloud holds, whatever the agents believe.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Netns, Pod, Tags};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub nodes: Vec<NodeStatus>,
    pub pods: Vec<Pod>,
    pub hosts: Vec<HostStatus>,
    pub subnets: Vec<SubnetStatus>,
    pub detached_enis: Vec<EniStatus>,
    pub branches: Vec<EniStatus>,
    /// Calls by action, the refused ones included.
    pub ec2_calls: BTreeMap<String, usize>,
    /// The addresses and prefixes that IMDS has listed to some node so far.
    pub listed_by_imds: BTreeSet<String>,
    /// How many calls a fault is holding now.
    pub stalled_calls: usize,
}

impl Status {
    /// Panics if there is no such node.
    pub fn node(&self, name: &str) -> &NodeStatus {
        self.nodes
            .iter()
            .find(|node| node.name == name)
            .unwrap_or_else(|| panic!("no node is named {name}"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub instance_id: String,
    pub instance_type: String,
    pub zone: String,
    pub netns: Netns,
    /// Its IPv4 address.
    pub primary_ip: IpAddr,
    pub ipv6: Option<IpAddr>,
    /// Its ENIs, ordered by network card and then by device index.
    pub enis: Vec<EniStatus>,
}

impl NodeStatus {
    /// Its own addresses.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [self.primary_ip].into_iter().chain(self.ipv6)
    }

    /// The secondary addresses of all its ENIs.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.enis.iter().flat_map(|eni| eni.addresses.iter().copied()).collect()
    }

    pub fn prefixes(&self) -> Vec<IpNet> {
        self.enis.iter().flat_map(|eni| eni.prefixes.iter().copied()).collect()
    }

    /// The ENI that has `address`, by itself or in a prefix.
    pub fn eni_of(&self, address: IpAddr) -> Option<&EniStatus> {
        self.enis.iter().find(|eni| {
            eni.primary_ip == address
                || eni.addresses.contains(&address)
                || eni
                    .prefixes
                    .iter()
                    .chain(&eni.ipv6_prefixes)
                    .any(|prefix| prefix.contains(&address))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EniStatus {
    pub id: String,
    /// This is absent while the ENI is detached.
    pub device_index: Option<usize>,
    pub network_card: Option<usize>,
    /// The name that its link got in the node, once it is plugged in.
    pub link: Option<String>,
    /// Only a branch has one.
    pub vlan: Option<u8>,
    pub mac: String,
    pub primary_ip: IpAddr,
    /// The secondary addresses.
    pub addresses: Vec<IpAddr>,
    pub prefixes: Vec<IpNet>,
    pub ipv6: Option<IpAddr>,
    pub ipv6_prefixes: Vec<IpNet>,
    pub subnet_id: String,
    pub security_groups: Vec<String>,
    pub interface_type: String,
    pub description: String,
    pub tags: Tags,
    pub delete_on_termination: bool,
    /// Its tracking timeouts and the options of its attachment, by the names of EC2's parameters.
    pub options: Tags,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub name: String,
    /// Its IPv4 address.
    pub ip: IpAddr,
    pub ipv6: Option<IpAddr>,
    pub netns: Netns,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubnetStatus {
    pub name: String,
    pub id: String,
    pub cidr: IpNet,
    pub ipv6: Option<IpNet>,
    pub free: usize,
    pub zone: String,
    /// The Elastic IP of the NAT gateway that its route table leads to.
    pub nat_address: Option<IpAddr>,
}

/// One request to EC2.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub action: String,
    /// The node that it came from.
    pub node: Option<String>,
    pub access_key: String,
    pub parameters: BTreeMap<String, String>,
    /// The error code of the answer, if it has been refused.
    pub error: Option<String>,
}

impl Call {
    /// Whether it asks for a change. A dry run does not.
    pub fn is_mutating(&self) -> bool {
        !self.action.starts_with("Describe") && !self.is_dry_run()
    }

    pub fn is_dry_run(&self) -> bool {
        self.parameters.get("DryRun").is_some_and(|value| value == "true")
    }
}
