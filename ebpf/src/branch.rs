//! Pods that have a branch ENI, which is a VLAN on the node's trunk ENI.
//!
//! Only the VPC knows their security groups. In strict mode, it must therefore also see what such a
//! pod exchanges with its own node. Those connections cross the stack and are routed, translated and
//! judged like any other local one. Then [`hairpin_via_vpc`] sends each packet's last hop through the VPC, and
//! [`crate::branch_ingress`] delivers what comes back.

use podlane_abi::{
    DropReason, Holder, Hook, Local, NO_ENI, Route, Side, TRUNK_ENI, link_kind, maps::scalar,
};

use crate::{
    family::{Family, global},
    kernel::{Skb, Verdict},
    maps::{self, LINK_KINDS},
    network,
    packet::{Confinement, CtClass, ETHERNET, Packet},
    shared::Lookup,
};

/// The index of the trunk's link. It is 0 on a node that has neither a trunk nor a branch.
#[inline(always)]
pub fn trunk() -> u32 {
    maps::scalar(scalar::TRUNK)
}

/// Whether some of the node's pods exchange packets with each other only through the VPC.
#[inline(always)]
pub fn may_hairpin() -> bool {
    trunk() != 0 || network::is_any()
}

#[inline(always)]
pub fn is_strict(veth: u32) -> bool {
    LINK_KINDS.read(veth) == Some(link_kind::STRICT)
}

/// The VLAN id of an ENI that is a branch.
#[inline(always)]
pub fn vlan_of(eni: u8) -> Option<u8> {
    (eni > TRUNK_ENI && eni != NO_ENI).then(|| eni - TRUNK_ENI)
}

global! {
    /// Fills in `packet.confinement` for the exit in `packet.route`. Returns false if a strict pod's
    /// connection would get past its groups.
    pub fn confine<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let arrival = if packet.is_from_stack() { packet.origin.link } else { skb.ifindex() };
        if packet.key.tuple.src.is_egress() || packet.route.tuple.dst.is_egress() {
            return true;
        }
        // An `Option` that lived across the lookups below would be read from the stack even if it
        // were `None`, and Linux 6.1 refuses to read what has not been written.
        let source = maps::local(packet.key.tuple.src).unwrap_or_default();
        let target = maps::local(packet.route.tuple.dst).unwrap_or_default();
        let (from, to) = (source.ifindex, target.ifindex);
        let is_from_strict = is_strict(arrival);
        let enters_strict = packet.route.exit == Side::POD && is_strict(to) && arrival != trunk();
        packet.confinement = Confinement {
            keeps_source: is_from_strict,
            hairpins: enters_strict || (is_from_strict && packet.route.exit == Side::POD),
            needs_masquerade: enters_strict && !can_send(source),
        };
        if !is_from_strict || to == arrival || packet.origin.is_pods_reply() {
            return true;
        }
        packet.route.flags &= !Route::MASQUERADED;
        let is_for_other_link = packet.hook == Hook::TO_LINK
            || packet.route.tuple.dst.is_group()
            || (target.holder == Holder::NODE && target.eni == NO_ENI);
        from == arrival && !is_for_other_link
    }
}

/// Whether an address is a pod's, or the node's own in the VPC.
#[inline(always)]
pub fn can_send(local: Local) -> bool {
    local.is_pod() || (local.holder == Holder::NODE && local.eni != NO_ENI)
}

/// Whether the VPC could tell which connection a packet belongs to. It has not seen the addresses
/// that a reply is translated to, nor the packet that the node itself refuses.
#[inline(always)]
pub fn can_hairpin<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    let is_nodes_error = packet.ct_class == CtClass::IcmpError && skb.ingress_ifindex() == 0;
    let is_translated_reply =
        packet.route.has(Route::REPLY) && packet.route.tuple != packet.key.tuple;
    packet.refusal == DropReason::NONE && !is_nodes_error && !is_translated_reply
}

/// Sends a packet that is about to enter a pod, or the node, out to the VPC if either end is strict, or if it
/// crosses between networks.
/// `arrival` is the link by which the packet has reached the node.
#[inline(never)]
pub fn hairpin_via_vpc<A: Family>(
    skb: &mut Skb,
    hook: Hook,
    arrival: u32,
    is_pods_reply: bool,
) -> Verdict {
    let has_strict_end = is_strict(arrival) || (is_strict(skb.ifindex()) && arrival != trunk());
    if !has_strict_end && (hook == Hook::FROM_POD || !network::is_any()) {
        return Verdict::CONTINUE;
    }
    let end = |index: usize| {
        let address = A::addresses(&skb.header(ETHERNET).ok()?)[index];
        maps::local(address).filter(|&local| can_send(local) && !address.is_egress())
    };
    let Some(to) = end(1).map(|to| to.holder) else { return Verdict::CONTINUE };
    let Some(from) = end(0) else { return Verdict::CONTINUE };
    if !has_strict_end
        && !network::is_crossing(network::entrance(arrival, from.ifindex), skb.ifindex())
    {
        return Verdict::CONTINUE;
    }
    // A pod's reply has the node's address if the stack has translated it.
    let is_translated_reply = from.holder == Holder::NODE && is_pods_reply;
    if is_translated_reply || (hook == Hook::FROM_POD && to != Holder::NODE) {
        return Verdict::CONTINUE;
    }
    let Some(eni) = maps::eni::<A>(from.eni) else { return Verdict::DROP };
    Verdict::out_of(skb, eni.ifindex, eni.gateway)
}
