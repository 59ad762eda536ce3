//! Chooses the way of a packet that belongs to no known connection.

use podlane_abi::{
    Config, DropReason, FlowKey, Holder, Hook, NO_ENI, NODE_ROUTE_BIT, Path, Route, Side, Tuple,
    maps::scalar, protocol,
};

use crate::{
    branch, exchange,
    family::{Family, global},
    ip::Part,
    kernel::Skb,
    maps::{self, holder},
    network,
    packet::{CtClass, Packet, has_ports, tcp},
    routing, service, table,
};

global! {
    /// Sets `packet.route`, apart from a new source port. Returns false if the packet is refused.
    pub fn choose<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let outcome = choose_route(skb, packet, config);
        packet.passes(outcome)
    }
}

#[inline(always)]
fn choose_route<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
) -> Result<(), DropReason> {
    packet.route =
        Route { tuple: packet.key.tuple, exit: Side::STACK, eni: NO_ENI, ..Route::default() };
    if packet.wants_masquerade {
        packet.route.flags = Route::MASQUERADED;
    } else if packet.ct_class == CtClass::New
        && packet.hook != Hook::TO_LINK
        && !service::pick_backend(packet, config)
    {
        return Err(packet.refusal);
    }
    let is_unused = maps::local(packet.route.tuple.dst).is_some_and(|local| local.is_unused());
    if (is_unused && packet.hook != Hook::TO_LINK) || is_barred_from_egress_address(packet) {
        (packet.is_unreachable, packet.route.flags) = (true, 0);
        return Ok(());
    }
    let (source, target) = (holder(packet.key.tuple.src), holder(packet.route.tuple.dst));
    let is_from_pod = is_from_pod(packet, source);
    let needs_entry = choose_exit(skb, packet, target, is_from_pod, config);
    if (branch::trunk() != 0 && !branch::confine(skb, packet))
        || (network::is_any() && !network::keep_to_network(skb, packet))
    {
        return Err(DropReason::OUTSIDE_BRANCH);
    }
    if !packet.is_from_stack()
        && packet.route.exit != Side::STACK
        && (is_barred_from_fast_path(packet, config, [source, target])
            || may_be_known_to_stack(packet, config)
            || !routing::matches_fast_path(skb, packet))
    {
        // For a Service without kube-proxy, the destination is rewritten before the stack and the
        // source after it, as netfilter would.
        packet.route.exit = Side::STACK;
        if packet.route.has(Route::MASQUERADED) {
            packet.route.flags = Route::MASQUERADE_LATER;
        }
    }
    if packet.is_shortcut && packet.route.exit == Side::STACK {
        // The node's rules must see the connection as it has arrived.
        packet.leave_to_netfilter();
    }
    packet.is_recorded = needs_entry
        && matches!(packet.ct_class, CtClass::New | CtClass::MidStream | CtClass::NeedsEntry)
        && !packet.has_flag(tcp::FIN | tcp::RST);
    choose_source(skb, packet, config, is_from_pod)
}

/// Only the node itself may open a connection to an egress address. One that was refused on its way into
/// the stack comes out again if a rule has changed its mark.
#[inline(always)]
fn is_barred_from_egress_address<A: Family>(packet: &Packet<A>) -> bool {
    packet.route.tuple.dst.is_egress()
        && maps::is_pod(packet.route.tuple.dst)
        && (!packet.is_from_stack() || (packet.origin.link != 0 && packet.ct_class == CtClass::New))
}

#[inline(always)]
fn is_translated<A: Family>(packet: &Packet<A>) -> bool {
    matches!(packet.route.path, Path::HOST_PORT | Path::SERVICE)
}

/// Whether a pod has sent the packet, from its own address or as a router.
#[inline(always)]
fn is_from_pod<A: Family>(packet: &Packet<A>, source: Holder) -> bool {
    match source {
        Holder::POD | Holder::STACK_POD => true,
        Holder::VACANT if packet.is_from_stack() => {
            maps::is_routed_by(packet.origin.link, packet.key.tuple.src)
        }
        _ => false,
    }
}

/// Returns false for a packet whose replies need no entry, or will make their own.
#[inline(always)]
fn choose_exit<A: Family>(
    skb: &Skb,
    packet: &mut Packet<A>,
    target: Holder,
    is_from_pod: bool,
    config: &Config<A>,
) -> bool {
    let Tuple { src, dst, .. } = &packet.route.tuple;
    let (exit, needs_entry) = match packet.hook {
        // Other people's traffic on their own links is not recorded. Only the node's can clash with SNAT.
        Hook::TO_LINK => {
            let may_clash = is_from_pod || packet.wants_masquerade || *src == config.node;
            (Side::WIRE, may_clash && !dst.is_group())
        }
        _ if matches!(target, Holder::POD | Holder::STACK_POD) => (Side::POD, true),
        _ if target == Holder::NODE => {
            (Side::STACK, is_translated(packet) || packet.hook == Hook::FROM_POD)
        }
        Hook::FROM_POD if !dst.is_group() => (Side::WIRE, true),
        Hook::TO_ENI => (Side::WIRE, !dst.is_group()),
        _ if is_translated(packet) => (Side::WIRE, true),
        Hook::TO_POD if maps::is_routed_by(skb.ifindex(), *dst) => (Side::POD, true),
        _ => (Side::STACK, false),
    };
    packet.route.exit = exit;
    if !needs_entry || exit == Side::STACK {
        packet.route.flags = 0;
    }
    needs_entry
}

