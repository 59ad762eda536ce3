//! Sends a routed and translated packet on its way.

use podlane_abi::{
    DropReason, Holder, Hook, NO_ENI, PRIMARY_ENI, Path, Route, Side, TRANSLATED_MARK,
    UNREACHABLE_MARK, protocol,
};

use crate::{
    branch,
    family::Family,
    ip::Part,
    kernel::{Skb, Verdict},
    maps,
    packet::{CtClass, ETHERNET, Packet},
    recent::RecentPods,
    routing::{self, NextHop},
};

#[cfg_attr(feature = "ipv6", inline(never))]
#[cfg_attr(not(feature = "ipv6"), inline(always))]
pub fn deliver<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    recent: &mut RecentPods<A>,
) -> Result<Verdict, DropReason> {
    let (hook, is_from_stack) = (packet.hook, packet.is_from_stack());
    if packet.is_unreachable {
        packet.refusal = DropReason::NO_POD;
        skb.set_mark(UNREACHABLE_MARK);
        return if is_from_stack { inject(skb) } else { Ok(Verdict::CONTINUE) };
    }
    if hook == Hook::FROM_LINK && packet.route.exit != Side::STACK {
        // This is a fast connection's packet that has come by another link.
        skb.replace_mark(0, TRANSLATED_MARK);
        return Ok(Verdict::CONTINUE);
    }
    if hook == Hook::TO_LINK {
        return Ok(Verdict::CONTINUE);
    }
    if is_from_stack && needs_reroute_after_nat(skb, packet, hook) {
        match reroute(skb, packet) {
            Verdict::CONTINUE => {}
            Verdict::DROP => return Err(DropReason::NO_ROUTE),
            verdict => return Ok(verdict),
        }
    }
    // The stack has routed its packet, checked its size and lowered its TTL. That stands unless
    // the destination is no longer the same.
    if is_from_stack && packet.route.tuple.dst == packet.key.tuple.dst {
        return Ok(if hook == Hook::TO_ENI {
            steer::<A>(skb, packet.route.eni)
        } else {
            Verdict::CONTINUE
        });
    }
    match packet.route.exit {
        Side::POD => to_pod(skb, packet, recent),
        Side::WIRE => to_eni(skb, packet),
        _ => {
            let route = &packet.route;
            if route.path == Path::SERVICE
                && route.tuple.dst_port == 0
                && packet.ct_class != CtClass::IcmpError
            {
                packet.refusal = DropReason::NO_ENDPOINTS;
            }
            // `lo` is the only link on which the stack accepts a loopback address.
            let arrives = if is_from_stack {
                hook == Hook::LOOPBACK
            } else {
                hook == Hook::FROM_LINK
                    || !(route.tuple.dst.is_loopback() && route.has(Route::REPLY))
            };
            if arrives { Ok(Verdict::CONTINUE) } else { inject(skb) }
        }
    }
}

/// Whether the stack routed the packet by an address that it no longer has, and the new one may
/// belong on a link that podlane does not manage.
#[inline(always)]
fn needs_reroute_after_nat<A: Family>(skb: &Skb, packet: &Packet<A>, hook: Hook) -> bool {
    let (old, route) = (&packet.key.tuple, &packet.route);
    let is_rewritten_by_netfilter =
        || skb.ingress_ifindex() != 0 && maps::holder(route.tuple.src) == Holder::NODE;
    let has_foreign_source = hook == Hook::TO_ENI
        && route.eni == NO_ENI
        && (route.tuple.src != old.src || is_rewritten_by_netfilter());
    route.exit == Side::WIRE && (route.tuple.dst != old.dst || has_foreign_source)
}

/// Returns `CONTINUE` if the packet belongs on an ENI after all.
#[inline(never)]
fn reroute<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Verdict {
    match routing::fib_after_nat(skb, packet) {
        NextHop::Vpc => Verdict::CONTINUE,
        NextHop::Via(hop) => Verdict::out_of(skb, hop.ifindex, hop.neighbour),
        NextHop::Nowhere => Verdict::DROP,
    }
}

