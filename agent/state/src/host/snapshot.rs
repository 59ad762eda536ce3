//! What the kernel has, at one moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_abi::IpFamily;
use podlane_ipam::Mac;

use super::{OwnRule, PATHS, Route, Rule, everywhere};

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The index of the bridge or bond that it is a port of.
    pub master: Option<u32>,
    pub is_bridge: bool,
    pub framing: Framing,
    /// For a veth whose other end is in another namespace: that namespace's id, and the index there.
    pub peer: Option<(i32, u32)>,
    /// Empty for a link that was looked up alone. IPv6's link-local ones are left out.
    pub addresses: Vec<IpAddr>,
}

/// What comes before the IP header on a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Ethernet,
    /// Nothing, as on a tunnel.
    Raw,
    /// `lo`, or a kind of link that podlane does not know.
    Other,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    /// By name.
    pub links: BTreeMap<String, Link>,
    pub routes: BTreeSet<Route>,
    pub rules: Vec<Rule>,
}

impl Snapshot {
    /// The addresses of all links.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.links.values().flat_map(|link| link.addresses.iter().copied())
    }

    /// The link of an ENI. Devices stacked on it share its MAC, and are younger.
    pub fn link_with(&self, mac: Mac) -> Option<&Link> {
        self.links.values().filter(|link| link.mac == mac.0).min_by_key(|link| link.index)
    }

    /// Each address that is routed into another namespace, and the link that leads there.
    pub fn veth_routes(&self) -> impl Iterator<Item = (IpAddr, &Link)> {
        let veths = self.links.values().filter(|link| link.peer.is_some());
        veths.flat_map(|link| {
            let direct = self.routes.iter().filter(|route| route.is_direct(link.index));
            direct.map(move |route| (route.destination.addr(), link))
        })
    }

    pub fn routes_to_pod(&self, pod: IpAddr, link: &Link) -> bool {
        self.routes
            .iter()
            .any(|route| route.destination.addr() == pod && route.is_direct(link.index))
    }

    /// Whether podlane's default route is in place, and the rules that every node has.
    pub fn has_paths(&self, family: IpFamily) -> bool {
        let mut needed = OwnRule::ALL.into_iter().filter(|own| !own.is_for_forwarding());
        needed.all(|own| self.rules.iter().any(|rule| rule.family() == family && own.is(rule)))
            && self
                .routes
                .iter()
                .any(|route| (route.table, route.destination) == (PATHS, everywhere(family)))
    }
}
