//! What differs for IPv6 in the node's wanted state.

use std::net::{IpAddr, Ipv6Addr};

use podlane_abi::IpFamily;
use podlane_ipam::Ipv6Facts;

use crate::host::{Link, Route, Snapshot};

/// The VPC's router answers at this address in every subnet.
pub const VPC_ROUTER: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0xec2, 0, 0, 0, 0, 0, 1));

fn default_routes(snapshot: &Snapshot) -> impl Iterator<Item = &Route> {
    snapshot.routes.iter().filter(|route| route.is_default() && route.family() == IpFamily::V6)
}

/// The router may advertise itself under another link-local address. In a VPC, nobody else has one.
pub fn gateway(snapshot: &Snapshot, primary: &Link) -> IpAddr {
    let by_primary = default_routes(snapshot).filter(|route| route.link == primary.index);
    let is_link_local =
        |gateway: &IpAddr| matches!(gateway, IpAddr::V6(it) if it.is_unicast_link_local());
    by_primary.filter_map(|route| route.gateway).find(is_link_local).unwrap_or(VPC_ROUTER)
}

/// The instance's address if the link has it, or else whichever of its subnet the link has.
pub fn node_address(facts: &Ipv6Facts, primary: &Link) -> IpAddr {
    let known = || facts.addresses.iter().copied().map(IpAddr::V6);
    let is_in_subnet = |address: &IpAddr| matches!(address, IpAddr::V6(it) if facts.subnet_ranges.iter().any(|range| range.contains(it)));
    (known().find(|address| primary.addresses.contains(address)))
        .or_else(|| primary.addresses.iter().copied().find(is_in_subnet))
        .or_else(|| known().next())
        .unwrap_or(IpFamily::V6.any())
}

/// The links whose default route may come from advertisements.
pub fn advertised_links<'a>(snapshot: &'a Snapshot, primary: &Link) -> Vec<&'a str> {
    let has_default_route = |link: &&Link| {
        link.index == primary.index
            || default_routes(snapshot).any(|route| route.link == link.index)
    };
    snapshot.links.values().filter(has_default_route).map(|link| link.name.as_str()).collect()
}
