//! The addresses that podlane gives the two ends of a pod's veth pair.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use podlane_abi::IpFamily;

use super::Link;

/// Every pod's next hop.
///
/// The host's end of each veth has IPv4's, so the pod's ARP is answered, and so that loose `rp_filter`
/// applies: on a link without an address, the kernel is strict. No link has IPv6's.
pub fn gateway(family: IpFamily) -> IpAddr {
    family.pick(
        Ipv4Addr::new(169, 254, 1, 1).into(),
        Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into(),
    )
}

/// MACs are set when the pair is made, because udev replaces those that the kernel chose.
pub fn pod_mac(address: IpAddr) -> [u8; 6] {
    let [.., a, b, c, d] = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    [0xf6, 0x70, a, b, c, d]
}

pub fn host_mac(address: IpAddr) -> [u8; 6] {
    let mut mac = pod_mac(address);
    mac[0] = 0xf2;
    mac
}

/// Whether podlane made this link, as the host's end of a pod's veth.
pub fn is_our_veth(link: &Link) -> bool {
    link.peer.is_some() && link.mac[..2] == host_mac(IpFamily::V4.any())[..2]
}
