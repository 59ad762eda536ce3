//! Blocking requests to netfilter over netlink.

use std::io;

use anyhow::Result;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use podlane_abi::IpFamily;
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};
use rustix::net::sockopt;

/// A socket's usual buffer takes requests up to this size.
const LARGE_REQUEST: usize = 64 << 10;

/// The bytes of one request. `resource` names a subsystem where a batch begins or ends.
pub fn request(
    family: NetfilterProtoFamily,
    resource: u16,
    body: impl Into<NetfilterMessageInner>,
    flags: u16,
) -> Vec<u8> {
    let mut message = NetlinkMessage::from(NetfilterMessage::new(
        NetfilterHeader::new(family, 0, resource),
        body,
    ));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

pub fn family(family: IpFamily) -> NetfilterProtoFamily {
    family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6)
}

/// Does [`Session::exchange`] on a socket of its own. That something is not there is no error.
pub fn exchange(requests: &[u8], visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    unless_missing(Session::open()?.exchange(requests, visit))
}

pub fn unless_missing(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) => Ok(()),
        _ => Err(error),
    })
}

pub struct Session(Socket);

impl Session {
    pub fn open() -> Result<Self> {
        Ok(Self(Socket::new(NETLINK_NETFILTER)?))
    }

    /// Sends requests that end in a dump or one acknowledgement, and calls `visit` with each message of
    /// the answer.
    pub fn exchange(
        &self,
        requests: &[u8],
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        // A transaction has to be sent in one piece.
        if requests.len() > LARGE_REQUEST {
            sockopt::set_socket_send_buffer_size_force(&self.0, requests.len())?;
        }
        self.0.send(requests, 0)?;
        loop {
            let (bytes, _) = self.0.recv_from_full()?;
            let mut rest = bytes.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest)?;
                let length = message.length() as usize;
                if [NLMSG_DONE, NLMSG_ERROR].contains(&message.message_type()) {
                    return match message
                        .payload()
                        .first_chunk()
                        .map_or(0, |&code| -i32::from_ne_bytes(code))
                    {
                        0 => Ok(()),
                        errno => Err(io::Error::from_raw_os_error(errno).into()),
                    };
                }
                visit(&rest[..length])?;
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
