//! Gives all the fragments of a datagram the route of the first, which alone has the ports.

use podlane_abi::{Datagram, DatagramKey, DropReason};

use crate::{
    family::Family,
    ip::Part,
    packet::{Packet, Role},
    shared::Lookup,
};

/// Seconds between a datagram's fragments. Its id is soon used again.
const TIMEOUT: u32 = 3;

#[inline(always)]
fn key<A: Family>(packet: &Packet<A>) -> DatagramKey<A> {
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
fn find<A: Family>(key: DatagramKey<A>, now: u32) -> Option<Datagram<A>> {
    A::datagrams().read(key).filter(|datagram| datagram.expires >= now)
}

/// Lends a later fragment the ports of its first, if that has been here.
#[inline(never)]
pub fn recall<A: Family>(packet: &mut Packet<A>) {
    if let Some(datagram) = find(key(packet), packet.now)
        && datagram.early_src == A::ANY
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
pub fn remember<A: Family>(packet: &Packet<A>) -> Result<(), DropReason> {
    let (key, arrived, left) = (key(packet), &packet.key.tuple, &packet.route.tuple);
    let early_src = match (packet.part, packet.role) {
        (Part::Later, Role::Untracked) => left.src,
        (Part::Later, _) | (_, Role::Untracked | Role::Reports) => return Ok(()),
        _ => A::ANY,
    };
    let was_misrouted = packet.part == Part::First
        && find(key, packet.now).is_some_and(|early| {
            early.early_src != A::ANY && (early.early_src != left.src || arrived.dst != left.dst)
        });
    let expires = packet.now + TIMEOUT;
    // Without the entry, the other fragments are routed by their addresses.
    let _ = A::datagrams().insert(
        key,
        Datagram { src_port: arrived.src_port, dst_port: arrived.dst_port, early_src, expires },
        0,
    );
    if was_misrouted { Err(DropReason::FRAGMENT_ORDER) } else { Ok(()) }
}
