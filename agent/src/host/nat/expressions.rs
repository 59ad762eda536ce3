//! The parts that podlane's nftables rules are made of. Each function's comment is its form in `nft`.
//!
//! The library has no types for `ct`, `fib`, `nat` and some others, so their attributes are as in
//! `linux/netfilter/nf_tables.h`.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use libc::{NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions as Expression, Immediate, Meta, MetaKey, Operator,
    Payload, Register, Verdict, VerdictAttribute,
};
use podlane_abi::IpFamily;
use rtnetlink::packet_core::DefaultNla;

/// Conntrack's numbers for a connection's directions.
const ORIGINAL: u8 = 0;
const REPLY: u8 = 1;

/// A test or an action.
pub type Part = Vec<Expression>;
pub type Rule = Vec<Expression>;

pub fn rule<const PARTS: usize>(parts: [Part; PARTS]) -> Rule {
    parts.into_iter().flatten().collect()
}

pub fn loopback(family: IpFamily) -> IpNet {
    let address = family.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    IpNet::new_assert(address, family.pick(8, 128)).trunc()
}

/// `ip saddr RANGE`
pub fn source_in(range: IpNet) -> Part {
    address_in(IpFamily::of(range.addr()).pick(12, 8), range)
}

/// `ip daddr RANGE`
pub fn destination_in(range: IpNet) -> Part {
    address_in(IpFamily::of(range.addr()).pick(16, 24), range)
}

fn address_in(offset: u32, range: IpNet) -> Part {
    if range.prefix_len() == 0 {
        return Vec::new();
    }
    let (network, netmask) = (octets(range.network()), octets(range.netmask()));
    let mut part = vec![payload(NFT_PAYLOAD_NETWORK_HEADER, offset, length(&network))];
    if range.prefix_len() != range.max_prefix_len() {
        part.push(mask_and_flip(&netmask, &vec![0; netmask.len()]));
    }
    part.push(compare(Operator::Equal, &network));
    part
}

/// `meta l4proto PROTOCOL`
pub fn protocol_is(number: u8) -> Part {
    vec![meta(MetaKey::L4Proto), compare(Operator::Equal, &[number])]
}

/// `th dport PORT`
pub fn destination_port_is(port: u16) -> Part {
    vec![payload(NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2), compare(Operator::Equal, &port.to_be_bytes())]
}

