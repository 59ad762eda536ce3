//! The routes and rules that make the stack a correct path for every pod's packet.
//!
//! Whatever is forwarded and has no route of its own in the main table goes by podlane's table to
//! the primary ENI, with its path's MTU. The egress program there moves it to the ENI that owns
//! its source address, so there is no rule for each pod and no table for each ENI.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::Ipv4Net;
use netlink_packet_route::{
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use rtnetlink::{IpVersion, RouteMessageBuilder};

use super::{Host, Link, Snapshot};

const MAIN: u32 = 254;
const OURS: u32 = 7060;
/// aws-node numbers an ENI's table one above its device index.
const ENI_TABLES: std::ops::Range<u32> = 2..253;

struct Rule {
    priority: u32,
    table: u32,
    is_for_forwarding: bool,
}

/// The first two come just before the main table's own rule. The last is for the node itself,
/// after a flap of the primary ENI has cost it its default route.
const RULES: [Rule; 3] = [
    Rule { priority: 32_700, table: MAIN, is_for_forwarding: true },
    Rule { priority: 32_701, table: OURS, is_for_forwarding: true },
    Rule { priority: 32_800, table: OURS, is_for_forwarding: false },
];

impl Rule {
    fn is(&self, message: &RuleMessage) -> bool {
        priority_and_table(message) == (self.priority, self.table)
    }
}

fn priority_and_table(rule: &RuleMessage) -> (u32, u32) {
    rule.attributes.iter().fold((0, 0), |(priority, table), attribute| match *attribute {
        RuleAttribute::Priority(priority) => (priority, table),
        RuleAttribute::Table(table) => (priority, table),
        _ => (priority, table),
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub table: u32,
    pub destination: Ipv4Net,
    pub link: u32,
    pub gateway: Option<Ipv4Addr>,
    pub mtu: Option<u32>,
    /// The address that the node's own connections come from.
    pub source: Option<Ipv4Addr>,
}

impl Route {
    /// To one address at the other end of a link.
    pub fn direct(address: Ipv4Addr, link: u32) -> Self {
        Self {
            table: MAIN,
            destination: address.into(),
            link,
            gateway: None,
            mtu: None,
            source: None,
        }
    }

    /// Whether it is [`Self::direct`] through this link, whatever its source.
    pub fn is_direct(&self, link: u32) -> bool {
        Self { source: None, ..*self } == Self::direct(self.destination.addr(), link)
    }

    fn parse(message: &RouteMessage) -> Option<Self> {
        let mut route = Self::direct(Ipv4Addr::UNSPECIFIED, 0);
        let mut network = Ipv4Addr::UNSPECIFIED;
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Oif(link) => route.link = *link,
                RouteAttribute::Destination(RouteAddress::Inet(address)) => network = *address,
                RouteAttribute::Gateway(RouteAddress::Inet(address)) => {
                    route.gateway = Some(*address);
                }
                RouteAttribute::PrefSource(RouteAddress::Inet(address)) => {
                    route.source = Some(*address);
                }
                RouteAttribute::Metrics(metrics) => {
                    route.mtu = metrics.iter().find_map(|metric| {
                        if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None }
                    });
                }
                _ => {}
            }
        }
        route.destination = Ipv4Net::new(network, message.header.destination_prefix_length).ok()?;
        Some(route)
    }

    /// The protocol is `kernel`, which systemd-networkd leaves alone.
    fn message(&self) -> RouteMessage {
        let builder = RouteMessageBuilder::<Ipv4Addr>::new()
            .table_id(self.table)
            .protocol(RouteProtocol::Kernel)
            .destination_prefix(self.destination.network(), self.destination.prefix_len())
            .output_interface(self.link);
        let mut message = match self.gateway {
            Some(gateway) if self.table == OURS => builder.gateway(gateway).onlink(),
            Some(gateway) => builder.gateway(gateway),
            None => builder.scope(RouteScope::Link),
        }
        .build();
        message
            .attributes
            .extend(self.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])));
        let source = self.source.map(RouteAddress::Inet);
        message.attributes.extend(source.map(RouteAttribute::PrefSource));
        message
    }
}

