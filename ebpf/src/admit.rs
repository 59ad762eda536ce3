//! Admits a new connection. Every connection that the pipeline routes starts in [`admit`].

use core::ops::ControlFlow;

use podlane_abi::{Config, DropReason, Path, Route, Side, State};

use crate::{
    family::{Family, global},
    kernel::{self, Skb},
    maps, observe,
    packet::Packet,
    shared::Entry,
    table::{self, Insertion},
    track,
};

/// Ports are tried at random first, and then in order, which finds the last one of a small range.
const RANDOM_TRIES: u32 = 32;
const TRIES: u32 = 1024;

global! {
    /// Decides whether the connection that `packet.route` describes may start, and records it if
    /// there is room. Returns false if it is refused.
    pub fn admit<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let outcome = if !packet.is_recorded {
            Ok(())
        } else if let Some(flow) = open(skb, packet, config) {
            packet.route = flow.route();
            track::note(flow, packet, config);
            Ok(())
        } else {
            go_unrecorded(packet, config)
        };
        packet.passes(outcome)
    }
}

/// Stores both directions of a new connection. On failure, `packet.refusal` says why.
///
/// The entry for the replies goes in first, and is the claim on the port: the kernel lets only one
/// CPU insert a key. If an older connection has it, this one takes another source port.
#[inline(always)]
fn open<A: Family>(skb: &Skb, packet: &mut Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let mut claim = Insertion::Taken;
    if !packet.route.has(Route::MASQUERADED) {
        claim = claim_replies(packet, config);
    }
    if claim == Insertion::Taken {
        let mut offset = 0;
        kernel::repeat(TRIES, |round| {
            let ports = u32::from(config.last_port.wrapping_sub(config.first_port)) + 1;
            offset = if round < RANDOM_TRIES { kernel::random() } else { offset + 1 } % ports;
            #[allow(
                clippy::cast_possible_truncation,
                reason = "it is less than the number of ports"
            )]
            let port = config.first_port.wrapping_add(offset as u16);
            packet.route.tuple.src_port = port;
            // The node's idle sockets have no entry, and still must get their replies.
            if !skb.has_socket(&packet.route.tuple.reversed(), packet.key.protocol) {
                claim = claim_replies(packet, config);
            }
            if claim == Insertion::Taken && round < RANDOM_TRIES + ports {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
    }
    packet.refusal =
        if claim == Insertion::Taken { DropReason::NO_FREE_PORT } else { DropReason::TABLE_FULL };
    if claim != Insertion::Done {
        return None;
    }
    let flow = store_forward(packet, config)?;
    packet.refusal = DropReason::NONE;
    Some(flow)
}

global! {
    fn claim_replies<A>(packet: &Packet<A>, config: &Config<A>) -> Insertion, else Insertion::Full, {
        let key = packet.key.twin(&packet.route);
        if let Some(holder) = table::get(key) {
            let has_ended = holder.expires() < packet.now || table::is_stale(&key, holder, config);
            if !has_ended && table::answers(holder, &packet.key) {
                // Another CPU is opening the same connection.
                return Insertion::Done;
            }
            if !has_ended && holder.state() != State::CLOSED {
                return Insertion::Taken;
            }
            table::forget(&key, &holder.route());
        }
        table::store_twin(packet, config)
    }
}

#[inline(never)]
fn store_forward<A: Family>(packet: &Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    table::insert(packet.key, &table::fresh(&packet.route, packet, config));
    // After a race this is the winner's entry, and the claim is given up unless it is the same.
    let flow = table::get(packet.key);
    if flow.is_none_or(|flow| flow.tuple() != packet.route.tuple) {
        table::remove(packet.key.twin(&packet.route));
    }
    flow
}

/// Deals with a connection that [`open`] could not store. The stack can carry it if it needs no
/// rewrite.
#[inline(always)]
fn go_unrecorded<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> Result<(), DropReason> {
    if packet.refusal == DropReason::TABLE_FULL {
        observe::table_overflowed(packet, config);
    }
    // Without an entry, a pod's replies to a client outside the VPC would be taken for SNAT.
    let arrived = packet.key.tuple;
    let is_from_outside = packet.key.side == Side::WIRE
        && maps::is_pod(arrived.dst)
        && maps::range(arrived.src).snat != 0;
    if packet.route.tuple != arrived || is_from_outside {
        return Err(packet.refusal);
    }
    if !packet.is_from_stack() {
        packet.route.exit = Side::STACK;
    }
    (packet.route.path, packet.refusal) = (Path::STACK, DropReason::NONE);
    Ok(())
}
