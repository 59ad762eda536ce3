//! The life of a connection in the flow table: following it, checking it again, and opening it.

use core::ops::ControlFlow;

use podlane_abi::{Backend, Config, DropReason, Flow, FlowKey, Path, Route, Side, State, protocol};

use crate::{
    kernel::{self, Skb, global},
    maps, observe,
    packet::{Packet, Role, tcp},
    route,
    table::{self, Insertion},
    track,
};

/// Ports are tried at random first, and then in order, which finds the last one of a small range.
const RANDOM_TRIES: u32 = 32;
const TRIES: u32 = 1024;

/// Routes a packet by its connection's entry. Returns false if [`decide`] has to.
#[inline(always)]
pub fn follow(packet: &mut Packet, config: &Config) -> bool {
    if packet.role == Role::Untracked {
        return false;
    }
    let Some(flow) = table::search(&packet.key) else { return false };
    if flow.epoch != packet.epoch || has_ended(flow, packet) || may_start_over(flow, packet) {
        return false;
    }
    packet.route = flow.route();
    track::note(flow, packet, config);
    true
}

#[inline(always)]
fn has_ended(flow: &Flow, packet: &Packet) -> bool {
    flow.expires < packet.now || (flow.state == State::CLOSED && packet.role == Role::Opens)
}

/// Whether this SYN must be routed afresh. The client may have given up on a backend that died
/// without a word, or on a connection that was never answered, and be using its port again.
#[inline(always)]
fn may_start_over(flow: &Flow, packet: &Packet) -> bool {
    packet.tcp_flags == tcp::SYN
        && !flow.is_reply()
        && (flow.path == Path::SERVICE || flow.state == State::OPENING)
}

global! {
    /// Routes a packet that has no entry, or one from before the node's last change. Returns false
    /// if it is refused.
    pub fn decide([skb], packet: &mut Packet, config: &Config) -> bool, else false, {
        let outcome = reconsider(skb, packet, config);
        packet.passes(outcome)
    }
}

#[inline(always)]
fn reconsider(skb: &Skb, packet: &mut Packet, config: &Config) -> Result<(), DropReason> {
    let mut known = match packet.role {
        Role::Untracked | Role::Reports => None,
        _ => table::get(packet.key),
    };
    if let Some(flow) =
        known.take_if(|flow| has_ended(flow, packet) || is_stale(&packet.key, flow, config))
    {
        table::forget(&packet.key, flow);
    }
    if !known.as_ref().is_some_and(|flow| is_settled(flow, packet)) {
        let backend = known
            .as_ref()
            .map_or(Backend::default(), |flow| Backend::new(flow.tuple.dst, flow.tuple.dst_port));
        if !route::choose(packet, config, &backend) {
            return Err(packet.refusal);
        }
        if let Some(flow) = known.take_if(|flow| !agrees(flow, &packet.route)) {
            table::forget(&packet.key, flow);
        }
        if known.is_none() {
            if !packet.is_recorded {
                return Ok(());
            }
            known = open(skb, packet, config);
        }
    }
    let Some(flow) = known else { return go_unrecorded(packet, config) };
    packet.route = flow.route();
    if flow.epoch != packet.epoch {
        route::locate(&mut packet.route);
        (flow.mtu, flow.eni, flow.epoch) = (packet.route.mtu, packet.route.eni, packet.epoch);
    }
    track::note(flow, packet, config);
    Ok(())
}

/// Whether an address of the connection has changed hands.
#[inline(always)]
pub fn is_stale(key: &FlowKey, flow: &Flow, config: &Config) -> bool {
    let has_moved = |address| maps::local(address).is_some_and(|local| local.since > flow.epoch);
    let borrowed = if flow.is_reply() { key.tuple.dst } else { flow.tuple.src };
    (flow.flags & Route::MASQUERADED != 0 && borrowed != config.node)
        || has_moved(key.tuple.src)
        || has_moved(flow.tuple.dst)
}

/// Whether the connection keeps its route whatever the rules now say. TCP does once it has been
/// answered. UDP has no end, so the client's next datagram follows the rules of the day.
#[inline(always)]
fn is_settled(flow: &Flow, packet: &Packet) -> bool {
    flow.is_reply()
        || packet.role != Role::Opens
        || (matches!(flow.state, State::ESTABLISHED | State::HALF_CLOSED)
            && !may_start_over(flow, packet))
}

/// Whether a connection can stay as it is although it would now get `route`. One on the stack
/// stays there, because conntrack knows it.
#[inline(always)]
fn agrees(flow: &Flow, route: &Route) -> bool {
    flow.tuple.dst == route.tuple.dst
        && flow.tuple.dst_port == route.tuple.dst_port
        && (flow.exit == Side::STACK
            || (flow.exit == route.exit && flow.tuple.src == route.tuple.src))
}

/// Stores both directions of a new connection. On failure, `packet.refusal` says why.
///
/// The entry for the replies goes in first, and is the claim on the port: the kernel lets only one
/// CPU insert a key. If an older connection has it, this one takes another source port.
#[inline(always)]
fn open(skb: &Skb, packet: &mut Packet, config: &Config) -> Option<&'static mut Flow> {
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
    fn claim_replies(packet: &Packet, config: &Config) -> Insertion, else Insertion::Full, {
        let key = packet.key.twin(&packet.route);
        if let Some(holder) = table::get(key) {
            let has_ended = holder.expires < packet.now || is_stale(&key, holder, config);
            if !has_ended && table::answers(holder, &packet.key) {
                // Another CPU is opening the same connection.
                return Insertion::Done;
            }
            if !has_ended && holder.state != State::CLOSED {
                return Insertion::Taken;
            }
            table::forget(&key, holder);
        }
        store_twin(packet, config)
    }
}

global! {
    /// Stores the entry for the replies to `packet`.
    pub fn store_twin(packet: &Packet, config: &Config) -> Insertion, else Insertion::Full, {
        let mut route = Route {
            tuple: packet.key.tuple.reversed(),
            exit: packet.key.side,
            flags: (packet.route.flags ^ Route::REPLY) & !Route::MASQUERADE_LATER,
            ..packet.route
        };
        route::locate(&mut route);
        table::insert(packet.key.twin(&packet.route), &fresh(&route, packet, config))
    }
}

#[inline(never)]
fn store_forward(packet: &Packet, config: &Config) -> Option<&'static mut Flow> {
    table::insert(packet.key, &fresh(&packet.route, packet, config));
    // After a race this is the winner's entry, and the claim is given up unless it is the same.
    let flow = table::get(packet.key);
    if flow.as_ref().is_none_or(|flow| flow.tuple != packet.route.tuple) {
        table::remove(packet.key.twin(&packet.route));
    }
    flow
}

#[inline(always)]
fn fresh(route: &Route, packet: &Packet, config: &Config) -> Flow {
    let state = if packet.key.protocol == protocol::TCP { State::OPENING } else { State::DATAGRAM };
    Flow::new(route, state, packet.now + config.timeout(state), packet.epoch)
}

/// Deals with a connection that [`open`] could not store. The stack can carry it if it needs no
/// rewrite.
#[inline(always)]
fn go_unrecorded(packet: &mut Packet, config: &Config) -> Result<(), DropReason> {
    if packet.refusal == DropReason::TABLE_FULL {
        observe::table_overflowed(&(packet.now + config.timeout(State::STREAM)));
    }
    // Without an entry, a pod's replies to a client outside the VPC would be taken for SNAT.
    let arrived = packet.key.tuple;
    let is_from_outside = packet.key.side == Side::WIRE
        && route::is_pod(arrived.dst)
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
