//! Admits a new connection. Every connection that the pipeline routes starts in [`admit`].

use podlane_abi::{Config, DropReason, Path, Route, Side};

use crate::{
    exchange,
    family::{Family, global},
    kernel::Skb,
    maps, observe,
    packet::Packet,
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
        if packet.parties.is_known_reply || packet.origin.is_pods_reply() {
            packet.route.flags |= Route::INVERTED;
        }
        let outcome = if !packet.is_recorded {
            Ok(())
        } else if let Some(flow) = open(skb, packet, config) {
            flow.copy_route(&mut packet.route);
            track::note(flow, packet, config);
            Ok(())
        } else {
            go_unrecorded(packet, config)
        };
        packet.passes(outcome)
    }
}

/// Stores both directions of a new connection. On failure, `packet.refusal` says why.
#[inline(always)]
fn open<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let has_room = packet.is_reopened || quota::make_room(packet);
    let claim = if has_room { ports::claim(skb, packet, config) } else { Insertion::Full };
    packet.refusal =
        if claim == Insertion::Taken { DropReason::NO_FREE_PORT } else { DropReason::TABLE_FULL };
    if claim != Insertion::Done {
        return None;
    }
    let flow = store_forward(packet, config)?;
    if !packet.is_reopened {
        quota::charge(packet);
    }
    packet.refusal = DropReason::NONE;
    Some(flow)
}

#[inline(never)]
fn store_forward<A: Family>(packet: &Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    table::insert(&{ packet.key }, &table::fresh(&packet.route, packet, config));
    // After a race this is the winner's entry, and the claim is given up unless it is the same.
    let flow = table::get(&packet.key);
    if flow.is_none_or(|flow| flow.tuple() != packet.route.tuple) {
        table::remove(&packet.key.twin(&packet.route));
    }
    flow
}

/// Deals with a connection that [`open`] could not store. The stack can carry it if it needs no
/// rewrite, and no policy has to recognise its replies.
#[inline(always)]
fn go_unrecorded<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> Result<(), DropReason> {
    if packet.refusal == DropReason::TABLE_FULL {
        observe::table_overflowed(packet, config);
    }
    // Without an entry, a pod's replies to a client outside the VPC would be taken for SNAT.
    let arrived = &packet.key.tuple;
    let is_from_outside = packet.key.side == Side::WIRE
        && maps::is_pod(arrived.dst)
        && maps::range(arrived.src).snat != 0;
    if packet.route.tuple != *arrived || is_from_outside || policy::needs_entry(packet) {
        return Err(packet.refusal);
    }
    exchange::note_unrecorded(packet, config);
    if !packet.is_from_stack() {
        packet.route.exit = Side::STACK;
    }
    (packet.route.path, packet.refusal) = (Path::STACK, DropReason::NONE);
    Ok(())
}
