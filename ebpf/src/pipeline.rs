//! The steps that every packet takes, in order.
//!
//! The kernel's TCP leaves little of this code in the CPU's caches from one packet to the next. `cold_path` has the
//! compiler keep the steps of a known connection's packets close together.

use core::hint::cold_path;

use podlane_abi::{CalledProgram, Config, DropReason, Holder, Hook, Side, link_kind};

use crate::{
    branch, branch_ingress, deliver, dns,
    family::Family,
    flow, fragment, icmp,
    ip::{Icmp, Part},
    kernel::{self, Skb, Verdict},
    maps, mss, observe, origin,
    packet::{CtClass, ETHERNET, Packet, tcp},
    policy,
    recent::RecentPods,
    rewrite,
    shared::{Lookup, Shared},
    traffic,
};

pub const ARP: u16 = 0x0806;

#[inline(always)]
#[allow(unsafe_code)]
pub fn run<A: Family>(skb: &mut Skb) -> Verdict {
    let hook = skb.hook();
    if skb.has_ether_type(A::ETHER_TYPE) {
        if hook.side() == Side::STACK && skb.take_redirection() {
            let verdict = deliver::pass_redirected::<A>(skb, hook);
            return finish(skb, verdict);
        }
    } else if hook != Hook::FROM_POD || skb.has_ether_type(ARP) {
        return Verdict::CONTINUE;
    }
    let Some(state) = Shared::of_this_cpu(A::cpu_state()) else { return Verdict::DROP };
    let Some(packet) = state.packet(hook) else { return Verdict::DROP };
    // SAFETY: tc programs run with soft interrupts off, so nothing else runs on this CPU until this
    // one returns. A redirect leads into the next program only after that. Zeros make a valid `Packet`.
    let (packet, recent) = unsafe {
        packet.write_bytes(0, 1);
        (&mut *packet, &mut *state.recent_pods())
    };
    (packet.hook, packet.now) = (hook, kernel::now());
    (packet.key.side, packet.route.exit) = (hook.side(), Side::STACK);
    let outcome = if skb.has_ether_type(A::ETHER_TYPE) {
        process(skb, packet, recent)
    } else {
        Err(DropReason::NOT_IPV4)
    };
    let verdict = outcome.unwrap_or_else(|reason| {
        cold_path();
        packet.refusal = reason;
        Verdict::DROP
    });
    observe::record(skb, packet);
    let is_for_dns_program = dns::handoff::prepare(skb, packet, verdict);
    traffic::count(skb, packet, verdict);
    if is_for_dns_program {
        cold_path();
        // That program returns the verdict, so an answer's addresses are open before it is delivered.
        skb.tail_call(&maps::TAIL_CALLS, CalledProgram::DNS.place);
    }
    finish(skb, verdict)
}

/// Hands a branch's frame to the program that tags it.
#[inline(always)]
fn finish(skb: &mut Skb, verdict: Verdict) -> Verdict {
    if verdict != Verdict::NEEDS_VLAN_TAG {
        return verdict;
    }
    skb.tail_call(&maps::TAIL_CALLS, CalledProgram::VLAN_TAG.place);
    // Without its tag, the frame would leave with the trunk's security groups.
    observe::count(&maps::DROPS, DropReason::NOT_CONFIGURED.0.into());
    Verdict::DROP
}

#[inline(always)]
fn process<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    recent: &mut RecentPods<A>,
) -> Result<Verdict, DropReason> {
    let config = A::config().get(0).ok_or(DropReason::NOT_CONFIGURED)?;
    packet.epoch = config.epoch;
    let is_raw =
        packet.is_on_other_link() && maps::LINK_KINDS.read(skb.ifindex()) == Some(link_kind::RAW);
    packet.network = if is_raw { 0 } else { ETHERNET };
    if let Err(reason) = packet.parse(skb) {
        cold_path();
        // The node's own traffic is for its stack to judge.
        let of_pod = match packet.hook {
            Hook::FROM_POD => true,
            Hook::TO_ENI => maps::is_pod(packet.key.tuple.src),
            Hook::TO_POD => policy::isolates::<A>(skb.ifindex()),
            _ => false,
        };
        return if of_pod { Err(reason) } else { Ok(Verdict::CONTINUE) };
    }
    if A::HAS_DISCOVERY && is_link_control_traffic(packet)? {
        return Ok(Verdict::CONTINUE);
    }
    if packet.hook == Hook::FROM_POD {
        check_source(skb, packet, recent)?;
        // The pod's neighbour entry is permanent, and udev may have changed the veth's MAC since.
        skb.accept_any_mac();
    }
    if packet.hook == Hook::FROM_ENI
        && branch::may_hairpin()
        && let Some(verdict) = branch_ingress::receive(skb, packet, config)?
    {
        return Ok(verdict);
    }
    find_route(skb, packet, config)?;
    if packet.hook.side() != Side::STACK && packet.route.exit == Side::STACK {
        origin::note(skb, packet);
    }
    if packet.part != Part::Whole && fragment::is_replayed(skb, packet)? {
        // Its copy is on the way.
        return Ok(Verdict::DROP);
    }
    if packet.route.tuple != packet.key.tuple {
        rewrite::translate(skb, packet)?;
    }
    if packet.has_flag(tcp::SYN) && !packet.is_on_other_link() {
        cold_path();
        mss::clamp(skb, packet)?;
    }
    let verdict = deliver::deliver(skb, packet, recent)?;
    let may_hairpin = matches!(packet.hook, Hook::FROM_POD | Hook::TO_POD)
        && verdict == Verdict::CONTINUE
        && branch::may_hairpin()
        && branch::can_hairpin(skb, packet);
    if !may_hairpin {
        return Ok(verdict);
    }
    cold_path();
    if packet.hook == Hook::FROM_POD {
        packet.origin.link = skb.ifindex();
    } else {
        origin::recall(skb, packet);
    }
    let origin = &packet.origin;
    Ok(branch::hairpin_via_vpc::<A>(skb, packet.hook, origin.link, origin.is_pods_reply()))
}

/// Whether the packet stays on its link, as those of neighbour discovery and DHCP do. They have no
/// source that could be checked, so a pod may send only what it needs to be a host.
#[inline(always)]
fn is_link_control_traffic<A: Family>(packet: &Packet<A>) -> Result<bool, DropReason> {
    let hook = packet.hook;
    if hook == Hook::FROM_POD && packet.icmp == Icmp::FromRouter {
        return Err(DropReason::ROUTER_MESSAGE);
    }
    Ok(packet.key.tuple.dst.is_link_scoped()
        && (hook != Hook::FROM_POD || packet.icmp == Icmp::Discovery))
}

#[inline(always)]
fn check_source<A: Family>(
    skb: &Skb,
    packet: &Packet<A>,
    recent: &mut RecentPods<A>,
) -> Result<(), DropReason> {
    if recent
        .get(packet.key.tuple.src, packet.epoch, maps::local)
        .is_some_and(|pod| pod.ifindex == skb.ifindex())
    {
        return Ok(());
    }
    cold_path();
    match maps::local(packet.key.tuple.src) {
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
        cold_path();
        fragment::recall(packet);
    }
    let is_routed = if packet.ct_class == CtClass::IcmpError {
        cold_path();
        icmp::relate(skb, packet, config)
    } else {
        flow::follow(packet, config)
    };
    if !is_routed {
        cold_path();
        flow::decide(skb, packet, config)?;
    }
    Ok(())
}
