//! Receives packets on a node that has branch ENIs or networks: those for a branch, and those of its own pods that
//! [`crate::branch::hairpin_via_vpc`] has sent through the VPC.

use podlane_abi::{Config, DropReason, FlowKey, Holder, Local, Path, Route, Side};

use crate::{
    branch::{is_strict, trunk, vlan_of},
    family::{Family, global},
    fragment, icmp,
    ip::Part,
    kernel::{Skb, Verdict},
    maps, network, origin,
    packet::{CtClass, Packet},
    policy, table,
};

/// Takes a packet from an ENI of a node that has branches or networks. Returns a verdict if that settles it.
#[inline(always)]
pub fn receive<A: Family>(
    skb: &mut Skb,
    packet: &mut Packet<A>,
    config: &Config<A>,
) -> Result<Option<Verdict>, DropReason> {
    if skb.ifindex() == trunk() && !untag(skb, packet) {
        return Err(DropReason::UNKNOWN_BRANCH);
    }
    if !is_hairpinned(packet) {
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
    Ok(Some(receive_hairpin(skb, packet)))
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
    /// Whether the packet has the addresses of one that [`crate::branch::hairpin_via_vpc`] sends.
    fn is_hairpinned<A>(packet: &Packet<A>) -> bool, else false, {
        let held = |address| maps::local(address).filter(|local| local.holder != Holder::VACANT);
        let Some(from) = held(packet.key.tuple.src) else { return false };
        held(packet.key.tuple.dst).is_some_and(|to| {
            is_strict(from.ifindex) || is_strict(to.ifindex) || network::of_link(from.ifindex) != network::of_link(to.ifindex)
        })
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
        let is_error = packet.ct_class == CtClass::IcmpError && icmp::read_quote(skb, packet);
        let record = if is_error { find_record(packet, &packet.quote.key) } else { find_record(packet, &packet.key) };
        match record {
            Record::Current => return true,
            Record::OutdatedReply => packet.route.flags = Route::REPLY,
            Record::Outdated | Record::Missing => {}
        }
        if is_error && record != Record::Missing {
            return true;
        }
        packet.parties.is_hairpinned = true;
        if !policy::permits(skb, packet, config) {
            return false;
        }
        // No connection of a pod that has rules goes without an entry.
        let is_forged = record == Record::Missing
            && matches!(packet.ct_class, CtClass::New | CtClass::MidStream)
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
    /// The node has changed since the connection was judged, and the packet is the server's.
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
fn receive_hairpin<A: Family>(skb: &mut Skb, packet: &mut Packet<A>) -> Verdict {
    let Some(pod) = maps::local(packet.key.tuple.dst).filter(Local::is_pod) else {
        origin::note(skb, packet);
        return Verdict::CONTINUE;
    };
    packet.route.exit = Side::POD;
    Verdict::out_of(skb, pod.ifindex, packet.key.tuple.dst)
}
