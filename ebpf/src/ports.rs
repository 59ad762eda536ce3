//! Chooses a new connection's source port.
//!
//! A port is claimed by inserting the entry for the replies: the kernel lets only one CPU insert a
//! key.

use core::ops::ControlFlow;

use podlane_abi::{Config, Flow, FlowKey, Route, Side, State, Tuple, protocol};

use crate::{
    family::{Family, global},
    kernel::{self, Skb},
    packet::Packet,
    shared::{Entry, Lookup},
    table::{self, Insertion},
};

/// Ports are tried at random first, and then in order, which finds the last one of a small range.
const RANDOM_TRIES: u32 = 32;
/// With nine tenths of a range taken, about one port in fifteen is both free and open to a client.
const TRIES: u32 = 192;
/// For the rest of the second in which a client's search for the same destination has failed.
const TRIES_AFTER_FAILURE: u32 = 40;

/// In a smaller range, a client may have every port.
const FEWEST_SHARED_PORTS: u32 = 256;

/// The first and the last port that a connection may get. A privileged port stays one, in the classes
/// that netfilter has, because NFS servers demand that.
#[inline(always)]
fn bounds<A: Family>(packet: &Packet<A>, config: &Config<A>) -> (u16, u16) {
    let has_ports = matches!(packet.key.protocol, protocol::TCP | protocol::UDP);
    match packet.key.tuple.src_port {
        0..512 if has_ports => (1, 511),
        512..1024 if has_ports => (600, 1023),
        _ => (config.first_port, config.last_port),
    }
}

/// Each client goes without an eighth of the ports, which its address picks. It can therefore never use
/// up those of another client.
#[inline(always)]
fn is_left_to_others<A: Family>(client: A, port: u16) -> bool {
    let mix = |hash: u32, word: u32| (hash ^ word).wrapping_mul(0x9e37_79b1).rotate_left(15);
    mix(mix(client.words().fold(0, mix), port.into()), 0).trailing_zeros() >= 3
}

/// Names a connection by its client and its server, whichever way it takes.
#[inline(always)]
fn ends<A: Family>(arrived: &Tuple<A>, left: &Tuple<A>) -> FlowKey<A> {
    FlowKey::new(Tuple { src: arrived.src, src_port: arrived.src_port, ..*left }, 0, Side::POD)
}

/// Notes the port of a translated connection whose entry is being replaced. The new entry gets the
/// same one, so the server sees no change, as with conntrack.
#[inline(never)]
pub fn remember<A: Family>(arrived: &Tuple<A>, flow: Entry<A>) {
    let left = flow.tuple();
    // Without the note, it gets another port.
    let _ = A::port_notes().insert(ends(arrived, &left), u32::from(left.src_port), 0);
}

/// Removes the note of [`remember`], and returns its port or 0.
#[inline(never)]
fn take_earlier_port<A: Family>(packet: &Packet<A>) -> u16 {
    let ends = &ends(&packet.key.tuple, &packet.route.tuple);
    let Some(port) = A::port_notes().read(*ends) else { return 0 };
    let _ = A::port_notes().remove(ends);
    port.try_into().unwrap_or(0)
}

/// Gives `packet.route` a source port, and stores the entry for the replies.
#[inline(always)]
pub fn claim<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> Insertion {
    if !packet.route.has(Route::MASQUERADED) || choose_preferred(skb, packet, config) {
        let claim = claim_replies(packet, config);
        if claim != Insertion::Taken {
            return claim;
        }
    }
    if search(skb, packet, config) { claim_replies(packet, config) } else { Insertion::Taken }
}

global! {
    /// Picks the port that a translated connection had before, or else its own if the settings say
    /// so. Returns false if there is no such port.
    fn choose_preferred<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let port = match take_earlier_port(packet) {
            0 if config.keeps_ports != 0 => packet.key.tuple.src_port,
            0 => return false,
            earlier => earlier,
        };
        packet.route.tuple.src_port = port;
        let (first, last) = bounds(packet, config);
        (first..=last).contains(&port)
            && free_from(packet, config) == NOW
            && !has_socket(skb, packet)
    }
}

/// The node's idle sockets have no entry, and still must get their replies.
#[inline(never)]
fn has_socket<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    skb.has_socket(&packet.route.tuple.reversed(), packet.key.protocol)
}

