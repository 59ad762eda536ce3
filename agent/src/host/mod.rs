//! The node's kernel and files: links, addresses, routes, rules and sysctls.

pub mod arp;
mod changes;
pub mod conntrack;
pub mod copies;
pub mod ethtool;
pub mod files;
pub mod install;
pub mod iptables;
mod links;
pub mod memory;
pub mod nat;
mod netfilter;
pub mod nftables;
mod originals;
mod paths;
pub mod processes;
mod route_lookup;
mod routes;
mod rules;
mod shaping;
mod snapshot;
pub mod sysctl;
mod uplink_routing;
mod veth;

use anyhow::Result;
pub use changes::KernelChanges;
use netlink_packet_route::AddressFamily;
pub use originals::Originals;
pub use paths::{VLAN_TABLES, card_of_table};
use podlane_abi::IpFamily;
pub use podlane_state::host::{
    Framing, Link, MAIN, Route, Rule, Snapshot, everywhere, gateway, is_our_veth, pod_mac,
};
pub use route_lookup::{RouteAnswer, RouteQuery};
pub use veth::{PodNamespace, delete_veth, within};

/// Where a new rule goes in a chain of iptables or nftables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChainEnd {
    Top,
    Bottom,
}

/// A netlink connection to one network namespace.
pub struct Host(rtnetlink::Handle);

impl Host {
    /// Connects to the calling thread's namespace.
    pub fn connect() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }
}

/// Whether the kernel answered a request with this error number.
fn is_errno(error: &rtnetlink::Error, errno: i32) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(message) if message.raw_code() == -errno)
}

/// The families that the kernel has. It may have been booted without IPv6.
pub fn kernels_families() -> &'static [IpFamily] {
    if sysctl::get(sysctl::IPV6_FORWARDING).is_some() { &IpFamily::BOTH } else { &[IpFamily::V4] }
}

fn address_family(family: IpFamily) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}
