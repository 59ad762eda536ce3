//! Routes, as podlane reads and writes them.

use std::{collections::BTreeSet, net::Ipv4Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::Ipv4Net;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope,
};
use rtnetlink::RouteMessageBuilder;

use super::Host;

pub const MAIN: u32 = 254;
/// podlane's table of the path MTUs.
pub(super) const PATHS: u32 = 7060;
/// podlane's table of the pods.
pub(super) const PODS: u32 = 7061;
/// podlane's table of the subnets that the user's own ENIs are in.
pub(super) const SUBNETS: u32 = 7062;
pub(super) const OWN_TABLES: [u32; 3] = [PATHS, PODS, SUBNETS];
const LOCAL: u32 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub destination: Ipv4Net,
    /// The lowest wins.
    pub metric: u32,
    /// 0 for a route that refuses packets, or has several next hops.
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
            metric: 0,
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

    pub fn is_default(&self) -> bool {
        self.table == MAIN && self.destination == Ipv4Net::default()
    }

    /// Whether it is in a table that the node's owner fills.
    pub fn is_owners(&self) -> bool {
        self.table != LOCAL && !OWN_TABLES.contains(&self.table)
    }

    fn parse(message: &RouteMessage) -> Option<Self> {
        let mut route = Self::direct(Ipv4Addr::UNSPECIFIED, 0);
        let mut network = Ipv4Addr::UNSPECIFIED;
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(metric) => route.metric = *metric,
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
            .priority(self.metric)
            .output_interface(self.link);
        let mut message = match self.gateway {
            Some(gateway) if OWN_TABLES.contains(&self.table) => builder.gateway(gateway).onlink(),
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

    pub(super) async fn delete_routes(
        &self,
        present: &BTreeSet<Route>,
        is_unwanted: impl Fn(&Route) -> bool,
    ) -> Result<()> {
        for route in present.iter().filter(|route| is_unwanted(route)) {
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
}
