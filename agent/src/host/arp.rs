//! Asks for a MAC on one VLAN of a link. The kernel would need a VLAN link for that.

use std::{
    io::{self, Read},
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, NetSlice, PacketBuilder, SlicedPacket,
    VlanId,
};
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

const ATTEMPTS: u32 = 3;
const PATIENCE: Duration = Duration::from_millis(300);

/// Asks for `target`'s MAC in the name of `sender`. This blocks.
pub fn resolve(
    (link, vlan): (u32, u8),
    (mac, sender): ([u8; 6], Ipv4Addr),
    target: Ipv4Addr,
) -> Result<[u8; 6]> {
    let (hardware, protocol) = (ArpHardwareId::ETHERNET, EtherType::IPV4);
    let [from, to] = [sender, target].map(|address| address.octets());
    let arp = ArpPacket::new(hardware, protocol, ArpOperation::REQUEST, &mac, &from, &[0; 6], &to)?;
    let mut request = Vec::new();
    let frame = PacketBuilder::ethernet2(mac, [0xff; 6]).single_vlan(VlanId::try_new(vlan.into())?);
    frame.arp(arp).write(&mut request)?;

    let (mut socket, mut received) = (open(link)?, [0; 128]);
    for _ in 0..ATTEMPTS {
        socket.send(&request)?;
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline
            && let Ok(length) = socket.read(&mut received)
        {
            if let Some(NetSlice::Arp(reply)) =
                SlicedPacket::from_ethernet(&received[..length]).ok().and_then(|it| it.net)
                && reply.operation() == ArpOperation::REPLY
                && (reply.sender_protocol_addr(), reply.target_protocol_addr())
                    == (&to[..], &from[..])
            {
                return Ok(reply.sender_hw_addr().try_into()?);
            }
        }
    }
    bail!("{target} does not answer ARP on the VLAN {vlan}")
}

/// Only a socket for all protocols gets the frames of a VLAN that has no link, so a filter picks ARP.
#[expect(unsafe_code, reason = "socket2 has no constructor for a link's address")]
fn open(link: u32) -> io::Result<Socket> {
    const ALL_PROTOCOLS: u16 = 3_u16.to_be();
    const ONLY_ARP: [SockFilter; 4] = [
        SockFilter::new(0x28, 0, 0, 12),     // Load the EtherType.
        SockFilter::new(0x15, 0, 1, 0x0806), // Unless it is ARP's, skip one.
        SockFilter::new(0x06, 0, 0, 128),    // Keep the frame.
        SockFilter::new(0x06, 0, 0, 0),      // Drop it.
    ];
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(Protocol::from(0)))?;
    socket.attach_filter(&ONLY_ARP)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut storage = SockAddrStorage::zeroed();
    let length = storage.size_of();
    // SAFETY: `sockaddr_ll` is one of the kinds of address that the storage can hold.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET.try_into().map_err(io::Error::other)?;
    (address.sll_protocol, address.sll_ifindex) = (ALL_PROTOCOLS, link.cast_signed());
    // SAFETY: the storage is initialised, and its family says what it holds.
    socket.bind(&unsafe { SockAddr::new(storage, length) })?;
    Ok(socket)
}