/// Whether the node's owner, or the kind of connection, rules the fast path out.
#[inline(always)]
fn is_barred_from_fast_path<A: Family>(
    packet: &Packet<A>,
    config: &Config<A>,
    [source, target]: [Holder; 2],
) -> bool {
    // The agent itself moves open UDP flows to the stack when it adds a range.
    let has_stack_range = || {
        !(packet.is_on_fast_path && packet.key.protocol == protocol::UDP)
            && (maps::is_stack_range(packet.route.tuple.src)
                || maps::is_stack_range(packet.route.tuple.dst)
                || (is_translated(packet) && maps::is_stack_range(packet.key.tuple.dst)))
    };
    config.fast_path == 0
        || (!packet.is_on_fast_path && has_run_out(scalar::FAST_PATH_LEASE, packet.now))
        || packet.confinement.hairpins
        || packet.hook == Hook::FROM_LINK
        || (packet.key.side == Side::POD && source != Holder::POD)
        || target == Holder::STACK_POD
        || has_stack_range()
}

/// Whether netfilter may have rewritten the connection, or be about to.
#[inline(always)]
fn may_be_known_to_stack<A: Family>(packet: &Packet<A>, config: &Config<A>) -> bool {
    if is_translated(packet) {
        return false;
    }
    let has_entry = packet.current.address != A::ANY;
    // Conntrack may have rewritten a connection that is under way, or one there was no room for.
    // An early fragment is routed as if it opened one, since its first will be.
    let may_be_tracked = match packet.ct_class {
        CtClass::New if packet.key.protocol == protocol::UDP && !has_entry => {
            packet.now < maps::scalar(scalar::UNRECORDED_UNTIL)
        }
        CtClass::New => false,
        _ => packet.part != Part::Later,
    };
    may_be_tracked
        || (packet.key.side == Side::POD
            && (config.services_known == 0
                || maps::is_proxied(packet.key.tuple.dst)
                || (packet.route.exit == Side::WIRE
                    && !has_entry
                    && has_run_out(scalar::PROXIED_LEASE, packet.now))))
}

/// Without the agent, the firewall may get a rule, and kube-proxy a Service, that the maps do not know of.
#[inline(always)]
fn has_run_out(lease: u32, now: u32) -> bool {
    let until = maps::scalar(lease);
    until != 0 && now >= until
}

/// Whether netfilter was right to leave a pod's address on a packet for a range that needs SNAT. If not,
/// somebody has flushed podlane's rules, or conntrack could not place the packet. Those rules mark an
/// exempt packet, and the mark counts only while the agent knows of an exemption.
#[inline(always)]
fn is_exempt_from_snat<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    packet.is_from_stack()
        && ((maps::scalar(scalar::HAS_SNAT_EXEMPTIONS) != 0
            && skb.mark() & NODE_ROUTE_BIT != 0
            && !packet.has_had_snat
            && !packet.key.tuple.src.is_egress())
            || (packet.ct_class == CtClass::Untracked && exchange::answers(packet))
            || is_pods_reply(packet)
            || may_predate_attachment(packet))
}

/// Whether a packet that has crossed the stack is a pod's reply. If the request came in unrecorded,
/// only the entry that was made on its way into the pod shows that.
#[inline(never)]
fn is_pods_reply<A: Family>(packet: &Packet<A>) -> bool {
    let flow = table::search(&FlowKey { side: Side::POD, ..packet.key });
    flow.is_some_and(|flow| flow.has(Route::REPLY) && flow.expires() >= packet.now)
}

/// A connection by somebody else's link may have been opened before that link had programs.
#[inline(always)]
fn may_predate_attachment<A: Family>(packet: &Packet<A>) -> bool {
    packet.hook == Hook::TO_LINK
        && packet.key.protocol == protocol::TCP
        && matches!(packet.ct_class, CtClass::MidStream | CtClass::NeedsEntry)
}

/// Gives the packet the node's address if it needs that, and names its path.
#[inline(always)]
fn choose_source<A: Family>(
    skb: &Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
    is_from_pod: bool,
) -> Result<(), DropReason> {
    let mut path = match (packet.key.side, packet.route.exit) {
        (Side::STACK, _) | (_, Side::STACK) => Path::STACK,
        (Side::POD, Side::POD) => Path::LOCAL_POD,
        _ => Path::DIRECT,
    };
    if is_from_pod
        && !packet.confinement.keeps_source
        && packet.route.exit == Side::WIRE
        && (packet.route.tuple.src.is_egress() || maps::range(packet.route.tuple.dst).snat != 0)
        && !is_exempt_from_snat(skb, packet)
    {
        packet.route.flags = Route::MASQUERADED;
        path = Path::SNAT;
    }
    if packet.confinement.needs_masquerade && packet.route.exit == Side::POD {
        packet.route.flags = Route::MASQUERADED;
    }
    if !is_translated(packet) {
        packet.route.path = path;
    }
    if packet.route.has(Route::MASQUERADED) {
        let has_ports = has_ports::<A>(packet.key.protocol);
        match packet.ct_class {
            _ if packet.route.tuple.dst.is_group() => return Err(DropReason::UNTRANSLATABLE),
            CtClass::New | CtClass::MidStream => {}
            CtClass::Untracked if has_ports && packet.part == Part::Later => {}
            CtClass::Untracked => return Err(DropReason::UNTRANSLATABLE),
            CtClass::NeedsEntry | CtClass::IcmpError => return Err(DropReason::NO_FLOW),
        }
        packet.route.tuple.src = config.node;
    }
    set_eni_and_mtu(&mut packet.route);
    Ok(())
}

/// Fills in the ENI and the path MTU of a route.
#[inline(never)]
pub fn set_eni_and_mtu<A: Family>(route: &mut Route<A>) {
    if route.exit == Side::WIRE {
        (route.mtu, route.eni) = maps::uplink(&route.tuple);
    }
}
