//! Tells the program that sees a packet leave the stack what only the program that saw it enter knew: its
//! link, whether it is a reply, and its addresses, which netfilter may change.
//!
//! Other people's rules and filters can write every field that stays with a packet. So each CPU keeps
//! notes of the last packets that it has handed to the stack, and a note counts only for a packet that
//! matches it. The CPU's newest note serves unless the stack has queued the packet on its way. For that
//! case, the packet's `tc_index` says where its note is.

use podlane_abi::{Hook, Route};

use crate::{
    cpu_state::ARRIVALS,
    family::{Family, global},
    ip::Part,
    kernel,
    packet::{Arrival, Origin, Packet},
    shared::Shared,
};

/// For how many seconds a note counts. The kernel waits that long for a neighbour's MAC.
const LIFETIME: u32 = 3;

global! {
    /// Notes a packet that is about to enter the stack. Returns false if the maps are missing.
    pub fn note<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let Some(state) = Shared::of_this_cpu(A::cpu_state()) else { return false };
        let place = state.newest_arrival() % (ARRIVALS - 1) + 1;
        state.set_newest_arrival(place);
        state.arrival(place).set(Arrival {
            link: skb.ifindex(),
            now: packet.now,
            length_or_seq: length_or_seq(packet),
            id: packet.id,
            protocol: packet.key.protocol,
            flags: flags(packet),
            client: packet.key.tuple.src,
            server: packet.key.tuple.dst,
            server_port: packet.key.tuple.dst_port,
        });
        skb.set_tc_index(kernel::cpu() * ARRIVALS + place);
        true
    }
}

#[inline(always)]
fn flags<A: Family>(packet: &Packet<A>) -> u8 {
    let parties = &packet.parties;
    let reply = if packet.hook == Hook::FROM_POD {
        let is_reply = packet.route.has(Route::REPLY)
            || parties.is_reply
            || (parties.is_known_reply && !parties.is_guarded);
        if is_reply { Origin::REPLY | Origin::PODS_REPLY } else { 0 }
    } else {
        match packet.route.flags & (Route::REPLY | Route::INVERTED) {
            Route::REPLY | Route::INVERTED => Origin::REPLY,
            0 if parties.is_reply || parties.is_known_reply => Origin::REPLY,
            _ => 0,
        }
    };
    let flag = |is_set: bool, flag: u8| u8::from(is_set) * flag;
    reply
        | flag(packet.part != Part::Whole, Origin::FRAGMENT)
        | flag(packet.has_had_entry(), Origin::UNDER_WAY)
        | flag(parties.has_audited_denial, Origin::AUDITED)
        | flag(packet.hook == Hook::FROM_POD, Origin::OF_POD)
        | flag(packet.hook == Hook::FROM_LINK, Origin::BY_OTHER_LINK)
}

#[inline(always)]
fn length_or_seq<A: Family>(packet: &Packet<A>) -> u32 {
    if packet.tcp_length == 0 { packet.size } else { packet.seq }
}

global! {
    /// Fills in `packet.origin` for a packet that has come out of the stack. Returns whether its note
    /// was found.
    pub fn recall<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let link = skb.ingress_ifindex();
        // Conntrack joins IPv6 fragments and makes them again, and the new ones do not have their link.
        // Only the node's own have a socket.
        let has_lost_link = link == 0 && packet.part != Part::Whole && !skb.has_owner();
        packet.origin.link = if has_lost_link { Origin::UNKNOWN_LINK } else { link };
        if packet.origin.link == 0 {
            return false;
        }
        let own = Shared::of_this_cpu(A::cpu_state());
        let has_newest = own.is_some_and(|state| adopt(packet, state.arrival(state.newest_arrival())));
        let named = Shared::of_cpu(A::cpu_state(), skb.tc_index() / ARRIVALS);
        named.is_some_and(|state| adopt(packet, state.arrival(skb.tc_index() % ARRIVALS))) || has_newest
    }
}

/// Takes over what a note says, if it is the packet's. If two notes match and disagree, neither is believed.
#[inline(never)]
fn adopt<A: Family>(packet: &mut Packet<A>, note: Shared<Arrival<A>>) -> bool {
    if !is_for(packet, note) {
        return false;
    }
    let origin = &mut packet.origin;
    if !origin.is_noted {
        (origin.link, origin.client, origin.flags) = (note.link(), note.client(), note.flags());
        (origin.server, origin.server_port, origin.is_noted) =
            (note.server(), note.server_port(), true);
        return true;
    }
    origin.flags &= note.flags();
    if origin.client != note.client() {
        origin.client = A::ANY;
    }
    true
}

/// Compares the fields that netfilter's NAT leaves alone.
#[inline(always)]
fn is_for<A: Family>(packet: &Packet<A>, note: Shared<Arrival<A>>) -> bool {
    let is_fragmented = packet.part != Part::Whole || note.flags() & Origin::FRAGMENT != 0;
    // IPv6 fragments that are made again get a new id.
    let keeps_id = !is_fragmented || A::HAS_CHECKSUM;
    (note.link() == packet.origin.link || packet.origin.link == Origin::UNKNOWN_LINK)
        && packet.now.wrapping_sub(note.now()) <= LIFETIME
        && note.protocol() == packet.key.protocol
        && (is_fragmented || note.length_or_seq() == length_or_seq(packet))
        && (!keeps_id || note.id() == packet.id)
}
