//! Chooses the way of a packet that belongs to no known connection.

use podlane_abi::{Backend, Config, DropReason, Holder, Hook, NO_ENI, Path, Route, Side, protocol};

use crate::{
    family::{Family, global},
    ip::Part,
    maps::{self, holder},
    packet::{Packet, Role, has_ports, tcp},
    service,
    shared::Lookup,
};

global! {
    /// Sets `packet.route`, apart from a new source port. Returns false if the packet is refused.
    ///
    /// A connection that is being checked against new rules keeps its `current` backend if it can.
    pub fn choose<A>(packet: &mut Packet<A>, config: &Config<A>, current: &Backend<A>) -> bool, else false, {
        let outcome = choose_route(packet, config, current);
        packet.passes(outcome)
    }
}

#[inline(always)]
fn choose_route<A: Family>(
    packet: &mut Packet<A>,
    config: &Config<A>,
    current: &Backend<A>,
) -> Result<(), DropReason> {
    packet.route =
        Route { tuple: packet.key.tuple, exit: Side::STACK, eni: NO_ENI, ..Route::default() };
    if packet.wants_masquerade {
        packet.route.flags = Route::MASQUERADED;
    } else if packet.role == Role::Opens && !service::pick_backend(packet, config, current) {
        return Err(packet.refusal);
    }
    let (source, target) = (holder(packet.key.tuple.src), holder(packet.route.tuple.dst));
    let is_of_interest = choose_exit(packet, target);
    if !packet.is_from_stack()
        && packet.route.exit != Side::STACK
        && needs_stack(packet, config, [source, target], current.address != A::ANY)
    {
        // As in netfilter, the destination is rewritten before the stack and the source after it.
        packet.route.exit = Side::STACK;
        if packet.route.has(Route::MASQUERADED) {
            packet.route.flags = Route::MASQUERADE_LATER;
        }
    }
    packet.is_recorded = is_of_interest
        && matches!(packet.role, Role::Opens | Role::Continues | Role::Follows)
        && !packet.has_flag(tcp::FIN | tcp::RST);
    choose_source(packet, config, source)
}

#[inline(always)]
fn is_translated<A: Family>(packet: &Packet<A>) -> bool {
    matches!(packet.route.path, Path::HOST_PORT | Path::SERVICE)
}

/// Returns false for a packet whose replies need no entry, or will make their own.
#[inline(always)]
fn choose_exit<A: Family>(packet: &mut Packet<A>, target: Holder) -> bool {
    let is_for_pod = matches!(target, Holder::POD | Holder::SHAPED_POD);
    let is_unicast = !packet.route.tuple.dst.is_group();
    let (exit, is_of_interest) = match packet.hook {
        _ if is_for_pod => (Side::POD, true),
        _ if target == Holder::NODE => {
            (Side::STACK, is_translated(packet) || packet.hook == Hook::FROM_POD)
        }
        Hook::FROM_POD if is_unicast => (Side::WIRE, true),
        Hook::TO_ENI => (Side::WIRE, is_unicast),
        _ if is_translated(packet) => (Side::WIRE, true),
        _ => (Side::STACK, false),
    };
    packet.route.exit = exit;
    if !is_of_interest || exit == Side::STACK {
        packet.route.flags = 0;
    }
    is_of_interest
}

/// Whether a packet from a pod or an ENI, and for a pod or an ENI, has to cross the stack.
#[inline(always)]
fn needs_stack<A: Family>(
    packet: &Packet<A>,
    config: &Config<A>,
    [source, target]: [Holder; 2],
    has_entry: bool,
) -> bool {
    if config.fast_path == 0 || source == Holder::SHAPED_POD || target == Holder::SHAPED_POD {
        return true;
    }
    if is_translated(packet) {
        return false;
    }
    // Conntrack may have rewritten a connection that is under way, or one there was no room for.
    // An early fragment is routed as if it opened one, since its first will be.
    let may_be_known = match packet.role {
        Role::Opens if packet.key.protocol == protocol::UDP && !has_entry => {
            maps::UNRECORDED.read(0).is_some_and(|until| packet.now < until)
        }
        Role::Opens => false,
        _ => packet.part != Part::Later,
    };
    may_be_known
        || (packet.key.side == Side::POD
            && (config.services_known == 0 || maps::is_proxied(packet.key.tuple.dst)))
}

/// Gives the packet the node's address if it needs that, and names its path.
#[inline(always)]
fn choose_source<A: Family>(
    packet: &mut Packet<A>,
    config: &Config<A>,
    source: Holder,
) -> Result<(), DropReason> {
    let is_from_pod = matches!(source, Holder::POD | Holder::SHAPED_POD);
    let mut path = match (packet.key.side, packet.route.exit) {
        (Side::STACK, _) | (_, Side::STACK) => Path::STACK,
        (Side::POD, Side::POD) => Path::LOCAL_POD,
        _ => Path::DIRECT,
    };
    if is_from_pod
        && packet.route.exit == Side::WIRE
        && maps::range(packet.route.tuple.dst).snat != 0
    {
        packet.route.flags = Route::MASQUERADED;
        path = Path::SNAT;
    }
    if !is_translated(packet) {
        packet.route.path = path;
    }
    if packet.route.has(Route::MASQUERADED) {
        let has_ports = has_ports::<A>(packet.key.protocol);
        match packet.role {
            _ if packet.route.tuple.dst.is_group() => return Err(DropReason::UNTRANSLATABLE),
            Role::Opens | Role::Continues => {}
            Role::Untracked if has_ports && packet.part == Part::Later => {}
            Role::Untracked => return Err(DropReason::UNTRANSLATABLE),
            Role::Follows | Role::Reports => return Err(DropReason::NO_FLOW),
        }
        packet.route.tuple.src = config.node;
    }
    locate(&mut packet.route);
    Ok(())
}

/// Fills in the ENI and the path MTU of a route.
#[inline(never)]
pub fn locate<A: Family>(route: &mut Route<A>) {
    if route.exit == Side::WIRE {
        (route.mtu, route.eni) = maps::uplink(&route.tuple);
    }
}
