//! Pods that have a branch ENI, which is a VLAN on the node's trunk ENI.
//!
//! Only the VPC knows their security groups. In strict mode, it must therefore also see what such a
//! pod exchanges with its own node. Those connections cross the stack and are routed, translated and
//! judged like any other local one. Then [`detour`] sends each packet's last hop through the VPC, and
//! [`take_back`] delivers what comes back.

use podlane_abi::{
    Config, DropReason, FlowKey, Holder, Hook, Local, NO_ENI, Path, Route, Side, TRUNK_ENI,
    link_kind, mark,
};

use crate::{
    family::{Family, global},
    fragment, icmp,
    ip::Part,
    kernel::{Skb, Verdict},
    maps::{self, BRANCH_MACS, LINK_KINDS},
    packet::{Confinement, ETHERNET, Packet, Role},
    policy,
    shared::Lookup,
    table, tag,
};

/// The index of the trunk's link. It is 0 on a node that has neither a trunk nor a branch.
#[inline(always)]
pub fn trunk() -> u32 {
    BRANCH_MACS.read(0).map_or(0, |[a, b, c, d, ..]| u32::from_ne_bytes([a, b, c, d]))
}

#[inline(always)]
fn is_strict(veth: u32) -> bool {
    LINK_KINDS.read(veth) == Some(link_kind::STRICT)
}

/// The VLAN id of an ENI that is a branch.
#[inline(always)]
pub fn vlan_of(eni: u8) -> Option<u8> {
    (eni > TRUNK_ENI && eni != NO_ENI).then(|| eni - TRUNK_ENI)
}

/// Makes a frame that is about to leave by the trunk the branch's. One that has a tag has come
/// through a VLAN link of aws-node's.
#[inline(never)]
pub fn tag(skb: &mut Skb, vlan: u8) -> Verdict {
    let Some([mac @ .., _, _]) = BRANCH_MACS.read(vlan.into()) else { return Verdict::DROP };
    let is_tagged = skb.vlan() != 0
        || (skb.change_header(0, |macs: &mut [[u8; 6]; 2]| macs[1] = mac).is_ok()
            && skb.push_vlan(vlan));
    if is_tagged { Verdict::CONTINUE } else { Verdict::DROP }
}

/// Takes a packet from an ENI of a node that has branches. Returns a verdict if that settles it.
#[inline(always)]
pub fn receive<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
) -> Result<Option<Verdict>, DropReason> {
    if skb.ifindex() == trunk() && !untag(skb, packet) {
        return Err(DropReason::UNKNOWN_BRANCH);
    }
    if !has_returned(packet) {
        return Ok(None);
    }
    (packet.route.tuple, packet.route.path) = (packet.key.tuple, Path::DIRECT);
    if maps::policy_generation() != 0 {
        if !is_admitted(skb, packet, config) {
            return Err(packet.refusal);
        }
        if packet.part == Part::First {
            fragment::note_first(skb, packet);
        }
    }
    Ok(Some(take_back(skb, packet)))
}

global! {
    /// Returns false unless the frame is for the pod that has its tag. The trunk's own address serves
    /// nothing. A fragment that is received again has lost its tag.
    fn untag<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let pod = maps::local(packet.key.tuple.dst).filter(Local::is_pod);
        let Some(vlan) = pod.and_then(|pod| vlan_of(pod.eni)) else { return false };
        skb.accept_any_mac();
        skb.vlan() == 0 || (skb.vlan() == vlan.into() && skb.pop_vlan())
    }
}

global! {
    /// Whether the packet has the addresses of one that [`detour`] sends.
    fn has_returned<A>(packet: &Packet<A>) -> bool, else false, {
        let held = |address| maps::local(address).filter(|local| local.holder != Holder::VACANT);
        let Some(from) = held(packet.key.tuple.src) else { return false };
        held(packet.key.tuple.dst).is_some_and(|to| is_strict(from.ifindex) || is_strict(to.ifindex))
    }
}

global! {
    /// Whether network policy lets a packet in that seems to have returned. An ENI with no source check
    /// can forge such a packet, so the flow table must show that its connection has been judged on its
    /// way out. What the table cannot vouch for is judged by its addresses.
    fn is_admitted<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        if packet.part == Part::Later {
            fragment::recall(packet);
            packet.route.tuple = packet.key.tuple;
        }
        let is_error = packet.role == Role::Reports && icmp::read_quote(skb, packet);
        let record = if is_error { find_record(packet, &packet.quote.key) } else { find_record(packet, &packet.key) };
        match record {
            Record::Current => return true,
            Record::OutdatedReply => packet.route.flags = Route::REPLY,
            Record::Outdated | Record::Missing => {}
        }
        if is_error && record != Record::Missing {
            return true;
        }
        packet.parties.has_returned = true;
        if !policy::permits(skb, packet, config) {
            return false;
        }
        // No connection of a pod that has rules goes without an entry.
        let is_forged = record == Record::Missing
            && matches!(packet.role, Role::Opens | Role::Continues)
            && policy::needs_entry(packet);
        packet.passes(if is_forged { Err(DropReason::SPOOFED_SOURCE) } else { Ok(()) })
    }
}

