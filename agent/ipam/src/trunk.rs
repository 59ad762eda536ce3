//! The trunk ENI, which carries the branch ENIs of pods that have security groups.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{EniId, EniKind, EniView, Mac, SubnetId};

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
            enis.iter().find(|eni| eni.kind == EniKind::Trunk)?.clone();
        Some(Self { id, mac, address, subnet_id, subnet })
    }
}
