//! Counts bytes: for each pod and class of peer, and for each connection while somebody observes those.
//!
//! A packet is counted where it enters a pod or leaves the node, because only there has netfilter had its say.
//! What a pod hands to the stack counts as sent to the node, until it comes out of the stack for somewhere else.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};
use podlane_abi::{
    ByteCounts, ClientKey, Destination, DropReason, Holder, Hook, LOOPBACK, Local, PeerClass,
    Route, Side, TrafficKey, VPC_GROUP, maps::scalar,
};

use crate::{
    family::{Family, global},
    ip::Part,
    kernel::{Skb, Verdict},
    maps, origin,
    packet::{CtClass, Origin, Packet},
    shared::Lookup,
    table,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Sent,
    Received,
}

/// Counts a packet that has been through the pipeline.
#[inline(always)]
pub fn count<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, verdict: Verdict) {
    if verdict == Verdict::DROP || packet.refusal != DropReason::NONE || packet.bytes == 0 {
        return;
    }
    if maps::scalar(scalar::IS_COUNTING_OFF) == 0 {
        if packet.is_from_stack() {
            count_out_of_stack(skb, packet);
        } else {
            count_arrival(skb, packet);
        }
    }
    if packet.now <= maps::scalar(scalar::CONNECTION_BYTES_LEASE) {
        count_for_connection(packet);
    }
}

global! {
    /// Counts a packet that has come from a pod or a link. Like the functions below, it returns true.
    fn count_arrival<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let bytes = packet.bytes.into();
        if packet.hook == Hook::FROM_POD {
            let class = if packet.route.exit == Side::WIRE { class_of_destination(packet) } else { PeerClass::NODE };
            add_for_pod::<A>(skb.ifindex(), class, Direction::Sent, bytes);
            if packet.receiver != 0 {
                add_for_pod::<A>(packet.receiver, class, Direction::Received, bytes);
            }
        } else if packet.receiver != 0 {
            (packet.origin.client, packet.origin.server) = (packet.key.tuple.src, packet.key.tuple.dst);
            add_for_pod::<A>(packet.receiver, class_of_source(packet), Direction::Received, bytes);
        } else if packet.hook == Hook::FROM_ENI && packet.route.exit == Side::WIRE {
            let (arrived, origin) = (&packet.key.tuple, &mut packet.origin);
            (origin.client, origin.server, origin.server_port) = (arrived.src, arrived.dst, arrived.dst_port);
            count_passed_on(packet);
        }
        true
    }
}

global! {
    fn count_out_of_stack<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        let (link, exit) = (skb.ingress_ifindex(), packet.route.exit);
        // The stack makes IPv6 fragments anew, without their link.
        let is_nodes_own = link == 0 && packet.part == Part::Whole;
        if exit == Side::STACK || (exit == Side::WIRE && is_nodes_own) {
            return true;
        }
        // An entry that leads to the wire has a class only if it is a pod's.
        let is_known = packet.route.class() != PeerClass::UNKNOWN && link > LOOPBACK;
        if !is_known && !packet.origin.is_noted {
            origin::recall(skb, packet);
        }
        if !packet.origin.is_noted || packet.origin.client == A::ANY {
            (packet.origin.client, packet.origin.server) = (packet.key.tuple.src, packet.key.tuple.dst);
        }
        if exit == Side::POD {
            let receiver = if packet.receiver == 0 { skb.ifindex() } else { packet.receiver };
            add_for_pod::<A>(receiver, class_of_source(packet), Direction::Received, packet.bytes.into());
            return true;
        }
        let sender = if is_known { link } else { sending_pod(packet) };
        if sender != 0 {
            // The stack may have split the packet, and has then added this fragment's header.
            let added = if packet.part == Part::Later { packet.transport - packet.network } else { 0 };
            let handed_over = u64::from(packet.bytes).wrapping_sub(added.into());
            add_for_pod::<A>(sender, PeerClass::NODE, Direction::Sent, handed_over.wrapping_neg());
            add_for_pod::<A>(sender, class_of_destination(packet), Direction::Sent, packet.bytes.into());
        } else if packet.origin.is_noted {
            count_passed_on(packet);
        }
        true
    }
}

/// The veth of the pod that has handed the packet to the stack, or 0.
#[inline(never)]
fn sending_pod<A: Family>(packet: &Packet<A>) -> u32 {
    let origin = &packet.origin;
    if origin.is_noted {
        return if origin.flags & Origin::OF_POD == 0 { 0 } else { origin.link };
    }
    maps::local(packet.key.tuple.src).filter(Local::is_pod).map_or(0, |pod| pod.ifindex)
}