/// What the flow table has for a packet that has returned.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Record {
    Missing,
    /// The connection has been judged since the node last changed.
    Current,
    Outdated,
    /// The same, and the packet is the server's.
    OutdatedReply,
}

global! {
    /// The packet may have been translated before it left, so its entry is found by way of its twin.
    fn find_record<A>(packet: &Packet<A>, key: &FlowKey<A>) -> Record, else Record::Missing, {
        let side = if maps::is_pod(key.tuple.dst) { Side::POD } else { Side::STACK };
        let mut key = FlowKey::new(key.tuple.reversed(), key.protocol, side);
        let Some(twin) = table::search(&key) else { return Record::Missing };
        (key.tuple, key.side) = (twin.tuple().reversed(), twin.exit());
        match table::search(&key) {
            Some(flow) if flow.expires() < packet.now => Record::Missing,
            Some(flow) if flow.epoch() == packet.epoch => Record::Current,
            Some(flow) if flow.has(Route::REPLY) => Record::OutdatedReply,
            Some(_) => Record::Outdated,
            None => Record::Missing,
        }
    }
}

#[inline(never)]
fn take_back<A: Family>(skb: &mut Skb, packet: &mut Packet<A>) -> Verdict {
    let Some(pod) = maps::local(packet.key.tuple.dst).filter(Local::is_pod) else {
        return Verdict::CONTINUE;
    };
    packet.route.exit = Side::POD;
    skb.add_mark(mark::HANDLED);
    Verdict::out_of(pod.ifindex, packet.key.tuple.dst)
}

global! {
    /// Fills in `packet.confinement` for the exit in `packet.route`. Returns false if a strict pod's
    /// connection would get past its groups.
    pub fn confine<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let arrival = skb.arrival(packet.is_from_stack());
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
            has_detour: enters_strict || (is_from_strict && packet.route.exit == Side::POD),
            needs_masquerade: enters_strict && !can_send(source),
        };
        if !is_from_strict || to == arrival || tag::is_pods_reply(skb, packet) {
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
fn can_send(local: Local) -> bool {
    local.is_pod() || (local.holder == Holder::NODE && local.eni != NO_ENI)
}

/// Whether the VPC could tell which connection a packet belongs to. It has not seen the addresses
/// that a reply is translated to, nor the packet that the node itself refuses.
#[inline(always)]
pub fn can_take_detour<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    let is_nodes_error = packet.role == Role::Reports && skb.ingress_ifindex() == 0;
    let is_translated_reply =
        packet.route.has(Route::REPLY) && packet.route.tuple != packet.key.tuple;
    packet.refusal == DropReason::NONE && !is_nodes_error && !is_translated_reply
}

/// Sends a packet that is about to enter a pod, or the node, out to the VPC if either end is strict.
#[inline(never)]
pub fn detour<A: Family>(skb: &mut Skb, hook: Hook) -> Verdict {
    let arrival = skb.arrival(hook != Hook::FROM_POD);
    if !is_strict(arrival) && (!is_strict(skb.ifindex()) || arrival == trunk()) {
        return Verdict::CONTINUE;
    }
    let end = |index: usize| {
        let address = A::addresses(&skb.header(ETHERNET).ok()?)[index];
        maps::local(address).filter(|&local| can_send(local) && !address.is_egress())
    };
    let Some(to) = end(1).map(|to| to.holder) else { return Verdict::CONTINUE };
    let Some(from) = end(0) else { return Verdict::CONTINUE };
    // A pod's reply has the node's address if the stack has translated it.
    let is_disguised = from.holder == Holder::NODE && skb.tag() == tag::PODS_REPLY;
    if is_disguised || (hook == Hook::FROM_POD && to != Holder::NODE) {
        return Verdict::CONTINUE;
    }
    let Some(eni) = maps::eni::<A>(from.eni) else { return Verdict::DROP };
    skb.add_mark(mark::HANDLED);
    Verdict::out_of(eni.ifindex, eni.gateway)
}
