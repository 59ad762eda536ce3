//! The routes and rules that make the stack a correct path for every pod's packet.
//!
//! Whatever is forwarded and has no route of its own in the main table goes by podlane's table to
//! the primary ENI, with its path's MTU. The egress program there moves it to the ENI that owns
//! its source address, so there is no rule for each pod and no table for each ENI.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use anyhow::Result;
use ipnet::Ipv4Net;
use netlink_packet_route::rule::RuleAttribute;

use super::{
    Host, Link, MAIN, Route, Rule, Snapshot,
    routes::{OWN_TABLES, PATHS, SUBNETS},
    rules::OwnRule,
};

/// aws-node numbers an ENI's table one above its device index.
const ENI_TABLES: std::ops::Range<u32> = 2..253;

impl Host {
    /// Makes podlane's tables lead through the primary ENI to some ranges, each with its MTU. `paths`
    /// yield to the main table's routes, and `subnets` do not. Forwarded packets are led to these
    /// tables only if `routes_forwarded`.
    pub async fn ensure_paths(
        &self,
        snapshot: &Snapshot,
        (primary, gateway): (&Link, Ipv4Addr),
        [paths, subnets]: [&BTreeMap<Ipv4Net, u16>; 2],
        routes_forwarded: bool,
    ) -> Result<()> {
        for (table, mtus) in [(PATHS, paths), (SUBNETS, subnets)] {
            let via_vpc =
                Route { table, gateway: Some(gateway), ..Route::direct(gateway, primary.index) };
            for (&destination, &mtu) in mtus {
                let route = Route { destination, mtu: Some(mtu.into()), ..via_vpc };
                if !snapshot.routes.contains(&route) {
                    self.add_route(&route).await?;
                }
            }
            let is_outdated =
                |route: &Route| route.table == table && !mtus.contains_key(&route.destination);
            self.delete_routes(&snapshot.routes, is_outdated).await?;
        }
        for own in OwnRule::ALL {
            let is_needless = own == OwnRule::Subnets && subnets.is_empty();
            if is_needless || (own.is_for_forwarding() && !routes_forwarded) {
                self.delete_rules(&snapshot.rules, |rule| own.is(rule)).await?;
            } else if !snapshot.rules.iter().any(|rule| own.is(rule)) {
                self.add_rule(own).await?;
            }
        }
        Ok(())
    }

    /// Undoes [`Self::ensure_paths`].
    pub async fn delete_paths(&self, snapshot: &Snapshot) -> Result<()> {
        self.delete_rules(&snapshot.rules, Rule::is_podlanes).await?;
        self.delete_routes(&self.routes().await?, |route| OWN_TABLES.contains(&route.table)).await
    }

    /// Deletes aws-node's rules for each pod and each ENI, and the tables that they lead to.
    pub async fn delete_aws_node_routing(&self, snapshot: &Snapshot) -> Result<()> {
        let is_theirs = |rule: &Rule| match (rule.priority(), rule.table()) {
            (512, MAIN) => rule.0.header.dst_len == 32,
            (1024, MAIN) => rule.0.attributes.contains(&RuleAttribute::FwMark(0x80)),
            (1536 | 32_765, table) => rule.0.header.src_len == 32 && ENI_TABLES.contains(&table),
            _ => false,
        };
        let theirs = snapshot.rules.iter().filter(|rule| is_theirs(rule));
        let tables: BTreeSet<_> = theirs.map(Rule::table).filter(|&table| table != MAIN).collect();
        self.delete_rules(&snapshot.rules, is_theirs).await?;
        self.delete_routes(&snapshot.routes, |route| tables.contains(&route.table)).await
    }
}

impl Snapshot {
    /// Whether podlane's default route is in place, and the rules that every node has.
    pub fn has_paths(&self) -> bool {
        let mut needed = OwnRule::ALL.into_iter().filter(|own| !own.is_for_forwarding());
        needed.all(|own| self.rules.iter().any(|rule| own.is(rule)))
            && self
                .routes
                .iter()
                .any(|route| (route.table, route.destination) == (PATHS, Ipv4Net::default()))
    }
}
