//! The steps that every packet takes, in order.

use aya_ebpf::programs::TcContext;
use podlane_abi::{Config, DropReason, Hook, Side, mark};

use crate::{
    deliver, flow, fragment, icmp,
    kernel::{self, Skb, Verdict},
    maps, mss, observe,
    packet::{Packet, Part, Role, tcp},
    rewrite, route,
};

const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;

#[inline(always)]
pub fn run(context: &TcContext, hook: Hook) -> i32 {
    let mut skb = Skb::new(context.skb.skb);
    if hook.side() == Side::STACK && skb.take_mark(mark::HANDLED) {
        return deliver::handled(&mut skb, hook).0;
    }
    let is_ipv4 = skb.has_ether_type(IPV4);
    if !is_ipv4 && (hook != Hook::FROM_POD || skb.has_ether_type(ARP)) {
        return Verdict::CONTINUE.0;
    }

    let mut packet = Packet { hook, now: kernel::now(), ..Packet::default() };
    packet.key.side = hook.side();
    packet.route.exit = Side::STACK;
    let outcome =
        if is_ipv4 { process(&mut skb, &mut packet, hook) } else { Err(DropReason::NOT_IPV4) };
    let verdict = outcome.unwrap_or_else(|reason| {
        packet.refusal = reason;
        Verdict::DROP
    });
    observe::record(&packet);
    verdict.0
}

#[inline(always)]
fn process(skb: &mut Skb, packet: &mut Packet, hook: Hook) -> Result<Verdict, DropReason> {
    let config = maps::CONFIG.get(0).ok_or(DropReason::NOT_CONFIGURED)?;
    packet.epoch = config.epoch;
    packet.wants_masquerade = hook.side() == Side::STACK && skb.take_mark(mark::MASQUERADE);
    if let Err(reason) = packet.parse(skb) {
        // The node's own traffic is for its stack to judge.
        let of_pod =
            hook == Hook::FROM_POD || (hook == Hook::TO_ENI && route::is_pod(packet.key.tuple.src));
        return if of_pod { Err(reason) } else { Ok(Verdict::CONTINUE) };
    }
    if hook == Hook::FROM_POD {
        check_source(skb, packet)?;
        // The pod's neighbour entry is permanent, and udev may have changed the veth's MAC since.
        skb.accept_any_mac();
    }
    find_route(skb, packet, config)?;
    if packet.route.tuple != packet.key.tuple {
        rewrite::translate(skb, packet)?;
    }
    if packet.has_flag(tcp::SYN) {
        mss::clamp(skb, packet)?;
    }
    deliver::deliver(skb, packet, hook)
}

#[inline(always)]
fn check_source(skb: &Skb, packet: &Packet) -> Result<(), DropReason> {
    match maps::local(packet.key.tuple.src) {
        Some(pod) if pod.ifindex == skb.ifindex() => Ok(()),
        _ => Err(DropReason::SPOOFED_SOURCE),
    }
}

/// Fills in `packet.route`.
#[inline(always)]
fn find_route(skb: &mut Skb, packet: &mut Packet, config: &Config) -> Result<(), DropReason> {
    if packet.part == Part::Later {
        fragment::recall(packet);
    }
    let is_routed = if packet.role == Role::Reports {
        icmp::relate(skb, packet, config)
    } else {
        flow::follow(packet, config)
    };
    if !is_routed && !flow::decide(skb, packet, config) {
        return Err(packet.refusal);
    }
    if packet.part != Part::Whole {
        fragment::remember(packet)?;
    }
    Ok(())
}
