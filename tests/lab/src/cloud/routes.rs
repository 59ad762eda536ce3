//! NAT gateways, and the services that gateway endpoints lead to.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};

use super::{Cloud, resource_id, subnet_id};
use crate::SubnetSpec;

/// Each service's name, and the range of its prefix list.
pub const GATEWAY_SERVICES: [(&str, &str); 2] =
    [("s3", "203.0.113.224/28"), ("dynamodb", "203.0.113.240/28")];

pub struct NatGateway {
    pub id: String,
    /// Its Elastic IP.
    pub address: Ipv4Addr,
}

impl Cloud {
    /// Makes the gateway that a subnet's routes name, unless it is there.
    pub(super) fn add_nat_gateway_for(&mut self, subnet: &SubnetSpec) -> Result<()> {
        let Some(home) = &subnet.routes.nat_gateway else { return Ok(()) };
        ensure!(self.subnets.contains_key(&subnet_id(home)), "no subnet is named {home}");
        let address = Ipv4Addr::new(198, 51, 100, u8::try_from(self.nat_gateways.len() + 1)?);
        self.nat_gateways
            .entry(home.clone())
            .or_insert(NatGateway { id: resource_id("nat", home), address });
        Ok(())
    }

    pub fn nat_gateway_of(&self, subnet: &super::Subnet) -> Option<&NatGateway> {
        self.nat_gateways.get(subnet.routes.nat_gateway.as_ref()?)
    }
}
