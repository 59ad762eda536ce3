//! Follows a known connection, and checks it again after the node has changed.

use podlane_abi::{
    Backend, Config, DropReason, Path, PeerClass, Route, Side, State, TRANSLATED_MARK, maps::scalar,
};

use crate::{
    admit, crossing,
    family::{Family, global},
    kernel::Skb,
    maps, names, origin,
    packet::{CtClass, Packet, tcp},
    policy, ports, route, service,
    shared::Entry,
    table, track,
};

/// Routes a packet by its connection's entry. Returns false if [`decide`] has to.
#[inline(always)]
pub fn follow<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> bool {
    if packet.ct_class == CtClass::Untracked {
        return false;
    }
    let Some(flow) = table::search(&packet.key) else { return false };
    if flow.epoch() != packet.epoch || has_ended(flow, packet) || needs_new_route(flow, packet) {
        return false;
    }
    if flow.path() == Path::SERVICE
        && packet.ct_class == CtClass::New
        && !service::is_lease_valid(packet.now, true)
    {
        return false;
    }
    flow.copy_route(&mut packet.route);
    track::note(flow, packet, config);
    true
}

#[inline(always)]
fn has_ended<A: Family>(flow: Entry<A>, packet: &Packet<A>) -> bool {
    flow.expires() < packet.now
        || (flow.state() == State::CLOSED && packet.ct_class == CtClass::New)
}

/// Whether this SYN must be routed afresh. The client may have given up on a backend that died
/// without a word, or on a connection that was never answered, and be using its port again.
#[inline(always)]
fn needs_new_route<A: Family>(flow: Entry<A>, packet: &Packet<A>) -> bool {
    packet.tcp_flags == tcp::SYN
        && !flow.has(Route::REPLY)
        && (flow.path() == Path::SERVICE || flow.state() == State::OPENING)
}

/// Routes a packet that has no entry, or one from before the node's last change.
#[inline(always)]
pub fn decide<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
) -> Result<(), DropReason> {
    match revalidate(skb, packet, config) {
        Decision::Continues => Ok(()),
        Decision::IsNew if admit::admit(skb, packet, config) => Ok(()),
        Decision::IsNew | Decision::IsRefused => Err(packet.refusal),
    }
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum Decision {
    /// The connection keeps its entry.
    Continues,
    /// The packet has a route, and its connection is still to be admitted.
    IsNew,
    IsRefused,
}

global! {
    /// Checks the packet's entry, if it has one, against the node as it is now.
    fn revalidate<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> Decision, else Decision::IsRefused, {
        if packet.is_from_stack() {
            origin::recall(skb, packet);
        }
        let mut known = match packet.ct_class {
            CtClass::Untracked | CtClass::IcmpError => None,
            _ => table::get(&packet.key),
        };
        if let Some(flow) = known
            .take_if(|flow| has_ended(*flow, packet) || table::is_stale(&packet.key, *flow, config))
        {
            retire(packet, flow);
        }
        if !known.is_some_and(|flow| keeps_its_route(flow, packet)) {
            if packet.origin.link != 0 {
                if known.is_none() && crossing::has_been_routed(skb, packet) {
                    return Decision::Continues;
                }
                packet.wants_masquerade = crossing::awaits_masquerade(packet);
            }
            if let Some(flow) = known {
                packet.current = Backend::new(flow.tuple().dst, flow.tuple().dst_port);
                packet.is_on_fast_path = flow.exit() != Side::STACK;
                packet.has_had_snat = flow.path() == Path::SNAT;
            }
            if !route::choose(skb, packet, config) {
                return Decision::IsRefused;
            }
            known = known.and_then(|_| table::get(&packet.key));
            if let Some(flow) = known.take_if(|flow| !agrees(*flow, &packet.route)) {
                // No rule asks for netfilter's SNAT, which would give the flow another port.
                let is_by_choice =
                    config.fast_path != 0 && maps::scalar(scalar::HAS_SNAT_EXEMPTIONS) == 0;
                if is_by_choice && flow.path() == Path::SNAT && packet.route.exit == Side::STACK {
                    skb.replace_mark(0, TRANSLATED_MARK);
                }
                retire(packet, flow);
            }
        }
        let Some(flow) = known else { return Decision::IsNew };
        flow.copy_route(&mut packet.route);
        // The entry stays. Without it, the server's next packet could pass for a new connection.
        if !policy::permits(skb, packet, config) {
            return Decision::IsRefused;
        }
        route::set_eni_and_mtu(&mut packet.route);
        packet.route.flags = Route::with_class(packet.route.flags, PeerClass::UNKNOWN);
        // The kernel gives a deleted entry's memory to the next new one at once, so no entry is held
        // while the routes or the rules are asked.
        if let Some(flow) = table::get(&packet.key).filter(|flow| flow.tuple() == packet.route.tuple) {
            flow.set_uplink(&packet.route);
            flow.set_flags(Route::with_class(flow.flags(), PeerClass::UNKNOWN));
            flow.set_epoch(packet.epoch);
            track::note(flow, packet, config);
            names::remember(packet);
        }
        Decision::Continues
    }
}

/// Removes the packet's entry, which a new one is likely to replace.
#[inline(never)]
fn retire<A: Family>(packet: &mut Packet<A>, flow: Entry<A>) {
    packet.is_reopened = !flow.has(Route::REPLY);
    if packet.is_reopened && flow.has(Route::MASQUERADED) {
        ports::remember(&packet.key.tuple, flow);
    }
    table::forget(&packet.key, flow);
}

/// Whether the connection keeps its route whatever the rules now say. TCP does once it has been
/// answered. A UDP flow is evaluated again at the client's next datagram after a configuration change.
#[inline(always)]
fn keeps_its_route<A: Family>(flow: Entry<A>, packet: &Packet<A>) -> bool {
    flow.has(Route::REPLY)
        || packet.ct_class != CtClass::New
        || (matches!(flow.state(), State::ESTABLISHED | State::HALF_CLOSED)
            && !needs_new_route(flow, packet))
}

/// Whether a connection can stay as it is although it would now get `route`. One on the stack
/// stays there, because conntrack knows it.
#[inline(never)]
fn agrees<A: Family>(flow: Entry<A>, route: &Route<A>) -> bool {
    flow.tuple().dst == route.tuple.dst
        && flow.tuple().dst_port == route.tuple.dst_port
        && (flow.exit() == Side::STACK
            || (flow.exit() == route.exit && flow.tuple().src == route.tuple.src))
}