#[inline(always)]
fn to_pod<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    recent: &mut RecentPods<A>,
) -> Result<Verdict, DropReason> {
    let pod = recent
        .get(packet.route.tuple.dst, packet.epoch, maps::local)
        .ok_or(DropReason::POD_GONE)?;
    if let Some(verdict) = forward(skb, packet, pod.mtu)? {
        return Ok(verdict);
    }
    packet.receiver = pod.ifindex;
    if packet.is_from_stack() {
        return Ok(Verdict::out_of(skb, pod.ifindex, packet.route.tuple.dst));
    }
    skb.set_header(0, pod.macs)?;
    Ok(Verdict::into_peer(pod.ifindex))
}

#[inline(always)]
fn to_eni<A: Family>(skb: &mut Skb, packet: &mut Packet<A>) -> Result<Verdict, DropReason> {
    let index = if packet.route.eni == NO_ENI { PRIMARY_ENI } else { packet.route.eni };
    let eni = maps::eni::<A>(index).ok_or(DropReason::ENI_GONE)?;
    if let Some(verdict) = forward(skb, packet, packet.route.mtu)? {
        return Ok(verdict);
    }
    Ok(Verdict::out_of(skb, eni.ifindex, eni.gateway))
}

/// Does a router's duties, or returns the verdict that leaves the packet to the stack.
///
/// The stack fragments it or answers with the ICMP error, as its routes carry the same MTUs. It
/// gets all fragments, because conntrack may hold one back until it has seen the others.
#[inline(always)]
fn forward<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    mtu: u16,
) -> Result<Option<Verdict>, DropReason> {
    let is_from_stack = packet.is_from_stack();
    let is_too_big = packet.size > mtu.into();
    if !is_from_stack && packet.ttl <= 1 {
        packet.refusal = DropReason::TTL_EXPIRED;
    } else if is_too_big
        && packet.hook == Hook::LOOPBACK
        && packet.key.protocol == protocol::UDP
        && A::allow_fragments(skb)
    {
        // An IPv4 socket that is connected to a local address never learns a smaller path MTU.
    } else if is_too_big && packet.dont_fragment {
        packet.refusal = DropReason::TOO_BIG;
    } else if !is_too_big && (packet.part == Part::Whole || is_translated_echo(packet)) {
        if !is_from_stack {
            A::lower_ttl(skb)?;
        }
        return Ok(None);
    }
    core::hint::cold_path();
    packet.route.exit = Side::STACK;
    skb.replace_mark(0, TRANSLATED_MARK);
    if is_from_stack { inject(skb).map(Some) } else { Ok(Some(Verdict::CONTINUE)) }
}

/// Conntrack has seen no request that this reply answers, so kube-proxy's rules would drop it.
#[inline(always)]
fn is_translated_echo<A: Family>(packet: &Packet<A>) -> bool {
    packet.key.protocol == A::ICMP && packet.route.tuple.dst != packet.key.tuple.dst
}

/// Has the stack receive the packet on `lo`, and route it afresh.
#[inline(always)]
fn inject(skb: &mut Skb) -> Result<Verdict, DropReason> {
    skb.set_header(0, [[0_u8; 6]; 2])?;
    Ok(Verdict::into_loopback())
}

/// Lets a packet leave that another program has redirected to this link.
#[cfg_attr(feature = "ipv6", inline(never))]
#[cfg_attr(not(feature = "ipv6"), inline(always))]
pub fn pass_redirected<A: Family>(skb: &mut Skb, hook: Hook) -> Verdict {
    if hook == Hook::TO_ENI
        && let Ok(header) = skb.header(ETHERNET)
        && let Some(owner) = maps::local(A::addresses(&header)[0])
    {
        return steer::<A>(skb, owner.eni);
    }
    if hook == Hook::TO_POD && branch::may_hairpin() {
        return branch::hairpin_via_vpc::<A>(skb, hook, skb.ingress_ifindex(), false);
    }
    Verdict::CONTINUE
}

/// Moves a packet that is about to leave by one ENI to the ENI that owns its source address. The
/// VPC would drop it otherwise.
#[inline(always)]
fn steer<A: Family>(skb: &mut Skb, owner: u8) -> Verdict {
    match maps::eni::<A>(owner) {
        Some(eni) if eni.ifindex != skb.ifindex() => Verdict::out_of(skb, eni.ifindex, eni.gateway),
        _ => branch::vlan_of(owner).map_or(Verdict::CONTINUE, |vlan| skb.ask_for_vlan_tag(vlan)),
    }
}
