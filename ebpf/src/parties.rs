//! Finds out who a connection's client and server are, and which rule sets they have.
//!
//! A connection that crosses the stack is seen twice, and netfilter may change either address in
//! between. On its way out, the link that it came in by tells who really sent it. [`crate::origin`] adds
//! what only the first program knew.

use podlane_abi::{Config, Holder, Hook, Local, Side, Subject, SubjectKey, Tuple};

use crate::{
    family::{Family, global},
    kernel::Skb,
    maps,
    packet::{Origin, Packet},
    service,
    shared::Lookup,
};

#[inline(always)]
pub fn subject<A: Family>(generation: u32, veth: u32) -> Subject<A> {
    A::subjects().read(SubjectKey { generation, veth }).unwrap_or_default()
}

#[inline(always)]
fn veth_of<A: Family>(address: A) -> u32 {
    maps::local(address).filter(Local::is_pod).map_or(0, |pod| pod.ifindex)
}

global! {
    /// Fills in `packet.parties`, whose generation and direction are given. Returns whether either
    /// end has rules for this connection.
    pub fn identify<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else true, {
        let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
        let forward = Tuple { dst: left.dst, dst_port: left.dst_port, ..*arrived };
        packet.parties.tuple = if packet.parties.is_reply { forward.reversed() } else { forward };
        identify_server(skb, packet);
        identify_client(skb, packet);
        packet.parties.is_known_reply |=
            !packet.parties.is_reply && packet.origin.flags & Origin::REPLY != 0;
        packet.parties.is_for_own_node = packet.parties.tuple.dst == config.node;
        if packet.parties.egress != 0 && is_judged_later(packet) {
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
    let (address, parties, origin) =
        (packet.parties.tuple.src, &mut packet.parties, &packet.origin);
    let is_nodes = || maps::holder(address) == Holder::NODE;
    let mut is_masqueraded = false;
    let veth = match packet.key.side {
        _ if parties.is_hairpinned => veth_of(address),
        _ if parties.is_reply => {
            // Only the client's own packets show who is behind such an address.
            if packet.route.exit == Side::STACK && (address.is_link_local() || is_nodes()) {
                parties.ingress = 0;
            }
            veth_of(address)
        }
        Side::POD => skb.ifindex(),
        Side::WIRE => 0,
        _ if origin.link == 0 => {
            parties.ingress = 0;
            0
        }
        _ if origin.is_pods_reply() => 0,
        _ => {
            is_masqueraded = is_nodes();
            if origin.link == Origin::UNKNOWN_LINK { veth_of(address) } else { origin.link }
        }
    };
    let client = subject::<A>(parties.generation, veth);
    parties.egress = client.egress;
    parties.is_guarded |= client.ingress != 0 || client.egress != 0;
    parties.is_masqueraded = is_masqueraded;
    if !is_masqueraded {
        return;
    }
    let hidden = if client.address == A::ANY { origin.client } else { client.address };
    parties.is_client_lost = hidden == A::ANY;
    if !parties.is_client_lost {
        parties.tuple.src = hidden;
    }
}

/// A connection that netfilter may yet translate is judged when it comes out of the stack.
#[inline(never)]
fn is_judged_later<A: Family>(packet: &Packet<A>) -> bool {
    let (from, to) = (packet.key.side, packet.route.exit);
    let sides = if packet.parties.is_reply { (to, from) } else { (from, to) };
    let parties = &packet.parties;
    let is_for_host_port = || {
        maps::holder(parties.tuple.dst) == Holder::NODE
            && service::find_host_port(&parties.tuple, packet.key.protocol).is_some()
    };
    sides == (Side::POD, Side::STACK)
        && ((!parties.is_for_own_node && maps::is_proxied(parties.tuple.dst)) || is_for_host_port())
        && !service::is_untracked(&parties.tuple, packet.key.protocol)
}
