//! Reads addresses and ranges as Kubernetes does, with `ParseIPSloppy` and `ParseCIDRSloppy` of
//! k8s.io/utils/net. The API server stores forms that Rust's own parsers refuse.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// How many bits of an IPv4-mapped IPv6 address come before the IPv4 address.
const MAPPED_PREFIX: u8 = 96;

/// Leading zeros do not make a number octal, and an IPv4-mapped IPv6 address is its IPv4 address.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    as_written(text).map(|address| address.to_canonical())
}

/// Reads the address as [`parse_address`] does, and clears its host bits.
pub fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let range = IpNet::new(as_written(address)?, decimal(length)?).ok()?.trunc();
    match range.addr().to_canonical() {
        mapped if mapped != range.addr() => {
            IpNet::new(mapped, range.prefix_len() - MAPPED_PREFIX).ok()
        }
        _ => Some(range),
    }
}

fn as_written(text: &str) -> Option<IpAddr> {
    ipv4(text).map(IpAddr::from).or_else(|| ipv6(text).map(IpAddr::from))
}

fn decimal(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn ipv4(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<_> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

fn ipv6(text: &str) -> Option<Ipv6Addr> {
    let without_zeros = |group: &str| match ipv4(group) {
        Some(address) => address.to_string(),
        None if group.starts_with('0') && group.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
            format!("{:0>1}", group.trim_start_matches('0'))
        }
        None => group.to_owned(),
    };
    text.split(':').map(without_zeros).collect::<Vec<_>>().join(":").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_means_what_kubernetes_reads() {
        for (written, meant) in [
            ("010.0.0.0/8", "10.0.0.0/8"),
            ("10.001.0000.9/016", "10.1.0.0/16"),
            ("0.0.0.0/00", "0.0.0.0/0"),
            ("FD00:00001::5/0064", "fd00:1::/64"),
            ("::ffff:010.1.2.3/120", "10.1.2.0/24"),
            ("::ffff:a01:203/128", "10.1.2.3/32"),
            ("::ffff:0:0/96", "0.0.0.0/0"),
            ("::ffff:10.1.2.3/24", "::/24"),
        ] {
            assert_eq!(parse_range(written), Some(meant.parse().unwrap()), "{written}");
        }
    }

    #[test]
    fn what_kubernetes_refuses_is_no_range() {
        let addresses =
            ["256.0.0.0", "10.0.0", "+10.0.0.0", "0x0a.0.0.0", "10..0.0", "1::2::3", ""];
        let lengths = ["10.0.0.0", "10.0.0.0/", "10.0.0.0/33", "10.0.0.0/+8", "::/129", "::/8/8"];
        for text in
            addresses.map(|text| format!("{text}/8")).into_iter().chain(lengths.map(Into::into))
        {
            assert_eq!(parse_range(&text), None, "{text}");
        }
    }

    #[test]
    fn an_address_means_what_kubernetes_reads() {
        for written in ["010.000.0.09", "::ffff:10.0.0.9"] {
            assert_eq!(parse_address(written), Some([10, 0, 0, 9].into()));
        }
    }
}
