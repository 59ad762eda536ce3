//! Picks an IPv6 address from a prefix.

use std::net::Ipv6Addr;

use ipnet::Ipv6Net;

pub(crate) fn random_address(
    prefix: Ipv6Net,
    rng: &mut fastrand::Rng,
    is_taken: impl Fn(Ipv6Addr) -> bool,
) -> Ipv6Addr {
    loop {
        let address = Ipv6Addr::from(rng.u128(..)) & prefix.hostmask() | prefix.network();
        if !is_taken(address) {
            return address;
        }
    }
}
