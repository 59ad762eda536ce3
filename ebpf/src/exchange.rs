//! Recognises replies that the flow table cannot: those of the protocols that it does not hold, and
//! those of UDP flows that it had no room for.

use podlane_abi::{Config, FlowKey, Hook, Route, Side, State, maps::scalar, protocol};

use crate::{
    family::{Family, global},
    maps,
    packet::{CtClass, Packet},
    rules,
    shared::Lookup,
};

/// The key under which a packet is noted, whichever program sees it.
#[inline(always)]
pub fn key<A: Family>(packet: &Packet<A>, is_reversed: bool) -> FlowKey<A> {
    let tuple = if is_reversed { packet.key.tuple.reversed() } else { packet.key.tuple };
    FlowKey::new(tuple, packet.key.protocol, Side::POD)
}

global! {
    /// Notes in `packet.parties` whether the packet is a reply, and returns that.
    pub fn recognise_reply<A>(packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        packet.parties.is_reply =
            packet.route.has(Route::REPLY) || (packet.ct_class == CtClass::Untracked && answers(packet));
        let may_be_unrecorded = packet.parties.is_new
            && packet.key.protocol == protocol::UDP
            && packet.now <= maps::scalar(scalar::UNRECORDED_UNTIL);
        packet.parties.is_known_reply = packet.route.has(Route::INVERTED)
            || (may_be_unrecorded && answers(packet) && renew(packet, config, true));
        packet.parties.is_reply
    }
}

/// Expects replies to a packet of a protocol that the flow table does not hold, if any rule could
/// deny them.
#[inline(always)]
pub fn note_untracked<A: Family>(packet: &Packet<A>, config: &Config<A>) {
    let parties = &packet.parties;
    if parties.is_guarded
        || parties.is_audited
        || parties.is_reply
        || (!parties.is_known_reply && rules::could_deny_replies(packet))
    {
        renew(packet, config, parties.is_reply);
    }
}

/// Expects a pod's replies to a packet from outside the VPC, which would otherwise seem to lack SNAT.
#[inline(always)]
pub fn note_from_outside<A: Family>(packet: &Packet<A>, config: &Config<A>) {
    if packet.hook == Hook::TO_POD
        && !answers(packet)
        && maps::range(packet.key.tuple.src).snat != 0
    {
        renew(packet, config, false);
    }
}

/// Expects replies to a datagram that goes without an entry, so that the rules of the remote end do not
/// take them for a new connection.
#[inline(always)]
pub fn note_unrecorded<A: Family>(packet: &Packet<A>, config: &Config<A>) {
    if packet.parties.generation != 0
        && packet.key.protocol == protocol::UDP
        && !packet.route.has(Route::INVERTED)
    {
        renew(packet, config, false);
    }
}

/// Expects no more replies to a packet that was noted on its way into the stack, and is denied now.
#[inline(never)]
pub fn forget<A: Family>(packet: &Packet<A>) {
    let _ = A::exchanges().remove(key(packet, false));
}

/// Whether the packet is the reply to one that has been noted.
#[inline(never)]
pub fn answers<A: Family>(packet: &Packet<A>) -> bool {
    is_noted(packet, true)
}

/// Whether a packet like this one has been noted.
#[inline(never)]
pub fn is_under_way<A: Family>(packet: &Packet<A>) -> bool {
    is_noted(packet, packet.parties.is_reply)
}

#[inline(always)]
fn is_noted<A: Family>(packet: &Packet<A>, is_reply: bool) -> bool {
    A::exchanges().lookup(key(packet, is_reply)).is_some_and(|until| packet.now <= until.get())
}

/// Returns whether the exchange is noted. If not, a reply is judged as if it opened a connection.
#[inline(never)]
fn renew<A: Family>(packet: &Packet<A>, config: &Config<A>, is_reply: bool) -> bool {
    let (key, until) = (key(packet, is_reply), packet.now + config.timeout(State::STREAM));
    match A::exchanges().lookup(key) {
        Some(known) => {
            known.set(until);
            true
        }
        None => A::exchanges().insert(key, until, 0).is_ok(),
    }
}
