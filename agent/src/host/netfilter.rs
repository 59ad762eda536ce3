//! Blocking requests to netfilter over netlink.

use anyhow::Result;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use podlane_abi::IpFamily;
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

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

/// Sends requests that end in a dump or one acknowledgement, and calls `visit` with each message of
/// the answer. That something is not there is no error.
pub fn exchange(requests: &[u8], mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(requests, 0)?;
    loop {
        let (bytes, _) = socket.recv_from_full()?;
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
                    0 | libc::ENOENT => Ok(()),
                    errno => Err(std::io::Error::from_raw_os_error(errno).into()),
                };
            }
            visit(&rest[..length])?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
