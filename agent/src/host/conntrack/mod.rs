//! The kernel's connection tracking, which holds the translations of the stack path.

mod recorder;

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{
        self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
    },
};
use podlane_abi::{IpFamily, protocol, wide::Tuple};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP, NetlinkMessage, NetlinkPayload};

pub use self::recorder::{NewConnection, Recorder};
use super::{netfilter, sysctl};

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub protocol: u8,
    pub original: Tuple,
    pub reply: Tuple,
    pub seconds_left: u32,
    /// For TCP, conntrack's number for its state.
    pub tcp_state: u8,
}

impl Connection {
    fn parse(attributes: &[ConntrackAttribute]) -> Self {
        let (_, none) = tuple(&[]);
        let mut connection =
            Self { protocol: 0, original: none, reply: none, seconds_left: 0, tcp_state: 0 };
        for attribute in attributes {
            match attribute {
                ConntrackAttribute::CtaTupleOrig(parts) => {
                    (connection.protocol, connection.original) = tuple(parts);
                }
                ConntrackAttribute::CtaTupleReply(parts) => connection.reply = tuple(parts).1,
                ConntrackAttribute::CtaTimeout(seconds) => connection.seconds_left = *seconds,
                ConntrackAttribute::CtaProtoInfo(info) => {
                    connection.tcp_state = tcp_state(info).unwrap_or(0);
                }
                _ => {}
            }
        }
        connection
    }
}

fn tcp_state(info: &[ProtoInfo]) -> Option<u8> {
    let ProtoInfo::TCP(fields) = info.first()? else { return None };
    fields
        .iter()
        .find_map(|field| if let ProtoInfoTCP::State(state) = field { Some(*state) } else { None })
}

fn tuple(parts: &[conntrack::Tuple]) -> (u8, Tuple) {
    let any = IpFamily::V4.any();
    let (mut protocol, mut tuple) = (0, Tuple { src: any, dst: any, src_port: 0, dst_port: 0 });
    for part in parts {
        match part {
            conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => tuple.src = address,
                IPTuple::DestinationAddress(address) => tuple.dst = address,
                _ => {}
            }),
            conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match *field {
                ProtoTuple::Protocol(number) => protocol = number.into(),
                ProtoTuple::SourcePort(port) => tuple.src_port = port,
                ProtoTuple::DestinationPort(port) => tuple.dst_port = port,
                _ => {}
            }),
            _ => {}
        }
    }
    (protocol, tuple)
}

/// Calls `visit` with each TCP and UDP connection.
pub fn for_each(mut visit: impl FnMut(Connection)) -> Result<()> {
    dump(|attributes| {
        let connection = Connection::parse(&attributes);
        if [protocol::TCP, protocol::UDP].contains(&connection.protocol) {
            visit(connection);
        }
    })
}

/// Deletes every connection from or to one of `addresses`.
pub fn forget(addresses: &BTreeSet<IpAddr>) -> Result<()> {
    delete(|Connection { original, reply, .. }| {
        [original.src, reply.src].iter().any(|end| addresses.contains(end))
    })
}

pub fn delete(is_unwanted: impl Fn(Connection) -> bool) -> Result<()> {
    let mut doomed = Vec::new();
    dump(|mut attributes| {
        let connection = Connection::parse(&attributes);
        attributes.retain(|attribute| matches!(attribute, ConntrackAttribute::CtaTupleOrig(_)));
        // A request without a tuple would delete every connection.
        if !attributes.is_empty() && is_unwanted(connection) {
            doomed.push((IpFamily::of(connection.original.src), attributes));
        }
    })?;
    doomed.into_iter().try_for_each(|(family, tuple)| {
        let request = netfilter::request(
            netfilter::family(family),
            0,
            ConntrackMessage::Delete(tuple),
            NLM_F_ACK,
        );
        netfilter::exchange(&request, |_| Ok(())).context("cannot delete a conntrack entry")
    })
}

fn dump(mut visit: impl FnMut(Vec<ConntrackAttribute>)) -> Result<()> {
    // Asking would load the module on a node that does without it.
    if sysctl::get("netfilter/nf_conntrack_count").unwrap_or(0) == 0 {
        return Ok(());
    }
    let request = netfilter::request(
        NetfilterProtoFamily::Unspec,
        0,
        ConntrackMessage::Get(vec![]),
        NLM_F_DUMP,
    );
    let read = |bytes: &[u8]| {
        if let NetlinkPayload::InnerMessage(message) =
            NetlinkMessage::<NetfilterMessage>::deserialize(bytes)?.payload
            && let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) =
                message.inner
        {
            visit(attributes);
        }
        Ok(())
    };
    netfilter::exchange(&request, read).context("cannot list conntrack's entries")
}
