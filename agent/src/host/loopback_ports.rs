//! podlane's only netfilter rules: for host ports on a loopback address, when the node connects to
//! one from an address that is not a loopback one.
//!
//! kubelet's KUBE-FIREWALL drops such a packet before the program on `lo` sees it, unless conntrack
//! has translated it. The rules are in an output chain, which no pod's packet passes.

use std::net::Ipv4Addr;

use anyhow::Result;
use podlane_abi::{Backend, FrontendKey, IpFamily};

use super::{
    attributes::{data, nested, number, text},
    nftables,
};

const TABLE: &str = "podlane";

pub fn count() -> Result<usize> {
    Ok(nftables::rules(IpFamily::V4, TABLE)?.len())
}

/// With no ports, there is no table.
pub fn replace(ports: &[(FrontendKey, Backend)]) -> Result<()> {
    if ports.is_empty() {
        return nftables::delete_table(TABLE);
    }
    nftables::replace_output_nat(TABLE, &ports.iter().map(rule).collect::<Vec<_>>())
}

/// `ip saddr != 127.0.0.0/8 ip daddr HOST PROTOCOL dport PORT dnat to POD`.
fn rule((frontend, pod): &(FrontendKey, Backend)) -> Vec<Vec<u8>> {
    use libc::{
        NFT_CMP_EQ, NFT_CMP_NEQ, NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER,
        NFT_REG_1, NFT_REG_2,
    };
    let expression =
        |name, attributes: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, attributes)]);
    let load = |header, offset, length| {
        expression(
            "payload",
            &[number(1, NFT_REG_1), number(2, header), number(3, offset), number(4, length)],
        )
    };
    let compare = |operator, value: &[u8]| {
        expression("cmp", &[number(1, NFT_REG_1), number(2, operator), data(3, value)])
    };
    let set =
        |register, value: &[u8]| expression("immediate", &[number(1, register), data(2, value)]);
    let dnat = [
        number(1, libc::NFT_NAT_DNAT),
        number(2, libc::NFPROTO_IPV4),
        number(3, NFT_REG_1),
        number(5, NFT_REG_2),
    ];
    vec![
        load(NFT_PAYLOAD_NETWORK_HEADER, 12, 1),
        compare(NFT_CMP_NEQ, &Ipv4Addr::LOCALHOST.octets()[..1]),
        load(NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
        compare(NFT_CMP_EQ, &frontend.address.octets),
        load(NFT_PAYLOAD_NETWORK_HEADER, 9, 1),
        compare(NFT_CMP_EQ, &[frontend.protocol]),
        load(NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        compare(NFT_CMP_EQ, &frontend.port.to_be_bytes()),
        set(NFT_REG_1, &pod.address.octets),
        set(NFT_REG_2, &pod.port.to_be_bytes()),
        expression("nat", &dnat),
    ]
}