/// What a client's connections that compete for the same ports have in common.
#[inline(always)]
fn destination<A: Family>(packet: &Packet<A>) -> FlowKey<A> {
    let tuple = Tuple { src: packet.key.tuple.src, src_port: 0, ..packet.route.tuple };
    FlowKey { tuple, ..packet.key }
}

#[inline(never)]
fn has_just_failed<A: Family>(packet: &Packet<A>) -> bool {
    A::port_notes().read(destination(packet)) == Some(packet.now)
}

#[inline(never)]
fn note_failure<A: Family>(packet: &Packet<A>) {
    // Without the note, the next search only takes longer.
    let _ = A::port_notes().insert(destination(packet), packet.now, 0);
}

const NOW: u32 = 0;
const NEVER: u32 = u32::MAX;

global! {
    /// From which second the port in `packet.route` is free. After an orderly close the server may
    /// still hold the connection in `TIME_WAIT`, and would ignore a SYN from another client.
    fn free_from<A>(packet: &Packet<A>, config: &Config<A>) -> u32, else NEVER, {
        let key = packet.key.twin(&packet.route);
        match table::search(&key) {
            None => NOW,
            Some(holder) if holder.expires() < packet.now || table::answers(holder, &packet.key) => NOW,
            Some(holder) if holder.state() == State::CLOSED => {
                if holder.sent() & Flow::SENT_EITHER_FIN == 0 { NOW } else { holder.expires() }
            }
            // Checking for a departed pod costs two more lookups, so it is done only after a change.
            Some(holder) if holder.epoch() != packet.epoch && table::is_stale(&key, holder, config) => NOW,
            Some(_) => NEVER,
        }
    }
}

global! {
    /// Puts a free port into `packet.route`, or failing that, the one that has rested longest.
    /// Returns false if it finds neither.
    fn search<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        packet.search.best_from = NEVER;
        let has_failed = has_just_failed(packet);
        kernel::repeat(if has_failed { TRIES_AFTER_FAILURE } else { TRIES }, |round| {
            let (first, last) = bounds(packet, config);
            let ports = u32::from(last.wrapping_sub(first)) + 1;
            let offset = if round < RANDOM_TRIES { kernel::random() } else { packet.search.offset + 1 };
            packet.search.offset = offset % ports;
            #[allow(clippy::cast_possible_truncation, reason = "it is less than the number of ports")]
            let port = first.wrapping_add(packet.search.offset as u16);
            packet.route.tuple.src_port = port;
            if ports >= FEWEST_SHARED_PORTS && is_left_to_others(packet.key.tuple.src, port) {
                return ControlFlow::Continue(());
            }
            let from = free_from(packet, config);
            if from < packet.search.best_from && !has_socket(skb, packet) {
                (packet.search.best_from, packet.search.best) = (from, port);
            }
            if packet.search.best_from == NOW || round >= RANDOM_TRIES + ports {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        packet.route.tuple.src_port = packet.search.best;
        if packet.search.best_from == NEVER && !has_failed {
            note_failure(packet);
        }
        packet.search.best_from != NEVER
    }
}

#[inline(always)]
fn claim_replies<A: Family>(packet: &Packet<A>, config: &Config<A>) -> Insertion {
    match vacate(packet, config) {
        Occupant::None => table::store_reply_entry(packet, config),
        Occupant::SameConnection => Insertion::Done,
        Occupant::Another => Insertion::Taken,
    }
}

/// Who has the key of a connection's replies.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Occupant {
    None,
    /// Another CPU is opening the same connection.
    SameConnection,
    Another,
}

global! {
    /// Removes the connection that has the key of the packet's replies, if that is over.
    fn vacate<A>(packet: &Packet<A>, config: &Config<A>) -> Occupant, else Occupant::Another, {
        let key = packet.key.twin(&packet.route);
        let Some(holder) = table::search(&key) else { return Occupant::None };
        let has_ended = holder.expires() < packet.now || table::is_stale(&key, holder, config);
        if !has_ended && table::answers(holder, &packet.key) {
            return Occupant::SameConnection;
        }
        if !has_ended && holder.state() != State::CLOSED {
            return Occupant::Another;
        }
        table::forget(&key, holder);
        Occupant::None
    }
}
