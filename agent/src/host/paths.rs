//! The routes and rules that make the stack a correct path for every pod's packet.
//!
//! Whatever is forwarded and has no route of its own in the main table goes by podlane's table to
//! the primary ENI, with its path's MTU. [`super::uplink_routing`] makes the exceptions for the pods
//! on other ENIs.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_route::rule::RuleAttribute;
use podlane_abi::IpFamily;
use podlane_state::host::{OwnRule, PATHS, PODS, SUBNETS};

use super::{Host, Link, MAIN, Route, Rule, Snapshot, kernels_families};

/// aws-node numbers an ENI's table one above its device index.
const ENI_TABLES: std::ops::Range<u32> = 2..253;
/// Those of its branch ENIs, which are 100 plus the VLAN id.
pub const VLAN_TABLES: std::ops::Range<u32> = 101..221;

impl Host {
    /// Makes podlane's tables lead through the primary ENI to the ranges of the gateway's family, each
    /// with its MTU. `paths` yield to the main table's routes, and `subnets` do not. Forwarded packets
    /// are led to these tables only if `routes_forwarded`.
    pub async fn ensure_paths(
        &self,
        snapshot: &Snapshot,
        (primary, gateway): (&Link, IpAddr),
        [paths, subnets]: [&BTreeMap<IpNet, u16>; 2],
        routes_forwarded: bool,
    ) -> Result<()> {
        let family = IpFamily::of(gateway);
        for (table, mtus) in [(PATHS, paths), (SUBNETS, subnets)] {
            let via_vpc =
                Route { table, gateway: Some(gateway), ..Route::direct(gateway, primary.index) };
            for (&destination, &mtu) in mtus.iter().filter(|(range, _)| family.has(range.addr())) {
                let route = Route { destination, mtu: Some(mtu.into()), ..via_vpc };
                if !snapshot.routes.contains(&route) {
                    self.add_route(&route).await?;
                }
            }
            let is_outdated = |route: &Route| {
                (route.family(), route.table) == (family, table)
                    && !mtus.contains_key(&route.destination)
            };
            self.delete_routes(&snapshot.routes, is_outdated).await?;
        }
        let has_subnets = subnets.keys().any(|subnet| family.has(subnet.addr()));
        for own in OwnRule::ALL {
            let is_it = |rule: &Rule| rule.family() == family && own.is(rule);
            let is_needless = own == OwnRule::Subnets && !has_subnets;
            if is_needless || (own.is_for_forwarding() && !routes_forwarded) {
                self.delete_rules(&snapshot.rules, is_it).await?;
            } else if !snapshot.rules.iter().any(is_it) {
                self.add_rule(family, own).await?;
            }
        }
        Ok(())
    }

    /// Has the stack refuse packets for those addresses of the IPv6 prefixes that no pod has. It
    /// would otherwise send them back to the VPC.
    pub async fn ensure_prefixes(&self, snapshot: &Snapshot, prefixes: &[IpNet]) -> Result<()> {
        let refusal = |&destination: &IpNet| Route {
            table: PODS,
            destination,
            ..Route::direct(destination.addr(), 0)
        };
        let wanted: Vec<_> = prefixes.iter().map(refusal).collect();
        for route in wanted.iter().filter(|route| !snapshot.routes.contains(route)) {
            self.add_route(route).await?;
        }
        let is_outdated =
            |route: &Route| (route.table, route.link) == (PODS, 0) && !wanted.contains(route);
        self.delete_routes(&snapshot.routes, is_outdated).await
    }

    /// Deletes podlane's rules and its tables.
    pub async fn delete_paths(&self, snapshot: &Snapshot) -> Result<()> {
        self.delete_rules(&snapshot.rules, Rule::is_podlanes).await?;
        let routes = self.routes(kernels_families()).await?;
        self.delete_routes(&routes, Route::is_in_own_table).await
    }

    /// Deletes aws-node's rules for each pod and each ENI, and the tables that they lead to.
    pub async fn delete_aws_node_routing(&self, snapshot: &Snapshot) -> Result<()> {
        let is_one_address = |rule: &Rule, length| length == rule.family().pick(32, 128);
        let is_theirs =
            |rule: &Rule| match (rule.priority(), rule.table()) {
                (10, table) => VLAN_TABLES.contains(&table)
                    && rule.0.attributes.iter().any(
                        |it| matches!(it, RuleAttribute::Iifname(name) if name.starts_with("vlan")),
                    ),
                (512, MAIN) => is_one_address(rule, rule.0.header.dst_len),
                (1024, MAIN) => rule.0.attributes.contains(&RuleAttribute::FwMark(0x80)),
                (1536 | 32_765, table) => {
                    is_one_address(rule, rule.0.header.src_len)
                        && (ENI_TABLES.contains(&table) || card_of_table(table).is_some())
                }
                _ => false,
            };
        let theirs = snapshot.rules.iter().filter(|rule| is_theirs(rule));
        let tables: BTreeSet<_> =
            theirs.map(|rule| (rule.family(), rule.table())).filter(|it| it.1 != MAIN).collect();
        self.delete_rules(&snapshot.rules, is_theirs).await?;
        self.delete_routes(&snapshot.routes, |route| {
            tables.contains(&(route.family(), route.table))
        })
        .await
    }
}

/// The further network card that one of aws-node's routing tables is for.
pub fn card_of_table(table: u32) -> Option<u32> {
    (10_100..20_000).contains(&table).then(|| (table - 10_000) / 100)
}
