//! The programs that are attached to links.

use podlane_abi::{CalledProgram, DropReason, Hook};

use crate::{
    ip::ETHER_TYPE_IPV6,
    kernel::{Skb, Verdict},
    maps::{DROPS, TAIL_CALLS},
    observe,
    pipeline::ARP,
};

/// Hands a packet to its family's pipeline. IPv4's also gets what is not IP.
#[inline(always)]
pub fn enter<const HOOK: u8>(skb: &mut Skb) -> Verdict {
    skb.set_hook(Hook(HOOK));
    // A call returns on a node without IPv6, and after the array has lost its pin, when the kernel empties it.
    let reason = if skb.has_ether_type(ETHER_TYPE_IPV6) {
        skb.tail_call(&TAIL_CALLS, CalledProgram::IPV6_PIPELINE.place);
        DropReason::NOT_IPV4
    } else {
        skb.tail_call(&TAIL_CALLS, CalledProgram::IPV4_PIPELINE.place);
        DropReason::NOT_CONFIGURED
    };
    // Nothing has judged the packet, so it may neither enter a pod nor leave one.
    if matches!(Hook(HOOK), Hook::FROM_POD | Hook::TO_POD) && !skb.has_ether_type(ARP) {
        observe::count(&DROPS, reason.0.into());
        return Verdict::DROP;
    }
    Verdict::CONTINUE
}
