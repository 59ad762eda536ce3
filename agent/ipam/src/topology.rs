//! The VPC's subnets and routes, as far as they decide what traffic costs and where it leaves.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Api, Millis};

/// The agent keeps a copy, so that a restart calls nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// By their ids, as are the gateways and the lists.
    pub subnets: BTreeMap<String, VpcSubnet>,
    pub route_tables: Vec<RouteTable>,
    /// The subnet of each NAT gateway. A regional one has none.
    pub nat_gateways: BTreeMap<String, Option<String>>,
    /// The addresses that each NAT gateway sends from.
    pub nat_addresses: BTreeMap<String, Vec<IpAddr>>,
    /// AWS's own prefix lists for S3 and DynamoDB.
    pub prefix_lists: BTreeMap<String, PrefixList>,
    /// The calls that have never succeeded, with the last failure of each.
    pub failures: BTreeMap<Api, String>,
    /// When EC2 has last answered or denied every call.
    pub read_at: Option<Millis>,
    /// The same for the prefix lists, which change less often.
    pub prefix_lists_read_at: Option<Millis>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VpcSubnet {
    pub zone: String,
    /// In a shared VPC, one zone has different names in different accounts.
    pub zone_id: String,
    pub ranges: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteTable {
    /// It serves the subnets that no table names.
    pub is_main: bool,
    pub subnets: Vec<String>,
    pub routes: Vec<VpcRoute>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VpcRoute {
    /// A range, or the id of a prefix list.
    pub destination: String,
    pub gateway: Gateway,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gateway {
    Nat(String),
    /// A peering connection, a transit gateway, a VPN's gateway or a core network.
    Private,
    /// An internet gateway, which carries IPv4 only for an address that has a public twin.
    Internet,
    /// Its target has been deleted.
    Blackhole,
    /// A gateway endpoint, an egress-only gateway, or an appliance.
    Other,
}

/// What the VPC does with a packet that a pod sends out of it from its own address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A NAT gateway gives it one of these addresses.
    Nat { id: String, addresses: Vec<IpAddr> },
    /// It keeps its source, as far as the routes tell.
    Routed,
    /// The subnet has this, and so no way out.
    None(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixList {
    pub service: GatewayService,
    pub ranges: Vec<IpNet>,
}

/// The services that have gateway endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayService {
    S3,
    Dynamodb,
}

const MINUTE: Millis = 60_000;

impl Topology {
    pub const LIFETIME: Millis = 90 * MINUTE;
    pub const PREFIX_LIST_LIFETIME: Millis = 24 * 60 * MINUTE;

    /// How long to wait before the next reading, after so many have failed in a row. `random` spreads the nodes
    /// of a fleet. The pauses are long, so that these calls leave a throttled account to those that pods wait for.
    pub fn pause(&self, failures: u32, now: Millis, random: u64) -> Millis {
        let least = match (failures, self.read_at) {
            (0, None) => return 0,
            (0, Some(at)) => (at + Self::LIFETIME).saturating_sub(now),
            _ => (MINUTE << (failures - 1).min(7)).min(Self::LIFETIME),
        };
        least + random % (least / 2 + 1)
    }

    /// The table that routes what leaves a subnet.
    pub fn route_table_of(&self, subnet: &str) -> Option<&RouteTable> {
        let tables = || self.route_tables.iter();
        let own = tables().find(|table| table.subnets.iter().any(|it| it == subnet));
        own.or_else(|| tables().find(|table| table.is_main))
    }

    /// `None` if the subnet's routes are not known.
    pub fn exit(&self, subnet: &str, server: IpAddr) -> Option<Exit> {
        let with_length = |route: &VpcRoute| {
            let listed = self
                .prefix_lists
                .get(&route.destination)
                .into_iter()
                .flat_map(|it| it.ranges.iter().copied());
            let ranges = listed.chain(route.destination.parse::<IpNet>());
            let length = ranges
                .filter(|range| range.contains(&server))
                .map(|range| range.prefix_len())
                .max()?;
            Some((length, route.gateway.clone()))
        };
        let narrowest = self
            .route_table_of(subnet)?
            .routes
            .iter()
            .filter_map(with_length)
            .max_by_key(|it| it.0);
        Some(match narrowest.map(|it| it.1) {
            None => Exit::None("no route out of the VPC"),
            Some(Gateway::Blackhole) => Exit::None("a route whose target has been deleted"),
            Some(Gateway::Internet) if server.is_ipv4() => Exit::None(
                "a route to an internet gateway, which takes nothing from a private address",
            ),
            Some(Gateway::Nat(id)) => Exit::Nat {
                addresses: self.nat_addresses.get(&id).cloned().unwrap_or_default(),
                id,
            },
            Some(_) => Exit::Routed,
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = &VpcRoute> {
        self.route_tables.iter().flat_map(|table| &table.routes)
    }

    pub fn zone_of(&self, address: IpAddr) -> Option<&str> {
        let has_it = |subnet: &&VpcSubnet| subnet.ranges.iter().any(|it| it.contains(&address));
        self.subnets.values().find(has_it).map(|subnet| subnet.zone.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_knows_nothing_reads_at_once() {
        let (new, read) =
            (Topology::default(), Topology { read_at: Some(0), ..Topology::default() });
        assert_eq!(new.pause(0, 5, 7), 0);
        assert_eq!(read.pause(0, MINUTE, 0), 89 * MINUTE);
        assert_eq!([1, 2, 99].map(|failures| new.pause(failures, 0, 0) / MINUTE), [1, 2, 90]);
    }
}
