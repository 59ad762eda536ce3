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

use super::{Host, address_family};

pub const MAIN: u32 = 254;
/// podlane's table of the path MTUs.
pub(super) const PATHS: u32 = 7060;
/// podlane's table of the pods.
pub(super) const PODS: u32 = 7061;
/// podlane's table of the subnets that the user's own ENIs are in.
pub(super) const SUBNETS: u32 = 7062;
pub(super) const OWN_TABLES: [u32; 3] = [PATHS, PODS, SUBNETS];
const LOCAL: u32 = 255;
/// What the kernel makes of an IPv6 route's metric 0.
const IPV6_METRIC: u32 = 1024;
/// The bit of `RTAX_MTU`.
const MTU_LOCK: u32 = 1 << 2;

/// The destination of a default route.
pub fn everywhere(family: IpFamily) -> IpNet {
    IpNet::new_assert(family.any(), 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    /// The lowest wins.
    pub metric: u32,
    /// 0 for a route that refuses packets, or has several next hops.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub mtu: Option<u32>,
    /// The address that the node's own connections come from.
    pub source: Option<IpAddr>,
}

impl Route {
    /// To one address at the other end of a link.
    pub fn direct(address: IpAddr, link: u32) -> Self {
        Self {
            table: MAIN,
            destination: address.into(),
            metric: IpFamily::of(address).pick(0, IPV6_METRIC),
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
        self.table == MAIN && self.destination.prefix_len() == 0
    }

    pub fn family(&self) -> IpFamily {
        IpFamily::of(self.destination.addr())
    }

    /// Whether it is in a table that the node's owner fills.
    pub fn is_owners(&self) -> bool {
        self.table != LOCAL && !OWN_TABLES.contains(&self.table)
    }

    /// `None` for what the kernel has cached, and for the IPv6 routes that it gives every link.
    fn parse(family: IpFamily, message: &RouteMessage) -> Option<Self> {
        let (mut route, mut network) = (Self::direct(family.any(), 0), family.any());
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
    fn message(&self) -> RouteMessage {
        let (mut message, family) = (RouteMessage::default(), self.family());
        let header = &mut message.header;
        (header.address_family, header.protocol) = (address_family(family), RouteProtocol::Kernel);
        header.destination_prefix_length = self.destination.prefix_len();
        header.kind = if self.link == 0 { RouteType::Unreachable } else { RouteType::Unicast };
        if self.gateway.is_none() {
            header.scope = RouteScope::Link;
        } else if family == IpFamily::V4 && OWN_TABLES.contains(&self.table) {
            header.flags = RouteFlags::Onlink;
        }
        // IPv6 holds forwarded packets to a route's MTU only if that is locked.
        let lock = (family == IpFamily::V6).then_some(RouteMetric::Lock(MTU_LOCK));
        let metrics = |mtu| lock.into_iter().chain([RouteMetric::Mtu(mtu)]).collect();
        let attributes = [
            Some(RouteAttribute::Table(self.table)),
            Some(RouteAttribute::Destination(self.destination.network().into())),
            Some(RouteAttribute::Priority(self.metric)),
            (self.link != 0).then_some(RouteAttribute::Oif(self.link)),
            self.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())),
            self.mtu.map(metrics).map(RouteAttribute::Metrics),
            self.source.map(|source| RouteAttribute::PrefSource(source.into())),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }
}

impl Host {
    pub(super) async fn routes(&self, families: &[IpFamily]) -> Result<BTreeSet<Route>> {
        let mut routes = BTreeSet::new();
        for &family in families {
            let mut request = RouteMessage::default();
            request.header.address_family = address_family(family);
            let mut messages = self.0.route().get(request).execute();
            while let Some(message) = messages.try_next().await.context("cannot list routes")? {
                routes.extend(Route::parse(family, &message));
            }
        }
        Ok(routes)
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
