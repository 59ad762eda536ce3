//! Routes, as podlane reads and writes them.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteScope,
    RouteType,
};
use podlane_abi::IpFamily;
use podlane_state::host::{LOCAL, Route};

use super::{Host, address_family};

/// The bit of `RTAX_MTU`.
const MTU_LOCK: u32 = 1 << 2;

/// `None` for what the kernel has cached, and for the IPv6 routes that it gives every link.
fn parse_route(family: IpFamily, message: &RouteMessage) -> Option<Route> {
    let (mut route, mut network) = (Route::direct(family.any(), 0), family.any());
    let address = |address: &RouteAddress| match *address {
        RouteAddress::Inet(address) => Some(IpAddr::from(address)),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Oif(link) => route.link = *link,
            RouteAttribute::Destination(destination) => network = address(destination)?,
            RouteAttribute::Gateway(gateway) => route.gateway = address(gateway),
            RouteAttribute::PrefSource(source) => route.source = address(source),
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| {
                    if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None }
                });
            }
            _ => {}
        }
    }
    // IPv6 names `lo` as the link of a route that refuses packets.
    let refusing = [RouteType::Unreachable, RouteType::BlackHole, RouteType::Prohibit];
    if refusing.contains(&message.header.kind) {
        route.link = 0;
    }
    route.destination = IpNet::new(network, message.header.destination_prefix_length).ok()?;
    let is_every_links =
        matches!(network, IpAddr::V6(it) if it.is_unicast_link_local() || route.table == LOCAL);
    (!is_every_links && !message.header.flags.contains(RouteFlags::Cloned)).then_some(route)
}

/// The protocol is `kernel`, which systemd-networkd leaves alone.
fn route_message(route: &Route) -> RouteMessage {
    let (mut message, family) = (RouteMessage::default(), route.family());
    let header = &mut message.header;
    (header.address_family, header.protocol) = (address_family(family), RouteProtocol::Kernel);
    header.destination_prefix_length = route.destination.prefix_len();
    header.kind = if route.link == 0 { RouteType::Unreachable } else { RouteType::Unicast };
    if route.gateway.is_none() {
        header.scope = RouteScope::Link;
    } else if family == IpFamily::V4 && route.is_in_own_table() {
        header.flags = RouteFlags::Onlink;
    }
    // IPv6 holds forwarded packets to a route's MTU only if that is locked.
    let lock = (family == IpFamily::V6).then_some(RouteMetric::Lock(MTU_LOCK));
    let metrics = |mtu| lock.into_iter().chain([RouteMetric::Mtu(mtu)]).collect();
    let attributes = [
        Some(RouteAttribute::Table(route.table)),
        Some(RouteAttribute::Destination(route.destination.network().into())),
        Some(RouteAttribute::Priority(route.metric)),
        (route.link != 0).then_some(RouteAttribute::Oif(route.link)),
        route.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())),
        route.mtu.map(metrics).map(RouteAttribute::Metrics),
        route.source.map(|source| RouteAttribute::PrefSource(source.into())),
    ];
    message.attributes.extend(attributes.into_iter().flatten());
    message
}

impl Host {
    pub(super) async fn routes(&self, families: &[IpFamily]) -> Result<BTreeSet<Route>> {
        let mut routes = BTreeSet::new();
        for &family in families {
            let mut request = RouteMessage::default();
            request.header.address_family = address_family(family);
            let mut messages = self.0.route().get(request).execute();
            while let Some(message) = messages.try_next().await.context("cannot list routes")? {
                routes.extend(parse_route(family, &message));
            }
        }
        Ok(routes)
    }

    pub(super) async fn add_route(&self, route: &Route) -> Result<()> {
        let request = self.0.route().add(route_message(route)).replace();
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
            let mut message = route_message(route);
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
