//! The tests' addresses, and the forms of the maps' types, in the family under test.

use std::net::{IpAddr, Ipv6Addr};

use aya::Pod;
use podlane_abi::wide::StoredAs;
use podlane_tests::ipv4;

use crate::{Addr, FAMILY};

/// The tests give every address as in IPv4, and in IPv6 take its twin.
pub const fn ip(a: u8, b: u8, c: u8, d: u8) -> IpAddr {
    FAMILY.twin(ipv4(a, b, c, d))
}

/// This family's twin of an IPv4 range.
pub fn range(range: &str) -> String {
    FAMILY.twin_range(range).to_string()
}

/// The address so many places after another.
pub fn after(first: IpAddr, places: u32) -> IpAddr {
    match first {
        IpAddr::V4(first) => (first.to_bits() + places).to_be_bytes().into(),
        IpAddr::V6(first) => (first.to_bits() + u128::from(places)).to_be_bytes().into(),
    }
}

pub fn last_byte(address: IpAddr) -> u8 {
    let [.., last] = narrow(address).octets;
    last
}

/// A key or a value that this family's maps can hold.
pub trait Wide: StoredAs<Addr, Stored: Pod> {}

impl<T: StoredAs<Addr, Stored: Pod>> Wide for T {}

pub type Stored<T> = <T as StoredAs<Addr>>::Stored;

pub fn narrow<T: Wide>(wide: T) -> Stored<T> {
    wide.narrow().expect("it is of this family")
}

/// The length of an IP header without options.
pub const HEADER: usize = FAMILY.pick(20, 40);
pub const ANY: IpAddr = FAMILY.any();
pub const LOCALHOST: IpAddr = FAMILY.loopback();
/// A broadcast or multicast address that may be routed.
pub const GROUP: IpAddr =
    FAMILY.pick(ipv4(255, 255, 255, 255), IpAddr::V6(Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0, 0, 1)));
pub const ROUTER: IpAddr = ip(10, 0, 0, 1);
pub const NODE: IpAddr = ip(10, 0, 0, 10);
/// A pod on the primary ENI.
pub const A: IpAddr = ip(10, 0, 0, 11);
/// A pod on a secondary ENI.
pub const B: IpAddr = ip(10, 0, 0, 12);
/// Another node's pod.
pub const REMOTE: IpAddr = ip(10, 0, 9, 9);
pub const INTERNET: IpAddr = ip(203, 0, 113, 10);
/// A ClusterIP, in the range that kube-proxy serves.
pub const SERVICE: IpAddr = ip(172, 20, 0, 10);