/// `th dport FIRST-LAST`
pub fn destination_port_in(ports: &RangeInclusive<u16>) -> Part {
    vec![
        payload(NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        compare(Operator::GreatherThanEqual, &ports.start().to_be_bytes()),
        compare(Operator::LessThanEqual, &ports.end().to_be_bytes()),
    ]
}

/// `th sport > PORT`
pub fn source_port_above(port: u16) -> Part {
    let comparison = compare(Operator::GreaterThan, &port.to_be_bytes());
    vec![payload(NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2), comparison]
}

/// A link's whole name, or the start of several links' names.
#[derive(Clone, Copy)]
pub enum LinkName<'a> {
    Whole(&'a str),
    Prefix(&'a str),
}

/// `iifname NAME`
pub fn comes_from(name: LinkName<'_>) -> Part {
    link_is(MetaKey::Iifname, name)
}

/// `iifgroup GROUP`
pub fn comes_from_group(group: u32) -> Part {
    vec![meta(MetaKey::Iifgroup), compare(Operator::Equal, &group.to_ne_bytes())]
}

/// `oifname NAME`
pub fn goes_to(name: LinkName<'_>) -> Part {
    link_is(MetaKey::Oifname, name)
}

fn link_is(key: MetaKey, name: LinkName<'_>) -> Part {
    let pattern = match name {
        LinkName::Whole(name) => padded::<{ libc::IFNAMSIZ }>(name.as_bytes()),
        LinkName::Prefix(prefix) => prefix.as_bytes().to_vec(),
    };
    vec![meta(key), compare(Operator::Equal, &pattern)]
}

/// `iif 0`
pub fn is_nodes_own() -> Part {
    vec![meta(MetaKey::Iif), compare(Operator::Equal, &[0; 4])]
}

/// `numgen random mod COUNT == 0`
pub fn is_one_in(count: u32) -> Part {
    const DREG: u16 = 1;
    const MODULUS: u16 = 2;
    const TYPE: u16 = 3;
    const RANDOM: u32 = 1;
    let attributes = [(DREG, Register::Reg1.into()), (MODULUS, count), (TYPE, RANDOM)];
    vec![untyped("numgen", &attributes), compare(Operator::Equal, &[0; 4])]
}

/// `jhash ip saddr mod COUNT seed COUNT == 0`
pub fn is_one_client_in(family: IpFamily, count: u32) -> Part {
    const SREG: u16 = 1;
    const DREG: u16 = 2;
    const LEN: u16 = 3;
    const MODULUS: u16 = 4;
    const SEED: u16 = 5;
    let ((offset, length), register) = (family.pick((12, 4), (8, 16)), Register::Reg1.into());
    let attributes =
        [(SREG, register), (DREG, register), (LEN, length), (MODULUS, count), (SEED, count)];
    let source = payload(NFT_PAYLOAD_NETWORK_HEADER, offset, length);
    vec![source, untyped("hash", &attributes), compare(Operator::Equal, &[0; 4])]
}

/// `meta mark MARK`
pub fn mark_is(mark: u32) -> Part {
    vec![meta(MetaKey::Mark), compare(Operator::Equal, &mark.to_ne_bytes())]
}

/// `meta mark & BIT != 0`
pub fn mark_has(bit: u32) -> Part {
    has_bit(meta(MetaKey::Mark), bit)
}

/// `fib daddr type local`
pub fn is_for_node() -> Part {
    const RESULT_ADDRTYPE: u32 = 3;
    let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
    vec![route_of_destination(RESULT_ADDRTYPE, 0), compare(Operator::Equal, &local)]
}

/// `fib daddr . iif oif missing`
pub fn leaves_by_another_link() -> Part {
    const RESULT_OIF: u32 = 1;
    const F_IIF: u32 = 8;
    vec![route_of_destination(RESULT_OIF, F_IIF), compare(Operator::Equal, &[0; 4])]
}

fn route_of_destination(result: u32, flags: u32) -> Expression {
    const DREG: u16 = 1;
    const RESULT: u16 = 2;
    const FLAGS: u16 = 3;
    const F_DADDR: u32 = 2;
    untyped("fib", &[(DREG, Register::Reg1.into()), (RESULT, result), (FLAGS, F_DADDR | flags)])
}

/// `ct direction reply`
pub fn is_reply() -> Part {
    vec![conntrack(libc::NFT_CT_DIRECTION), compare(Operator::Equal, &[REPLY])]
}

/// `ct status dnat`
pub fn has_had_dnat() -> Part {
    const IPS_DST_NAT: u32 = 1 << 5;
    has_bit(conntrack(libc::NFT_CT_STATUS), IPS_DST_NAT)
}

/// `ct original ip daddr ADDRESS`
pub fn was_for_address(address: IpAddr) -> Part {
    destination_is(ORIGINAL, address)
}

/// `ct reply ip daddr ADDRESS`
pub fn is_answered_at(address: IpAddr) -> Part {
    destination_is(REPLY, address)
}

fn destination_is(direction: u8, address: IpAddr) -> Part {
    let key = IpFamily::of(address).pick(libc::NFT_CT_DST_IP, libc::NFT_CT_DST_IP6);
    vec![of_direction(direction, key), compare(Operator::Equal, &octets(address))]
}

/// `ct original proto-dst PORT`
pub fn was_for_port(port: u16) -> Part {
    vec![
        of_direction(ORIGINAL, libc::NFT_CT_PROTO_DST),
        compare(Operator::Equal, &port.to_be_bytes()),
    ]
}

fn of_direction(direction: u8, key: i32) -> Expression {
    const DIRECTION: u16 = 3;
    with_byte(conntrack(key), DIRECTION, direction)
}

/// `ct mark & BIT != 0`
pub fn connection_mark_has(bit: u32) -> Part {
    has_bit(conntrack(libc::NFT_CT_MARK), bit)
}

/// `ct mark & BIT == 0`
pub fn connection_mark_lacks(bit: u32) -> Part {
    test_bit(conntrack(libc::NFT_CT_MARK), bit, Operator::Equal)
}

/// `ct state untracked`
pub fn is_untracked() -> Part {
    const UNTRACKED: u32 = 1 << 6;
    has_bit(conntrack(libc::NFT_CT_STATE), UNTRACKED)
}

fn has_bit(load: Expression, bit: u32) -> Part {
    test_bit(load, bit, Operator::NotEqual)
}

fn test_bit(load: Expression, bit: u32, to_zero: Operator) -> Part {
    vec![load, mask_and_flip(&bit.to_ne_bytes(), &[0; 4]), compare(to_zero, &[0; 4])]
}

/// `meta mark set meta mark | BIT`
pub fn add_mark(bit: u32) -> Part {
    change_mark(bit, bit)
}

/// `meta mark set meta mark & ~BIT`
pub fn clear_mark(bit: u32) -> Part {
    change_mark(bit, 0)
}

fn change_mark(bits: u32, value: u32) -> Part {
    let store = vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(Register::Reg1)];
    let change = mask_and_flip(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
    vec![meta(MetaKey::Mark), change, Expression::Meta(store)]
}

/// `accept`
pub fn accept() -> Part {
    verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_ACCEPT.cast_unsigned()))])
}

