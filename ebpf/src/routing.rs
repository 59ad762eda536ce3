//! Asks the node's own routes and rules. The fast path is only a shortcut for their answer.

use podlane_abi::{LOOPBACK, PRIMARY_ENI, Side, Tuple};

use crate::{
    family::Family,
    kernel::{Hop, Skb},
    maps,
    packet::Packet,
};

/// Whether the stack would send the connection's packets where the fast path does.
#[inline(always)]
pub fn matches_fast_path<A: Family>(skb: &Skb, packet: &Packet<A>) -> bool {
    // As in netfilter, the route is chosen after the destination is rewritten and before the source is.
    let tuple = &packet.route.tuple;
    if !leads_to(skb, packet, skb.ifindex(), tuple, packet.route.exit) {
        return false;
    }
    // Operators keep a client out by a route that swallows the replies.
    packet.key.side != Side::WIRE || {
        let from = maps::local(tuple.dst).map_or(skb.ifindex(), |pod| pod.ifindex);
        leads_to(skb, packet, from, &tuple.reversed(), Side::WIRE)
    }
}

#[inline(never)]
fn leads_to<A: Family>(
    skb: &Skb,
    packet: &Packet<A>,
    from: u32,
    tuple: &Tuple<A>,
    exit: Side,
) -> bool {
    let Some(hop) = skb.next_hop(from, tuple, packet.key.protocol) else { return false };
    if exit == Side::POD {
        return maps::local(tuple.dst).is_some_and(|pod| pod.ifindex == hop.ifindex);
    }
    is_vpc_route(hop, tuple)
}

/// Whether a hop hands the packet to the VPC, by the primary ENI or by the one that owns its source.
#[inline(always)]
fn is_vpc_route<A: Family>(hop: Hop<A>, tuple: &Tuple<A>) -> bool {
    let is_by = |index| {
        maps::eni::<A>(index).is_some_and(|eni| {
            eni.ifindex == hop.ifindex
                && (hop.neighbour == eni.gateway || hop.neighbour == tuple.dst)
        })
    };
    is_by(PRIMARY_ENI) || maps::local(tuple.src).is_some_and(|owner| is_by(owner.eni))
}

/// Where the routes lead a packet that was rewritten after the stack had routed it.
pub enum NextHop<A> {
    /// To the VPC, as the flow table says.
    Vpc,
    Via(Hop<A>),
    Nowhere,
}

#[inline(always)]
pub fn fib_after_nat<A: Family>(skb: &Skb, packet: &Packet<A>) -> NextHop<A> {
    // The rules take a packet from `lo` for the node's own.
    match skb.next_hop(LOOPBACK, &packet.route.tuple, packet.key.protocol) {
        Some(hop) if is_vpc_route(hop, &packet.route.tuple) => NextHop::Vpc,
        Some(hop) => NextHop::Via(hop),
        None => NextHop::Nowhere,
    }
}
