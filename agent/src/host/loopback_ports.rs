//! podlane's only netfilter rules: for host ports on a loopback address, when the node connects to
//! one from an address that is not a loopback one.
//!
//! kubelet's KUBE-FIREWALL drops such a packet before the program on `lo` sees it, unless conntrack
//! has translated it. The rules are in an output chain, which no pod's packet passes.

use std::net::Ipv4Addr;

use anyhow::Result;
use netlink_packet_netfilter::nftables::{
    Cmp, DataAttribute, Expressions as Expression, Immediate, Operator, Payload, Register,
};
use podlane_abi::{Backend, FrontendKey, IpFamily};
use rtnetlink::packet_core::DefaultNla;

use super::nftables;

const TABLE: &str = "podlane";

pub fn count() -> Result<usize> {
    Ok(nftables::rules(IpFamily::V4, TABLE)?.len())
}

/// With no ports, there is no table.
pub fn replace(ports: &[(FrontendKey, Backend)]) -> Result<()> {
    if ports.is_empty() {
        return nftables::delete_table(TABLE);
    }
    nftables::replace_output_nat(TABLE, ports.iter().map(rule).collect())
}

/// `ip saddr != 127.0.0.0/8 ip daddr HOST PROTOCOL dport PORT dnat to POD`.
fn rule((frontend, pod): &(FrontendKey, Backend)) -> Vec<Expression> {
    use libc::{NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
    vec![
        load(NFT_PAYLOAD_NETWORK_HEADER, 12, 1),
        compare(Operator::NotEqual, &Ipv4Addr::LOCALHOST.octets()[..1]),
        load(NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
        compare(Operator::Equal, &frontend.address.octets),
        load(NFT_PAYLOAD_NETWORK_HEADER, 9, 1),
        compare(Operator::Equal, &[frontend.protocol]),
        load(NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        compare(Operator::Equal, &frontend.port.to_be_bytes()),
        set(Register::Reg1, &pod.address.octets),
        set(Register::Reg2, &pod.port.to_be_bytes()),
        dnat(Register::Reg1, Register::Reg2),
    ]
}

fn load(header: i32, offset: u32, length: u32) -> Expression {
    Expression::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(header.cast_unsigned()),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn compare(operator: Operator, value: &[u8]) -> Expression {
    Expression::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(value.to_vec())),
    ])
}

fn set(register: Register, value: &[u8]) -> Expression {
    Expression::Immediate(vec![
        Immediate::DestinationRegister(register),
        Immediate::Data(DataAttribute::Value(value.to_vec())),
    ])
}

/// The library has no type for `nat`, so its attributes are as in `linux/netfilter/nf_tables.h`.
fn dnat(address: Register, port: Register) -> Expression {
    const NFTA_NAT_TYPE: u16 = 1;
    const NFTA_NAT_FAMILY: u16 = 2;
    const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
    const NFTA_NAT_REG_PROTO_MIN: u16 = 5;
    let number = |kind, value: u32| DefaultNla::new(kind, value.to_be_bytes().to_vec());
    Expression::Other {
        expression_type: "nat".into(),
        attributes: vec![
            number(NFTA_NAT_TYPE, libc::NFT_NAT_DNAT.cast_unsigned()),
            number(NFTA_NAT_FAMILY, libc::NFPROTO_IPV4.cast_unsigned()),
            number(NFTA_NAT_REG_ADDR_MIN, address.into()),
            number(NFTA_NAT_REG_PROTO_MIN, port.into()),
        ],
    }
}
