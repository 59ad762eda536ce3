//! The IP families of a lab, and the IPv6 twin that each fixed IPv4 address has.
//!
//! A test that is written with IPv4 addresses runs in IPv6 by taking their twins.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Serialize};

/// The VPC's IPv6 range. Each subnet has a /64 of it.
pub const VPC_IPV6: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0), 56);
/// A twin is this prefix, followed by the IPv4 address.
const TWINS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 0);

/// An IPv4 address.
pub const fn ipv4(a: u8, b: u8, c: u8, d: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(a, b, c, d))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub const fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub const fn pick<T: Copy>(self, ipv4: T, ipv6: T) -> T {
        match self {
            Self::V4 => ipv4,
            Self::V6 => ipv6,
        }
    }

    pub const fn any(self) -> IpAddr {
        self.pick(IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED))
    }

    pub const fn loopback(self) -> IpAddr {
        self.pick(IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST))
    }

    /// As Kubernetes spells it.
    pub const fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    /// What stands for an IPv4 address in this family.
    pub const fn twin(self, address: IpAddr) -> IpAddr {
        match (self, address) {
            (Self::V6, IpAddr::V4(address)) => {
                IpAddr::V6(Ipv6Addr::from_bits(TWINS.to_bits() | address.to_bits() as u128))
            }
            _ => address,
        }
    }

    /// This family's twin of an IPv4 range, which must be well-formed.
    pub fn twin_range(self, range: &str) -> IpNet {
        let range: IpNet = range.parse().expect("a range is written like 10.0.0.0/16");
        match range.prefix_len() {
            0 => IpNet::new_assert(self.any(), 0),
            length => IpNet::new_assert(self.twin(range.addr()), length + self.pick(0, 96)),
        }
    }

    /// The one of `addresses` that is of this family.
    pub fn find(self, addresses: impl IntoIterator<Item = IpAddr>) -> Option<IpAddr> {
        addresses.into_iter().find(|&address| Self::of(address) == self)
    }
}

/// The addresses that a lab's pods and Services get. With IPv6, its subnets and hosts have both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Families {
    #[default]
    Ipv4,
    Ipv6,
    Dual,
}

impl Families {
    /// The first is the cluster's primary family.
    pub fn list(self) -> &'static [Family] {
        match self {
            Self::Ipv4 => &[Family::V4],
            Self::Ipv6 => &[Family::V6],
            Self::Dual => &Family::BOTH,
        }
    }

    pub fn has_ipv6(self) -> bool {
        self != Self::Ipv4
    }
}
