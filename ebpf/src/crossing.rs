//! What the flow table tells of a packet that comes out of the stack, and has no entry for that side.
//!
//! The packet's mark could say the same, but anybody's rule can set or clear a bit of that.

use podlane_abi::{FlowKey, Hook, Path, Route, Side, State};

use crate::{
    family::{Family, global},
    kernel::LOOPBACK,
    maps,
    packet::{Origin, Packet, tcp},
    route, table,
};

global! {
    /// Whether a program has routed, translated and judged the packet already, and has then left it to
    /// the stack, as it does with fragments. If so, `packet.route` lets it leave as it is.
    pub fn has_been_routed<A>(packet: &mut Packet<A>) -> bool, else false, {
        let exit = match packet.hook {
            Hook::TO_POD => Side::POD,
            Hook::TO_ENI | Hook::TO_LINK => Side::WIRE,
            _ => return false,
        };
        if !is_of_known_connection(packet, exit) {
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
