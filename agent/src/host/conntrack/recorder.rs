//! Tells conntrack of connections that are under way, and that it has not seen.

use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
    Status,
};
use podlane_abi::{IpFamily, protocol, wide::Tuple};
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL,
};

use crate::host::netfilter::{self, Session};

pub struct NewConnection {
    pub protocol: u8,
    /// The client's packets before netfilter's NAT, and after it.
    pub arrives: Tuple,
    pub leaves: Tuple,
    pub is_answered: bool,
    pub seconds_left: u32,
}

pub struct Recorder(Session);

impl Recorder {
    pub fn open() -> Result<Self> {
        Session::open().map(Self)
    }

    pub fn add(&self, connection: &NewConnection) -> Result<()> {
        let NewConnection { protocol, arrives, leaves, .. } = *connection;
        let family = netfilter::family(IpFamily::of(arrives.src));
        let send = |message, flags| {
            self.0.exchange(&netfilter::request(family, 0, message, NLM_F_ACK | flags), |_| Ok(()))
        };
        // Fragments of the connection have crossed the stack, and may have left an entry behind.
        let stale = vec![ConntrackAttribute::CtaTupleOrig(tuple(protocol, leaves))];
        netfilter::unless_missing(send(ConntrackMessage::Delete(stale), 0))
            .and_then(|()| {
                send(ConntrackMessage::New(attributes(connection)), NLM_F_CREATE | NLM_F_EXCL)
            })
            .context("cannot add a conntrack entry")
    }
}

/// The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.
fn attributes(connection: &NewConnection) -> Vec<ConntrackAttribute> {
    const CTA_NAT_SRC: u16 = 6;
    const CTA_NAT_DST: u16 = 13;
    let NewConnection { protocol, arrives, leaves, is_answered, seconds_left } = *connection;
    let answered = if is_answered { Status::SeenReply | Status::Assured } else { Status::empty() };
    let mut attributes = vec![
        ConntrackAttribute::CtaTupleOrig(tuple(protocol, arrives)),
        ConntrackAttribute::CtaTupleReply(tuple(protocol, arrives.reversed())),
        ConntrackAttribute::CtaStatus(Status::Confirmed | answered),
        ConntrackAttribute::CtaTimeout(seconds_left),
        // Both are given even where they change nothing, so that no rule of `nat` is asked later.
        nat(CTA_NAT_DST, leaves.dst, leaves.dst_port),
        nat(CTA_NAT_SRC, leaves.src, leaves.src_port),
    ];
    if protocol == protocol::TCP {
        attributes.push(ConntrackAttribute::CtaProtoInfo(vec![tcp_state(is_answered)]));
    }
    attributes
}

/// Conntrack has not seen the handshake, and so must not judge segments by the windows.
fn tcp_state(is_answered: bool) -> ProtoInfo {
    const SYN_SENT: u8 = 1;
    const ESTABLISHED: u8 = 3;
    const FLAGS_ORIGINAL: u16 = 4;
    const FLAGS_REPLY: u16 = 5;
    const BE_LIBERAL: u8 = 0x08;
    let liberal = |kind| ProtoInfoTCP::Other(DefaultNla::new(kind, vec![BE_LIBERAL; 2]));
    let state = ProtoInfoTCP::State(if is_answered { ESTABLISHED } else { SYN_SENT });
    ProtoInfo::TCP(vec![state, liberal(FLAGS_ORIGINAL), liberal(FLAGS_REPLY)])
}

fn tuple(protocol: u8, tuple: Tuple) -> Vec<conntrack::Tuple> {
    vec![
        conntrack::Tuple::Ip(vec![
            IPTuple::SourceAddress(tuple.src),
            IPTuple::DestinationAddress(tuple.dst),
        ]),
        conntrack::Tuple::Proto(vec![
            ProtoTuple::Protocol(protocol.into()),
            ProtoTuple::SourcePort(tuple.src_port),
            ProtoTuple::DestinationPort(tuple.dst_port),
        ]),
    ]
}

fn nat(kind: u16, address: IpAddr, port: u16) -> ConntrackAttribute {
    const V4_MINIP: u16 = 1;
    const PROTO: u16 = 3;
    const V6_MINIP: u16 = 4;
    const PORT_MIN: u16 = 1;
    let address = match address {
        IpAddr::V4(address) => DefaultNla::new(V4_MINIP, address.octets().into()),
        IpAddr::V6(address) => DefaultNla::new(V6_MINIP, address.octets().into()),
    };
    let port = nested(PROTO, &[DefaultNla::new(PORT_MIN, port.to_be_bytes().into())]);
    ConntrackAttribute::Other(nested(kind, &[address, port]))
}

fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}
