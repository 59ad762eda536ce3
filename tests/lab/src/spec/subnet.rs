//! A subnet of a lab, and its routes.

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{Tags, ZONE};

/// A subnet. Its id is [`subnet_id`](crate::subnet_id) of its name.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct SubnetSpec {
    #[arg(id = "subnet")]
    pub name: String,
    pub cidr: Ipv4Net,
    #[arg(long, default_value = ZONE)]
    pub zone: String,
    /// Give it no IPv6 range, although the VPC has one
    #[arg(long)]
    pub ipv4_only: bool,
    #[command(flatten)]
    pub routes: SubnetRoutes,
    #[arg(skip)]
    pub tags: Tags,
}

/// How a subnet reaches the outside. By default it uses the main route table, which leads to an internet gateway.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
pub struct SubnetRoutes {
    /// Send its IPv4 traffic for the internet to a NAT gateway in this subnet
    #[arg(long, value_name = "SUBNET")]
    pub nat_gateway: Option<String>,
    /// Give it no route to the internet
    #[arg(long, conflicts_with = "nat_gateway")]
    pub isolated: bool,
    /// Give it gateway endpoints for S3 and DynamoDB
    #[arg(long)]
    pub endpoints: bool,
}

impl SubnetSpec {
    pub fn new(name: &str, cidr: &str) -> Self {
        let cidr = cidr.parse().expect("a subnet's range is written like 10.0.32.0/24");
        Self {
            name: name.into(),
            cidr,
            zone: ZONE.into(),
            ipv4_only: false,
            routes: SubnetRoutes::default(),
            tags: Tags::new(),
        }
    }

    /// `subnet` is the one that the gateway is in.
    #[must_use]
    pub fn nat_gateway_in(mut self, subnet: &str) -> Self {
        self.routes.nat_gateway = Some(subnet.into());
        self
    }

    #[must_use]
    pub fn endpoints(mut self) -> Self {
        self.routes.endpoints = true;
        self
    }

    #[must_use]
    pub fn zone(self, zone: &str) -> Self {
        Self { zone: zone.into(), ..self }
    }

    #[must_use]
    pub fn tag(mut self, key: &str, value: &str) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}
