//! The steps that every packet takes, in order.

use podlane_abi::{Config, DNS_PROGRAM_PLACE, DropReason, Holder, Hook, Side, link_kind};

use crate::{
    branch, branch_ingress, deliver, dns,
    family::Family,
    flow, fragment, icmp,
    ip::{ETHER_TYPE_IPV6, Icmp, Part},
    kernel::{self, Skb, Verdict},
    maps, mss, observe, origin,
    packet::{CtClass, ETHERNET, Packet, tcp},
    policy, rewrite,
    shared::Lookup,
    traffic,
};

const ARP: u16 = 0x0806;

/// # Safety
///
/// This is called once, by the program of `hook`.
#[inline(always)]
#[allow(unsafe_code)]
pub unsafe fn run<A: Family>(skb: &mut Skb, hook: Hook) -> Verdict {
    if A::ETHER_TYPE != ETHER_TYPE_IPV6 && skb.has_ether_type(ETHER_TYPE_IPV6) {
        // This returns on a node without IPv6, and after the array has lost its pin, when the kernel
        // empties it. Nothing has judged the packet then, so it may neither enter a pod nor leave one.
        skb.tail_call(&maps::TAIL_CALLS, hook.0.into());
        if matches!(hook, Hook::FROM_POD | Hook::TO_POD) {
            observe::count(&maps::DROPS, DropReason::NOT_IPV4.0.into());
            return Verdict::DROP;
        }
    }
    if skb.has_ether_type(A::ETHER_TYPE) {
        if hook.side() == Side::STACK && skb.take_redirection() {
            return deliver::pass_redirected::<A>(skb, hook);
        }
    } else if hook != Hook::FROM_POD || skb.has_ether_type(ARP) {
        return Verdict::CONTINUE;
    }
    let Some(slot) = A::slots().get_ptr_mut(hook.0.into()) else { return Verdict::DROP };
    // SAFETY: tc programs run with soft interrupts off, so nothing else runs on this CPU until this
    // one returns. A redirect leads into the next program only after that, and each hook has a slot
    // of its own in any case. Zeros make a valid `Packet`.
    let packet = unsafe {
        slot.write_bytes(0, 1);
        &mut *slot
    };
    (packet.hook, packet.now) = (hook, kernel::now());
    (packet.key.side, packet.route.exit) = (hook.side(), Side::STACK);
    let outcome = if skb.has_ether_type(A::ETHER_TYPE) {
        process(skb, packet, hook)
    } else {
        Err(DropReason::NOT_IPV4)
    };
    let verdict = outcome.unwrap_or_else(|reason| {
        packet.refusal = reason;
        Verdict::DROP
    });
    observe::record(skb, packet);
    let is_for_dns_program = dns::handoff::prepare(skb, packet, hook, verdict);
    traffic::count(skb, packet, verdict);
    if is_for_dns_program {
        // That program returns the verdict, so an answer's addresses are open before it is delivered.
        skb.tail_call(&maps::TAIL_CALLS, DNS_PROGRAM_PLACE);
    }
    verdict
}

#[inline(always)]
fn process<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    hook: Hook,
) -> Result<Verdict, DropReason> {
    let config = A::config().get(0).ok_or(DropReason::NOT_CONFIGURED)?;
    packet.epoch = config.epoch;
    let is_other_link = hook == Hook::FROM_LINK || hook == Hook::TO_LINK;
    let is_raw = is_other_link && maps::LINK_KINDS.read(skb.ifindex()) == Some(link_kind::RAW);
    packet.network = if is_raw { 0 } else { ETHERNET };
    if let Err(reason) = packet.parse(skb) {
        // The node's own traffic is for its stack to judge.
        let of_pod = match hook {
            Hook::FROM_POD => true,
            Hook::TO_ENI => maps::is_pod(packet.key.tuple.src),
            Hook::TO_POD => policy::isolates::<A>(skb.ifindex()),
            _ => false,
        };
        return if of_pod { Err(reason) } else { Ok(Verdict::CONTINUE) };
    }
    if A::HAS_DISCOVERY && is_link_control_traffic(packet, hook)? {
        return Ok(Verdict::CONTINUE);
    }
    if hook == Hook::FROM_POD {
        check_source(skb, packet)?;
        // The pod's neighbour entry is permanent, and udev may have changed the veth's MAC since.
        skb.accept_any_mac();
    }
    if hook == Hook::FROM_ENI
        && branch::may_hairpin()
        && let Some(verdict) = branch_ingress::receive(skb, packet, config)?
    {
        return Ok(verdict);
    }
    find_route(skb, packet, config)?;
    if hook.side() != Side::STACK && packet.route.exit == Side::STACK {
        origin::note(skb, packet);
    }
    if packet.part != Part::Whole && fragment::is_replayed(skb, packet)? {
        // Its copy is on the way.
        return Ok(Verdict::DROP);
    }
    if packet.route.tuple != packet.key.tuple {
        rewrite::translate(skb, packet)?;
    }
    if packet.has_flag(tcp::SYN) && !is_other_link {
        mss::clamp(skb, packet)?;
    }
    let verdict = deliver::deliver(skb, packet, hook)?;
    let may_hairpin = matches!(hook, Hook::FROM_POD | Hook::TO_POD)
        && verdict == Verdict::CONTINUE
        && branch::may_hairpin()
        && branch::can_hairpin(skb, packet);
    if !may_hairpin {
        return Ok(verdict);
    }
    if hook == Hook::FROM_POD {
        packet.origin.link = skb.ifindex();
    } else {
        origin::recall(skb, packet);
    }
    let origin = &packet.origin;
    Ok(branch::hairpin_via_vpc::<A>(skb, hook, origin.link, origin.is_pods_reply()))
}

/// Whether the packet stays on its link, as those of neighbour discovery and DHCP do. They have no
/// source that could be checked, so a pod may send only what it needs to be a host.
#[inline(always)]
fn is_link_control_traffic<A: Family>(packet: &Packet<A>, hook: Hook) -> Result<bool, DropReason> {
    if hook == Hook::FROM_POD && packet.icmp == Icmp::FromRouter {
        return Err(DropReason::ROUTER_MESSAGE);
    }
    Ok(packet.key.tuple.dst.is_link_scoped()
        && (hook != Hook::FROM_POD || packet.icmp == Icmp::Discovery))
}

#[inline(always)]
fn check_source<A: Family>(skb: &Skb, packet: &Packet<A>) -> Result<(), DropReason> {
    match maps::local(packet.key.tuple.src) {
        Some(pod) if pod.ifindex == skb.ifindex() => Ok(()),
        // Not even a router may speak for the node or for another pod.
        Some(other) if other.holder != Holder::VACANT => Err(DropReason::SPOOFED_SOURCE),
        _ if maps::is_routed_by(skb.ifindex(), packet.key.tuple.src) => Ok(()),
        _ => Err(DropReason::SPOOFED_SOURCE),
    }
}

/// Fills in `packet.route`.
#[inline(always)]
fn find_route<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
) -> Result<(), DropReason> {
    if packet.part == Part::Later {
        fragment::recall(packet);
    }
    let is_routed = if packet.ct_class == CtClass::IcmpError {
        icmp::relate(skb, packet, config)
    } else {
        flow::follow(packet, config)
    };
    if !is_routed {
        flow::decide(skb, packet, config)?;
    }
    Ok(())
}