impl Host {
    pub(super) async fn routes(&self) -> Result<BTreeSet<Route>> {
        let messages = self.0.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build()).execute();
        let routes =
            messages.try_filter_map(|message| std::future::ready(Ok(Route::parse(&message))));
        routes.try_collect().await.context("cannot list routes")
    }

    pub(super) async fn add_route(&self, route: &Route) -> Result<()> {
        let request = self.0.route().add(route.message()).replace();
        request
            .execute()
            .await
            .with_context(|| format!("cannot add a route to {}", route.destination))
    }

    /// Makes podlane's table lead to each range in `mtus` through the primary ENI, and the rules lead to it.
    pub async fn ensure_paths(
        &self,
        snapshot: &Snapshot,
        primary: &Link,
        gateway: Ipv4Addr,
        mtus: &BTreeMap<Ipv4Net, u16>,
    ) -> Result<()> {
        for (&destination, &mtu) in mtus {
            let route = Route {
                table: OURS,
                destination,
                link: primary.index,
                gateway: Some(gateway),
                mtu: Some(mtu.into()),
                source: None,
            };
            if !snapshot.routes.contains(&route) {
                self.add_route(&route).await?;
            }
        }
        self.delete_routes(snapshot, |route| {
            route.table == OURS && !mtus.contains_key(&route.destination)
        })
        .await?;
        let present = self.rules().await?;
        for rule in RULES.iter().filter(|rule| !present.iter().any(|message| rule.is(message))) {
            self.add_rule(rule).await?;
        }
        Ok(())
    }

    /// Undoes [`Self::ensure_paths`].
    pub async fn delete_paths(&self, snapshot: &Snapshot) -> Result<()> {
        self.delete_rules(|message| RULES.iter().any(|rule| rule.is(message))).await?;
        self.delete_routes(snapshot, |route| route.table == OURS).await
    }

    /// Deletes aws-node's rules for each pod and each ENI, and the tables that they lead to.
    pub async fn delete_aws_node_routing(&self, snapshot: &Snapshot) -> Result<()> {
        let is_theirs = |rule: &RuleMessage| match priority_and_table(rule) {
            (512, MAIN) => rule.header.dst_len == 32,
            (1024, MAIN) => rule.attributes.contains(&RuleAttribute::FwMark(0x80)),
            (1536 | 32_765, table) => rule.header.src_len == 32 && ENI_TABLES.contains(&table),
            _ => false,
        };
        let rules = self.rules().await?;
        let tables: BTreeSet<_> = rules
            .iter()
            .filter(|rule| is_theirs(rule))
            .map(|rule| priority_and_table(rule).1)
            .collect();
        self.delete_rules(is_theirs).await?;
        self.delete_routes(snapshot, |route| route.table != MAIN && tables.contains(&route.table))
            .await
    }

    /// Whether podlane's rules and its default route are in place.
    pub async fn has_paths(&self, snapshot: &Snapshot) -> Result<bool> {
        let present = self.rules().await?;
        Ok(RULES.iter().all(|rule| present.iter().any(|message| rule.is(message)))
            && snapshot
                .routes
                .iter()
                .any(|route| (route.table, route.destination) == (OURS, Ipv4Net::default())))
    }

    /// The tables that rules lead to.
    pub async fn ruled_tables(&self) -> Result<BTreeSet<u32>> {
        Ok(self.rules().await?.iter().map(|rule| priority_and_table(rule).1).collect())
    }

    async fn delete_rules(&self, is_unwanted: impl Fn(&RuleMessage) -> bool) -> Result<()> {
        for rule in self.rules().await?.into_iter().filter(is_unwanted) {
            self.0.rule().del(rule).execute().await.context("cannot delete a rule")?;
        }
        Ok(())
    }

    async fn delete_routes(
        &self,
        snapshot: &Snapshot,
        is_unwanted: impl Fn(&Route) -> bool,
    ) -> Result<()> {
        for route in snapshot.routes.iter().filter(|route| is_unwanted(route)) {
            let mut message = route.message();
            // These match any route, whoever made it.
            (message.header.protocol, message.header.scope) =
                (RouteProtocol::Unspec, RouteScope::NoWhere);
            let request = self.0.route().del(message);
            request
                .execute()
                .await
                .with_context(|| format!("cannot delete the route to {}", route.destination))?;
        }
        Ok(())
    }

    async fn rules(&self) -> Result<Vec<RuleMessage>> {
        self.0.rule().get(IpVersion::V4).execute().try_collect().await.context("cannot list rules")
    }

    async fn add_rule(&self, rule: &Rule) -> Result<()> {
        let mut request = self
            .0
            .rule()
            .add()
            .v4()
            .priority(rule.priority)
            .table_id(rule.table)
            .action(RuleAction::ToTable);
        let message = request.message_mut();
        message.attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
        if rule.is_for_forwarding {
            message.header.flags |= RuleFlags::Invert;
            message.attributes.push(RuleAttribute::Iifname("lo".into()));
        }
        if rule.table == MAIN {
            message.attributes.push(RuleAttribute::SuppressPrefixLen(0));
        }
        request.execute().await.with_context(|| format!("cannot add the rule {}", rule.priority))
    }
}
