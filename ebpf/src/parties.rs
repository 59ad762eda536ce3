//! Finds out who a connection's client and server are, and which rule sets they have.
//!
//! A connection that crosses the stack is seen twice, and netfilter may change either address in
//! between. On its way out, the link that it came in by tells who really sent it. A tag on the packet
//! carries what only the first program knew.

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{
    ANY_CLASS, ClientKey, Config, Holder, Hook, Local, Route, Side, Subject, SubjectKey, Tuple,
};

use crate::{
    family::{Family, global},
    kernel::Skb,
    maps,
    packet::Packet,
    shared::Lookup,
};

/// The tag of a pod's reply. The stack may give it addresses that no entry of the flow table has.
pub const REPLY: u32 = 0xffff;
/// Any other tag holds a class plus one in these bits, and above them its generation's last bit.
const CLASS_BITS: u32 = 15;
const CLASS_MASK: u32 = (1 << CLASS_BITS) - 1;

#[inline(always)]
pub fn subject<A: Family>(generation: u32, veth: u32) -> Subject<A> {
    A::subjects().read(SubjectKey { generation, veth }).unwrap_or_default()
}

#[inline(always)]
pub fn class<A: Family>(generation: u32, address: A) -> u32 {
    let key = Key::new(32 + A::BITS, ClientKey { group: generation, address });
    A::peers().get(&key).copied().unwrap_or(ANY_CLASS)
}

#[inline(always)]
fn veth_of<A: Family>(address: A) -> u32 {
    maps::local(address).filter(Local::is_pod).map_or(0, |pod| pod.ifindex)
}

/// Tags a pod's packet for the stack, whatever the pod itself has put there.
#[inline(always)]
pub fn tag_from_pod<A: Family>(skb: &mut Skb, packet: &Packet<A>) {
    let is_reply = packet.route.has(Route::REPLY) || packet.parties.is_reply;
    skb.set_tag(if is_reply { REPLY } else { 0 });
}

/// Whether [`tag_from_pod`] has taken the packet for a reply, before it crossed the stack.
#[inline(always)]
pub fn is_pods_reply<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    packet.is_from_stack() && skb.tag() == REPLY
}

global! {
    /// Tags a packet for the stack with its sender's class, which masquerade would hide. Returns false
    /// for a class that does not fit, whose clients are then judged by the address that they are given.
    pub fn tag_from_wire<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let generation = maps::policy_generation();
        let class = class(generation, packet.key.tuple.src);
        let fits = class < CLASS_MASK - 1;
        skb.set_tag(if fits { (generation & 1) << CLASS_BITS | (class + 1) } else { 0 });
        fits
    }
}

global! {
    /// Fills in `packet.parties`, whose generation and direction are given. Returns whether either
    /// end has rules for this connection.
    pub fn identify<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else true, {
        let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
        let forward = Tuple { dst: left.dst, dst_port: left.dst_port, ..*arrived };
        packet.parties.tuple = if packet.parties.is_reply { forward.reversed() } else { forward };
        packet.parties.hidden_class = 0;
        identify_server(skb, packet);
        identify_client(skb, packet);
        if packet.parties.egress != 0 && is_egress_exempt(packet, config) {
            packet.parties.egress = 0;
        }
        packet.parties.ingress != 0 || packet.parties.egress != 0
    }
}

#[inline(never)]
fn identify_server<A: Family>(skb: &Skb, packet: &mut Packet<A>) {
    let parties = &mut packet.parties;
    let veth = match veth_of(parties.tuple.dst) {
        // The pod is a router for that address.
        0 if packet.hook == Hook::TO_POD && !parties.is_reply => skb.ifindex(),
        veth => veth,
    };
    let server = subject::<A>(parties.generation, veth);
    parties.ingress = server.ingress;
    parties.is_guarded = server.ingress != 0 || server.egress != 0;
}

/// A pod's own node may always reach it, so that its probes work.
#[inline(never)]
fn identify_client<A: Family>(skb: &Skb, packet: &mut Packet<A>) {
    let (address, parties) = (packet.parties.tuple.src, &mut packet.parties);
    let is_nodes = || maps::holder(address) == Holder::NODE;
    let mut is_masqueraded = false;
    let veth = match packet.key.side {
        _ if parties.is_reply => {
            // Only the client's own packets show who is behind such an address.
            if packet.route.exit == Side::STACK && (address.is_link_local() || is_nodes()) {
                parties.ingress = 0;
            }
            veth_of(address)
        }
        Side::POD => skb.ifindex(),
        Side::WIRE => 0,
        _ if skb.ingress_ifindex() == 0 => {
            parties.ingress = 0;
            0
        }
        _ if skb.tag() == REPLY => 0,
        _ => {
            is_masqueraded = is_nodes();
            skb.ingress_ifindex()
        }
    };
    let client = subject::<A>(parties.generation, veth);
    parties.egress = client.egress;
    parties.is_guarded |= client.ingress != 0 || client.egress != 0;
    if is_masqueraded && client.address != A::ANY {
        parties.tuple.src = client.address;
    } else if is_masqueraded && skb.tag() >> CLASS_BITS == parties.generation & 1 {
        parties.hidden_class = skb.tag() & CLASS_MASK;
    }
}

/// A pod may always reach its node's primary address. A connection that kube-proxy may yet translate
/// is judged when it comes out of the stack.
#[inline(never)]
fn is_egress_exempt<A: Family>(packet: &Packet<A>, config: &Config<A>) -> bool {
    let (from, to) = (packet.key.side, packet.route.exit);
    let sides = if packet.parties.is_reply { (to, from) } else { (from, to) };
    let server = packet.parties.tuple.dst;
    server == config.node || (sides == (Side::POD, Side::STACK) && maps::is_proxied(server))
}
