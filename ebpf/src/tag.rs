//! Tells the program that sees a packet leave the stack what only the program that saw it enter knew:
//! whether it is a reply, and the class and the transit set of a client whose address masquerade will
//! hide.
//!
//! Other people's programs can erase a tag, and it has only 16 bits. Each CPU therefore also keeps a
//! note of the last packet from the wire, which serves unless the stack has queued that packet on its way.

use podlane_abi::{LOST_CLASS, Route};

use crate::{
    family::{Family, global},
    kernel::Skb,
    maps,
    packet::{CtClass, LastArrival, Packet},
    rules,
    shared::{Lookup, Shared},
};

/// The tag of a pod's reply. The stack may give it addresses that no entry of the flow table has.
pub const PODS_REPLY: u32 = 0xffff;
/// A tag from the wire has its generation's last bit in this place.
const GENERATION_SHIFT: u32 = 15;
/// It has this bit if the packet is a reply.
const REPLY_BIT: u32 = 0x4000;
/// These bits describe the client, and are never all 0. Most hold its class plus one.
const CLIENT_MASK: u32 = 0x3fff;
/// With this bit, they hold the client's transit set instead, and below that its class.
const SET_BIT: u32 = 0x2000;
const SET_SHIFT: u32 = 8;
const CLASS_MASK: u32 = (1 << SET_SHIFT) - 1;
/// Describes a client whose numbers do not fit.
const UNKNOWN_CLIENT: u32 = SET_BIT - 1;

#[inline(always)]
fn describe_client(class: u32, set: u32) -> u32 {
    if set == 0 {
        class.min(UNKNOWN_CLIENT - 1) + 1
    } else if set < SET_BIT >> SET_SHIFT && class <= CLASS_MASK {
        SET_BIT | set << SET_SHIFT | class
    } else {
        UNKNOWN_CLIENT
    }
}

/// Tags a pod's packet for the stack, whatever the pod itself has put there.
#[inline(always)]
pub fn mark_from_pod<A: Family>(skb: &mut Skb, packet: &Packet<A>) {
    let parties = &packet.parties;
    let is_reply = packet.route.has(Route::REPLY)
        || parties.is_reply
        || (parties.is_known_reply && !parties.is_guarded);
    skb.set_tag(if is_reply { PODS_REPLY } else { 0 });
}

/// Whether [`mark_from_pod`] has taken the packet for a reply, before it crossed the stack.
#[inline(always)]
pub fn is_pods_reply<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    packet.is_from_stack() && skb.tag() == PODS_REPLY
}

global! {
    /// Tags a packet from the wire for the stack. Returns whether it is a reply.
    pub fn mark_from_wire<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let is_reply = match packet.route.flags & (Route::REPLY | Route::INVERTED) {
            Route::REPLY | Route::INVERTED => true,
            0 => packet.parties.is_reply || packet.parties.is_known_reply,
            _ => false,
        };
        let generation = maps::policy_generation();
        let may_open = !is_reply && matches!(packet.ct_class, CtClass::New | CtClass::Untracked);
        let set = if may_open { rules::transit_set(generation, &packet.key.tuple.src) } else { 0 };
        let client = describe_client(rules::class(generation, &packet.key.tuple.src), set);
        let reply_bit = if is_reply { REPLY_BIT } else { 0 };
        skb.set_tag((generation & 1) << GENERATION_SHIFT | reply_bit | client);
        if let Some(last) = A::last_arrival().lookup(0) {
            last.set(LastArrival {
                ifindex: skb.ifindex(),
                now: packet.now,
                size: packet.size,
                seq: packet.seq,
                id: packet.id,
                protocol: packet.key.protocol,
                is_reply: is_reply.into(),
                client: packet.key.tuple.src,
            });
        }
        is_reply
    }
}

/// Adds to `packet.parties` what is known of a packet that has come out of the stack.
#[inline(never)]
pub fn read<A: Family>(skb: &Skb, packet: &mut Packet<A>) {
    let tag = skb.tag();
    packet.parties.is_known_reply |= tag & REPLY_BIT != 0;
    let is_hidden =
        packet.parties.is_masqueraded && packet.parties.tuple.src == packet.key.tuple.src;
    let client = tag & CLIENT_MASK;
    if tag == PODS_REPLY || (client != 0 && !is_hidden) {
        return;
    }
    let is_current = tag >> GENERATION_SHIFT == packet.parties.generation & 1;
    if is_current && client != 0 && client != UNKNOWN_CLIENT {
        (packet.parties.hidden_class, packet.parties.hidden_set) = if client < SET_BIT {
            (client, 0)
        } else {
            ((client & CLASS_MASK) + 1, (client - SET_BIT) >> SET_SHIFT)
        };
    } else if let Some(last) =
        A::last_arrival().lookup(0).filter(|&last| is_same(last, skb, packet))
    {
        packet.parties.is_known_reply |= last.is_reply() != 0;
        if is_hidden {
            packet.parties.tuple.src = last.client();
        }
    } else if client != 0 {
        packet.parties.hidden_class = LOST_CLASS + 1;
    }
}

#[inline(always)]
fn is_same<A: Family>(last: Shared<LastArrival<A>>, skb: &Skb, packet: &Packet<A>) -> bool {
    last.ifindex() == skb.ingress_ifindex()
        && packet.now.wrapping_sub(last.now()) <= 1
        && (last.size(), last.seq()) == (packet.size, packet.seq)
        && (last.id(), last.protocol()) == (packet.id, packet.key.protocol)
}
