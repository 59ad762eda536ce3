//! Admits a new connection. Every connection that the pipeline routes starts in [`admit`].

use podlane_abi::{Config, DropReason, Path, Route, Side, maps::scalar, protocol};

use crate::{
    exchange,
    family::{Family, global},
    kernel::Skb,
    maps, names, observe,
    packet::{CtClass, Origin, Packet},
    policy, ports, quota,
    shared::Entry,
    table::{self, Insertion},
    track,
};

global! {
    /// Decides whether the connection that `packet.route` describes may start, and records it if
    /// there is room. Returns false if it is refused.
    pub fn admit<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        packet.parties.is_new = true;
        if !policy::permits(skb, packet, config) {
            return false;
        }
        if packet.parties.is_known_reply || packet.origin.flags & Origin::REPLY != 0 {
            packet.route.flags |= Route::INVERTED;
        }
        if packet.ct_class == CtClass::Untracked {
            exchange::note_from_outside(packet, config);
        }
        let outcome = if !packet.is_recorded {
            Ok(())
        } else if let Some(flow) = open(skb, packet, config) {
            take_route(flow, packet);
            track::note(flow, packet, config);
            names::remember(packet);
            if !packet.is_reopened {
                quota::charge(packet);
            }
            Ok(())
        } else {
            go_unrecorded(packet, config)
        };
        packet.passes(outcome)
    }
}

/// The copy takes registers, which would otherwise be saved in a frame that every deep call lies under.
#[inline(never)]
fn take_route<A: Family>(flow: Entry<A>, packet: &mut Packet<A>) {
    flow.copy_route(&mut packet.route);
}

/// Stores both directions of a new connection. On failure, `packet.refusal` says why.
#[inline(always)]
fn open<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let has_room =
        packet.is_reopened || (quota::make_room(packet) && !may_answer_unrecorded(packet));
    let claim = if has_room { ports::claim(skb, packet, config) } else { Insertion::Full };
    packet.refusal = match claim {
        Insertion::Taken => DropReason::NO_FREE_PORT,
        Insertion::NoMemory => DropReason::OUT_OF_MEMORY,
        Insertion::Done | Insertion::Full => DropReason::TABLE_FULL,
    };
    if claim != Insertion::Done {
        return None;
    }
    store_forward(packet, config).inspect(|_| packet.refusal = DropReason::NONE)
}

global! {
    /// Whether the packet may be a pod's reply to a client that is over its share of the table. An entry
    /// for it would be charged to the pod, and would let that client fill the table after all.
    fn may_answer_unrecorded<A>(packet: &Packet<A>) -> bool, else false, {
        let may_be_reply = packet.ct_class != CtClass::New || packet.key.protocol == protocol::UDP;
        may_be_reply
            && packet.now <= maps::scalar(scalar::UNRECORDED_UNTIL)
            && quota::is_over_share(&packet.key.tuple.dst)
            && can_go_unrecorded(packet)
    }
}

#[inline(never)]
fn store_forward<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let insertion = table::insert(&{ packet.key }, &table::fresh(&packet.route, packet, config));
    if insertion == Insertion::NoMemory {
        packet.refusal = DropReason::OUT_OF_MEMORY;
    }
    // After a race this is the winner's entry, and the claim is given up unless it is the same.
    let flow = table::get(&packet.key);
    if flow.is_none_or(|flow| flow.tuple() != packet.route.tuple) {
        table::remove(&packet.key.twin(&packet.route));
    }
    flow
}

/// The stack can carry a connection without an entry if it needs no rewrite, and no policy has to
/// recognise its replies.
#[inline(never)]
fn can_go_unrecorded<A: Family>(packet: &Packet<A>) -> bool {
    // Without an entry, a pod's replies to a client outside the VPC would be taken for SNAT.
    let arrived = &packet.key.tuple;
    let is_from_outside = packet.key.side == Side::WIRE
        && maps::is_pod(arrived.dst)
        && maps::range(arrived.src).snat != 0;
    packet.route.tuple == *arrived && !is_from_outside && !policy::needs_entry(packet)
}

/// Deals with a connection that [`open`] could not store.
#[inline(always)]
fn go_unrecorded<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> Result<(), DropReason> {
    if packet.refusal != DropReason::NO_FREE_PORT {
        observe::table_overflowed(packet, config);
    }
    if packet.is_shortcut && packet.route.path == Path::SERVICE {
        packet.leave_to_netfilter();
    }
    if !can_go_unrecorded(packet) {
        return Err(packet.refusal);
    }
    exchange::note_unrecorded(packet, config);
    if !packet.is_from_stack() {
        packet.route.exit = Side::STACK;
    }
    (packet.route.path, packet.refusal) = (Path::STACK, DropReason::NONE);
    Ok(())
}
