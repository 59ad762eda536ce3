//! The addresses of a pod's interface.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use podlane_abi::IpFamily;
use serde::{Deserialize, Serialize};

/// An interface has at most one address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Its address in the VPC. If it has two there, this is the IPv4 one.
    pub first: IpAddr,
    /// Its IPv6 address in the VPC, or an egress address.
    pub second: Option<IpAddr>,
}

/// The kind of source that an address is from, as far as the address itself tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOrigin {
    /// The secondary addresses and prefixes of the node's ENIs.
    Ipv4Pool,
    /// The /80 of the primary ENI.
    Ipv6Prefix,
    /// See [`podlane_abi::Address::is_egress`].
    EgressRange,
}

impl AddressOrigin {
    pub fn of(address: IpAddr) -> Self {
        let family = IpFamily::of(address);
        if egress_range(family).contains(&address) {
            Self::EgressRange
        } else {
            family.pick(Self::Ipv4Pool, Self::Ipv6Prefix)
        }
    }
}

pub fn egress_range(family: IpFamily) -> IpNet {
    let length = family.pick(32, 128) - IpFamily::EGRESS_BITS;
    IpNet::new_assert(family.first_egress_address(), length)
}

impl Addresses {
    pub fn all(self) -> impl Iterator<Item = IpAddr> + Clone {
        [self.first].into_iter().chain(self.second)
    }

    /// Those by which others reach the pod, and Kubernetes knows it.
    pub fn own(self) -> impl Iterator<Item = IpAddr> + Clone {
        self.all().filter(|&address| AddressOrigin::of(address) != AddressOrigin::EgressRange)
    }

    pub fn egress(self) -> Option<IpAddr> {
        self.second.filter(|&address| AddressOrigin::of(address) == AddressOrigin::EgressRange)
    }

    pub fn ipv4(self) -> Option<Ipv4Addr> {
        if let IpAddr::V4(address) = self.first { Some(address) } else { None }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.all().any(|own| own == address)
    }
}

impl<A: Into<IpAddr>> From<A> for Addresses {
    fn from(only: A) -> Self {
        Self { first: only.into(), second: None }
    }
}
