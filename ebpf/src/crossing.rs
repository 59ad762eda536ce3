//! What the flow table tells of a packet that comes out of the stack, and has no entry for that side.
//!
//! The packet's mark alone could not say that, since anybody's rule can set a bit of it.

use podlane_abi::{
    FlowKey, Hook, LOOPBACK, NODE_ROUTE_BIT, Path, Route, Side, State, TRANSLATED_MARK,
};

use crate::{
    family::{Family, global},
    maps,
    packet::{Origin, Packet, tcp},
    route, table,
};

global! {
    /// Whether a program has routed, translated and judged the packet already, and has then left it to
    /// the stack, as it does with fragments. If so, `packet.route` lets it leave as it is.
    pub fn has_been_routed<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        // Such a packet has that mark, unless it has come with somebody else's. One that has none is of
        // a connection to a Service, which kube-proxy has led to the same addresses and ports.
        let has_mark = skb.mark() & !NODE_ROUTE_BIT != 0;
        skb.replace_mark(TRANSLATED_MARK, 0);
        let exit = match packet.hook {
            Hook::TO_POD => Side::POD,
            Hook::TO_ENI | Hook::TO_LINK => Side::WIRE,
            _ => return false,
        };
        if !has_mark || !is_of_known_connection(packet, exit) {
            return false;
        }
        let route = &mut packet.route;
        (route.tuple, route.exit, route.path) = (packet.key.tuple, exit, Path::STACK);
        route::set_eni_and_mtu(route);
        true
    }
}

/// The entry for the replies tells who has sent the packet. If it has come by another link, it is a
/// stranger's, to which the stack has given the same addresses and ports.
#[inline(never)]
fn is_of_known_connection<A: Family>(packet: &Packet<A>, exit: Side) -> bool {
    let key = FlowKey::new(packet.key.tuple.reversed(), packet.key.protocol, exit);
    let Some(twin) = table::find(&key).filter(|twin| twin.expires() >= packet.now) else {
        return false;
    };
    if packet.tcp_flags == tcp::SYN && twin.state() != State::OPENING {
        return false;
    }
    match (twin.exit(), packet.origin.link) {
        (Side::STACK, link) => {
            (link == LOOPBACK || link == Origin::UNKNOWN_LINK) && twin.tuple() != key.tuple
        }
        (_, Origin::UNKNOWN_LINK) => true,
        (Side::POD, link) => maps::local(twin.tuple().dst).is_some_and(|pod| pod.ifindex == link),
        (_, link) => link != 0,
    }
}

global! {
    /// Whether a program has given the packet its backend on the way into the stack, and has left the
    /// source to be replaced on the way out.
    pub fn awaits_masquerade<A>(packet: &Packet<A>) -> bool, else false, {
        let mut key = FlowKey::new(packet.key.tuple.reversed(), packet.key.protocol, Side::STACK);
        let Some(twin) = table::search(&key) else { return false };
        (key.tuple, key.side) = (twin.tuple().reversed(), twin.exit());
        table::search(&key)
            .is_some_and(|flow| flow.has(Route::MASQUERADE_LATER) && flow.expires() >= packet.now)
    }
}
