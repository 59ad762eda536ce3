//! Routes, and the tables that podlane keeps its own in.

use std::{net::IpAddr, ops::Range};

use ipnet::IpNet;
use podlane_abi::IpFamily;

pub const MAIN: u32 = 254;
/// podlane's table of the path MTUs.
pub const PATHS: u32 = 7060;
/// podlane's table of the pods.
pub const PODS: u32 = 7061;
/// podlane's table of the subnets that the user's own ENIs are in.
pub const SUBNETS: u32 = 7062;
/// podlane's tables of the uplinks other than the primary ENI. Each is at its uplink's index.
pub const UPLINK_TABLES: Range<u32> = 7200..7456;
pub const LOCAL: u32 = 255;
/// What the kernel makes of an IPv6 route's metric 0.
const IPV6_METRIC: u32 = 1024;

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

    pub fn is_in_own_table(&self) -> bool {
        [PATHS, PODS, SUBNETS].contains(&self.table) || UPLINK_TABLES.contains(&self.table)
    }

    /// Whether it is in a table that the node's owner fills.
    pub fn is_owners(&self) -> bool {
        self.table != LOCAL && !self.is_in_own_table()
    }
}
