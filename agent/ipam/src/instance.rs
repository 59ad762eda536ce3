//! The facts about an EC2 instance that address management depends on.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{EniId, Mac, SubnetId};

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
