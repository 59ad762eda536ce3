//! Pods of a network, which share ENIs that have the network's security groups.
//!
//! Such a pod keeps its address, and whatever enters it must have come by its ENI. A packet from another link
//! therefore takes its last hop through the VPC, as for [`crate::branch`]. Unlike there, the node itself is exempt.

use podlane_abi::{Hook, LOOPBACK, Route, Side, link_kind, maps::scalar};

use crate::{
    family::global,
    maps::{self, LINK_KINDS},
    packet::{Origin, Packet},
    shared::Lookup,
};

#[inline(always)]
pub fn is_any() -> bool {
    maps::scalar(scalar::HAS_NETWORKS) != 0
}

/// The same number for a network's ENI and the veths of its pods, and 0 for every link that is no network's.
#[inline(never)]
pub fn of_link(link: u32) -> u8 {
    LINK_KINDS.read(link).filter(|kind| kind & link_kind::NETWORK != 0).unwrap_or(0)
}

/// The link that a packet has come by. `senders` is the veth of the pod that has its source address, or 0.
#[inline(always)]
pub fn entrance(arrival: u32, senders: u32) -> u32 {
    let is_lost = arrival == LOOPBACK || arrival == Origin::UNKNOWN_LINK;
    if is_lost && senders != 0 { senders } else { arrival }
}

/// Whether a packet would get from one link into a pod's veth without meeting a network's groups.
#[inline(always)]
pub fn is_crossing(entrance: u32, veth: u32) -> bool {
    entrance != 0 && of_link(entrance) != of_link(veth)
}

global! {
    /// Adds to `packet.confinement`. Returns false if the connection of a network's pod would get past its ENI.
    pub fn keep_to_network<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let source = maps::local(packet.key.tuple.src).unwrap_or_default();
        let (from, can_send) = (source.ifindex, crate::branch::can_send(source));
        let to = maps::local(packet.route.tuple.dst).unwrap_or_default().ifindex;
        let arrival = entrance(if packet.is_from_stack() { packet.origin.link } else { skb.ifindex() }, from);
        let is_reply = packet.origin.is_pods_reply();
        if packet.route.exit == Side::POD && is_crossing(arrival, to) {
            packet.confinement.hairpins = true;
            packet.confinement.needs_masquerade |= !can_send && !is_reply;
        }
        let is_by_veth = packet.hook == Hook::FROM_POD || packet.origin.flags & Origin::OF_POD != 0 || from == arrival;
        if !is_by_veth || of_link(arrival) == 0 {
            return true;
        }
        packet.confinement.keeps_source = true;
        if to == arrival || is_reply || packet.route.exit == Side::STACK {
            return true;
        }
        packet.route.flags &= !Route::MASQUERADED;
        // With the node's address, which netfilter may have given it, it would pass for the node.
        from == arrival && packet.hook != Hook::TO_LINK
    }
}
