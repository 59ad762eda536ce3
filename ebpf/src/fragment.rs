//! Gives all the fragments of a datagram the route of the first, which alone has the ports.

use core::ops::ControlFlow;

use podlane_abi::{Datagram, DatagramKey, DropReason};

use crate::{
    family::{Family, global},
    ip::Part,
    kernel::{self, Skb},
    maps::HELD_FRAGMENT_SLOTS,
    packet::{CtClass, HeldFragment, Packet},
    shared::{Lookup, Shared},
};

/// The fragments of one datagram that are held. The largest has 45 on a path of 1500 bytes.
const MOST_HELD: u16 = 64;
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
        packet.ct_class = CtClass::MidStream;
    }
}

/// Notes a routed fragment for the others. Returns true if it is a first fragment that has been
/// sent round again, ahead of copies of those that came too early.
#[inline(always)]
pub fn is_replayed<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Result<bool, DropReason> {
    match (packet.part, packet.ct_class) {
        (Part::Later, CtClass::Untracked) => {
            note_early(skb, packet);
            Ok(false)
        }
        (Part::Later, _) | (_, CtClass::Untracked | CtClass::IcmpError) => Ok(false),
        _ => match note_first(skb, packet) {
            First::InOrder => Ok(false),
            First::Replayed => Ok(true),
            First::TooLate => Err(DropReason::FRAGMENT_ORDER),
        },
    }
}

/// The buffer is a ring in which each datagram starts at a place of its own. Later fragments
/// overwrite what is there, which bounds the memory.
#[inline(always)]
fn slot<A: Family>(packet: &Packet<A>, number: u32) -> Option<Shared<HeldFragment<A>>> {
    let start =
        packet.key.tuple.src.words().fold(u32::from(packet.id.swap_bytes()), u32::wrapping_add);
    A::held_fragments().lookup(start.wrapping_mul(11).wrapping_add(number) % HELD_FRAGMENT_SLOTS)
}

global! {
    /// A fragment that is ahead of its first was routed by its addresses alone. That is right for
    /// plain connections and for SNAT on the way out. In case the first shows otherwise, a copy is
    /// held. Returns whether it is.
    fn note_early<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let key = key(packet);
        let note = find(key, packet.now);
        if note.is_some_and(|note| note.early_src == A::ANY) {
            // The first has just passed on another CPU, and its note must stay.
            return false;
        }
        let earlier = note.map_or(0, |early| early.src_port);
        let is_held = !packet.is_from_stack()
            && earlier < MOST_HELD
            && slot(packet, earlier.into()).is_some_and(|slot| slot.hold(skb, key));
        let datagram = Datagram {
            src_port: earlier + u16::from(is_held),
            dst_port: 0,
            early_src: packet.route.tuple.src,
            expires: packet.now + TIMEOUT,
        };
        // Without the entry, the other fragments are routed by their addresses.
        let _ = A::datagrams().insert(key, datagram, 0);
        is_held
    }
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum First {
    /// No other fragment has gone the wrong way.
    InOrder,
    Replayed,
    /// Others have gone the wrong way, and there are no copies.
    TooLate,
}

global! {
    /// Leaves the ports of a first fragment for the others.
    pub fn note_first<A>([skb], packet: &Packet<A>) -> First, else First::TooLate, {
        let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
        // An `Option` would leave registers unset, which the verifier does not let the compiler spill.
        let (early_src, held) = find(key(packet), packet.now).map_or((A::ANY, 0), |note| (note.early_src, note.src_port));
        let is_misrouted = early_src != A::ANY && (early_src != left.src || arrived.dst != left.dst);
        let (src_port, dst_port, expires) = (arrived.src_port, arrived.dst_port, packet.now + TIMEOUT);
        let datagram = Datagram { src_port, dst_port, early_src: A::ANY, expires };
        // Without the entry a replay would never end.
        let is_noted = A::datagrams().insert(key(packet), datagram, 0).is_ok();
        if !is_misrouted {
            return First::InOrder;
        }
        if held == 0 || !is_noted {
            return First::TooLate;
        }
        skb.receive_again();
        kernel::repeat(held.min(MOST_HELD).into(), |number| {
            let slot = slot(packet, number).filter(|slot| slot.key() == key(packet));
            if slot.is_some_and(|slot| slot.restore(skb)) {
                skb.receive_again();
            }
            ControlFlow::Continue(())
        });
        First::Replayed
    }
}