/// `drop`
pub fn drop() -> Part {
    verdict(vec![VerdictAttribute::Code(Verdict::Other(libc::NF_DROP.cast_unsigned()))])
}

/// `reject`, which answers that the port is unreachable.
pub fn reject(family: IpFamily) -> Part {
    const TYPE: u16 = 1;
    const ICMP_CODE: u16 = 2;
    let by_icmp = untyped("reject", &[(TYPE, libc::NFT_REJECT_ICMP_UNREACH.cast_unsigned())]);
    vec![with_byte(by_icmp, ICMP_CODE, family.pick(3, 4))]
}

/// `masquerade`
pub fn masquerade() -> Part {
    vec![untyped("masq", &[])]
}

/// `goto CHAIN`
pub fn go_to(chain: &str) -> Part {
    verdict(vec![VerdictAttribute::Code(Verdict::Goto), VerdictAttribute::Chain(chain.into())])
}

fn verdict(verdict: Vec<VerdictAttribute>) -> Part {
    vec![Expression::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(DataAttribute::Verdict(verdict)),
    ])]
}

/// `dnat to ADDRESS:PORT`
pub fn dnat(address: IpAddr, port: u16) -> Part {
    nat(libc::NFT_NAT_DNAT, address, Some(port..=port), 0)
}

/// `snat to ADDRESS:PORTS fully-random`. Without `ports`, a port below 1024 stays below that.
pub fn snat(address: IpAddr, ports: Option<RangeInclusive<u16>>, is_random: bool) -> Part {
    const PROTO_RANDOM_FULLY: u32 = 1 << 4;
    nat(libc::NFT_NAT_SNAT, address, ports, if is_random { PROTO_RANDOM_FULLY } else { 0 })
}

fn nat(kind: i32, address: IpAddr, ports: Option<RangeInclusive<u16>>, flags: u32) -> Part {
    const TYPE: u16 = 1;
    const FAMILY: u16 = 2;
    const REG_ADDR_MIN: u16 = 3;
    const REG_PROTO_MIN: u16 = 5;
    const REG_PROTO_MAX: u16 = 6;
    const FLAGS: u16 = 7;
    let family = IpFamily::of(address).pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6);
    let mut part = vec![set(Register::Reg1, &octets(address))];
    let mut attributes = vec![
        (TYPE, kind.cast_unsigned()),
        (FAMILY, family.cast_unsigned()),
        (REG_ADDR_MIN, Register::Reg1.into()),
        (FLAGS, flags),
    ];
    if let Some(ports) = ports {
        part.push(set(Register::Reg2, &ports.start().to_be_bytes()));
        attributes.push((REG_PROTO_MIN, Register::Reg2.into()));
        if ports.start() != ports.end() {
            part.push(set(Register::Reg3, &ports.end().to_be_bytes()));
            attributes.push((REG_PROTO_MAX, Register::Reg3.into()));
        }
    }
    part.push(untyped("nat", &attributes));
    part
}

fn conntrack(key: i32) -> Expression {
    const DREG: u16 = 1;
    const KEY: u16 = 2;
    untyped("ct", &[(DREG, Register::Reg1.into()), (KEY, key.cast_unsigned())])
}

fn untyped(name: &str, attributes: &[(u16, u32)]) -> Expression {
    let attribute = |&(kind, value): &(u16, u32)| DefaultNla::new(kind, value.to_be_bytes().into());
    let attributes = attributes.iter().map(attribute).collect();
    Expression::Other { expression_type: name.into(), attributes }
}

fn with_byte(mut untyped: Expression, kind: u16, value: u8) -> Expression {
    if let Expression::Other { attributes, .. } = &mut untyped {
        attributes.push(DefaultNla::new(kind, vec![value]));
    }
    untyped
}

fn meta(key: MetaKey) -> Expression {
    Expression::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn payload(header: i32, offset: u32, length: u32) -> Expression {
    Expression::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(header.cast_unsigned()),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn mask_and_flip(mask: &[u8], flip: &[u8]) -> Expression {
    Expression::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(length(mask)),
        Bitwise::Mask(DataAttribute::Value(mask.to_vec())),
        Bitwise::Xor(DataAttribute::Value(flip.to_vec())),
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

fn length(value: &[u8]) -> u32 {
    value.len().try_into().expect("a register holds 16 bytes")
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) fn padded<const LENGTH: usize>(start: &[u8]) -> Vec<u8> {
    let mut bytes = start.to_vec();
    bytes.resize(LENGTH, 0);
    bytes
}