global! {
    /// Counts, on its way in and on its way out, what the node passes between a Service's client and a backend
    /// elsewhere. A packet that it merely routes is nobody's.
    fn count_passed_on<A>(packet: &mut Packet<A>) -> bool, else false, {
        let (origin, left, is_reply) = (&packet.origin, &packet.route.tuple, packet.route.is_from_server());
        let is_translated = if is_reply { left.src != origin.client } else { left.dst != origin.server };
        if !is_translated || packet.ct_class == CtClass::IcmpError {
            return true;
        }
        let classes = [classify(packet, Direction::Received), classify(packet, Direction::Sent)];
        let (address, port) = if is_reply { (left.src, left.src_port) } else { (origin.server, origin.server_port) };
        let mut key = TrafficKey { veth: 0, address, port, protocol: packet.key.protocol, class: classes[0] };
        add(&key, Direction::Received, packet.bytes.into());
        key.class = classes[1];
        add(&key, Direction::Sent, packet.bytes.into());
        true
    }
}

#[inline(always)]
fn class_of_source<A: Family>(packet: &Packet<A>) -> PeerClass {
    class_of_peer(packet, Direction::Received)
}

#[inline(always)]
fn class_of_destination<A: Family>(packet: &Packet<A>) -> PeerClass {
    class_of_peer(packet, Direction::Sent)
}

/// The class is looked up once for each direction of a connection, and again after the node has changed.
#[inline(always)]
fn class_of_peer<A: Family>(packet: &Packet<A>, direction: Direction) -> PeerClass {
    let known = packet.route.class();
    if known != PeerClass::UNKNOWN {
        return known;
    }
    let class = classify(packet, direction);
    if !matches!(packet.ct_class, CtClass::Untracked | CtClass::IcmpError)
        && let Some(flow) = table::get(&packet.key)
    {
        flow.set_flags(Route::with_class(flow.flags(), class));
    }
    class
}

/// The class of the end that the packet goes to, or has come from.
#[inline(never)]
fn classify<A: Family>(packet: &Packet<A>, direction: Direction) -> PeerClass {
    let (left, origin) = (&packet.route.tuple, &packet.origin);
    let (own, peer, is_by_other_link) = match direction {
        Direction::Sent => (&left.src, &left.dst, packet.hook == Hook::TO_LINK),
        Direction::Received => {
            (&origin.server, &origin.client, origin.flags & Origin::BY_OTHER_LINK != 0)
        }
    };
    if maps::holder(*peer) != Holder::VACANT {
        return PeerClass::NODE;
    }
    if let Some(inside) = find(VPC_GROUP, peer) {
        return inside.class;
    }
    // After SNAT the node's address counts, and so the route table of the primary ENI's subnet.
    let table = find(VPC_GROUP, own).map_or(0, |subnet| subnet.route_table);
    let routed = if table == 0 || is_by_other_link { None } else { find(table.into(), peer) };
    let class = routed.map_or(PeerClass::INTERNET, |route| route.class);
    // A client outside has come by a load balancer or a public address, since a NAT gateway lets none in.
    let is_peer_client = packet.route.is_from_server() == (direction == Direction::Sent);
    if is_peer_client && class.crosses_nat_gateway() { PeerClass::INTERNET } else { class }
}

#[inline(always)]
fn find<A: Family>(group: u32, address: &A) -> Option<&'static Destination> {
    A::peer_classes().get(&Key::new(32 + A::BITS, ClientKey { group, address: *address }))
}

#[inline(never)]
fn add_for_pod<A: Family>(veth: u32, class: PeerClass, direction: Direction, bytes: u64) {
    add(&TrafficKey { veth, address: A::ANY, port: 0, protocol: 0, class }, direction, bytes);
}

/// Each CPU has its own part of a count, which may wrap around by itself.
#[inline(always)]
fn add<A: Family>(key: &TrafficKey<A>, direction: Direction, bytes: u64) {
    let counts = A::traffic().lookup(key).or_else(|| {
        // If another CPU has just made the entry, the second look finds it.
        let _ = A::traffic().insert(key, ByteCounts::default(), BPF_NOEXIST.into());
        A::traffic().lookup(key)
    });
    if let Some(counts) = counts {
        let count = counts.count(direction == Direction::Sent);
        count.set(count.get().wrapping_add(bytes));
    }
}

global! {
    /// Counts for a pod's connection, under the key of the direction that has made its entries.
    fn count_for_connection<A>(packet: &Packet<A>) -> bool, else false, {
        let has_entry = !matches!(packet.ct_class, CtClass::Untracked | CtClass::IcmpError)
            && (!packet.parties.is_new || packet.is_recorded);
        if !has_entry || (packet.key.side != Side::POD && packet.route.exit != Side::POD) {
            return true;
        }
        let is_reply = packet.route.has(Route::REPLY);
        let key = if is_reply { packet.key.twin(&packet.route) } else { packet.key };
        // An earlier connection may have had the same key.
        if packet.parties.is_new || A::connection_bytes().lookup(key).is_none() {
            let _ = A::connection_bytes().insert(key, ByteCounts::default(), 0);
        }
        if let Some(counts) = A::connection_bytes().lookup(key) {
            counts.count(!is_reply).add(packet.bytes.into());
        }
        true
    }
}
