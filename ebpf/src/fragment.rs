//! Gives all the fragments of a datagram the route of the first, which alone has the ports.

use podlane_abi::{Addr, Datagram, DatagramKey, DropReason};

use crate::{
    kernel::in_place,
    maps::DATAGRAMS,
    packet::{Packet, Part, Role},
};

/// Seconds between a datagram's fragments. Its id is soon used again.
const PATIENCE: u32 = 3;

#[inline(always)]
fn key(packet: &Packet) -> DatagramKey {
    let arrived = &packet.key;
    DatagramKey {
        src: arrived.tuple.src,
        dst: arrived.tuple.dst,
        id: packet.id,
        protocol: arrived.protocol,
        side: arrived.side,
    }
}

#[inline(always)]
fn find(key: &DatagramKey, now: u32) -> Option<&'static mut Datagram> {
    in_place(DATAGRAMS.get_ptr_mut(key)).filter(|datagram| datagram.expires >= now)
}

/// Lends a later fragment the ports of its first, if that has been here.
#[inline(never)]
pub fn recall(packet: &mut Packet) {
    if let Some(datagram) = find(&key(packet), packet.now)
        && datagram.early_src == Addr::ANY
    {
        (packet.key.tuple.src_port, packet.key.tuple.dst_port) =
            (datagram.src_port, datagram.dst_port);
        packet.role = Role::Continues;
    }
}

/// Notes a routed fragment for the others.
///
/// One that is ahead of its first was routed by its addresses alone. That is right for plain
/// connections and for SNAT on the way out. If the first shows otherwise, the datagram is lost.
#[inline(never)]
pub fn remember(packet: &Packet) -> Result<(), DropReason> {
    let (key, arrived, left) = (key(packet), &packet.key.tuple, &packet.route.tuple);
    let early_src = match (packet.part, packet.role) {
        (Part::Later, Role::Untracked) => left.src,
        (Part::Later, _) | (_, Role::Untracked | Role::Reports) => return Ok(()),
        _ => Addr::ANY,
    };
    let was_misrouted = packet.part == Part::First
        && find(&key, packet.now).is_some_and(|early| {
            early.early_src != Addr::ANY && (early.early_src != left.src || arrived.dst != left.dst)
        });
    let expires = packet.now + PATIENCE;
    // Without the entry, the other fragments are routed by their addresses.
    let _ = DATAGRAMS.insert(
        key,
        Datagram { src_port: arrived.src_port, dst_port: arrived.dst_port, early_src, expires },
        0,
    );
    if was_misrouted { Err(DropReason::FRAGMENT_ORDER) } else { Ok(()) }
}
