//! What is known of the trunk ENI, and of the branches on it.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use podlane_ipam::{EniId, EniView, Mac, SecurityGroupId, SubnetId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trunk {
    pub id: EniId,
    pub mac: Mac,
    pub address: Ipv4Addr,
    pub subnet_id: SubnetId,
    pub subnet: Ipv4Net,
}

impl Trunk {
    pub fn among(enis: &[EniView]) -> Option<Self> {
        let EniView { id, mac, address, subnet_id, subnet, .. } =
            enis.iter().find(|eni| eni.is_trunk)?.clone();
        Some(Self { id, mac, address, subnet_id, subnet })
    }
}

#[derive(Default)]
pub struct Trunking {
    pub trunk: Option<Trunk>,
    /// EC2 has been asked about the trunk since the agent started.
    pub is_described: bool,
    /// The trunk's link can carry traffic.
    pub is_ready: bool,
    /// The security groups of the branches that EC2 has described.
    pub groups: BTreeMap<EniId, Vec<SecurityGroupId>>,
}
