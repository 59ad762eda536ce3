//! The connections that were open when podlane came, and that it could not pick up mid-flow.
//!
//! They stay with conntrack to their end. Recording them as the stack's is right at every moment
//! of the switch, whichever links have their programs yet, and it reserves their ports.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::{
    Holder, Local, NO_ENI, Path, Route, Side, State, protocol,
    wide::{Flow, FlowKey, Tuple},
};

use crate::{
    clock,
    datapath::FlowTable,
    host::conntrack::{self, Connection},
};

/// Records each leg of each such connection. They take effect in the epoch after `epoch`.
pub fn seed(locals: &BTreeMap<IpAddr, Local>, epoch: u32) -> Result<()> {
    let mut table = FlowTable::current()?;
    let side = |address: IpAddr| match locals.get(&address) {
        Some(local) if local.is_pod() => Some(Side::POD),
        Some(local) if local.holder == Holder::NODE => None,
        _ => (!address.is_loopback()).then_some(Side::WIRE),
    };
    conntrack::for_each(|connection| {
        let (arrives, leaves) = (connection.original, connection.reply.reversed());
        // Without a record, a pod's next packet to an outside client would be taken for SNAT, and each
        // direction of a UDP flow for a flow of its own.
        let is_pods = [arrives.src, arrives.dst].map(side).contains(&Some(Side::POD));
        if arrives == leaves && !is_pods {
            return;
        }
        let inward = side(arrives.src).map(|from| (arrives, from, Side::STACK));
        let outward = side(leaves.dst).map(|to| (leaves, Side::STACK, to));
        for (tuple, from, to) in inward.into_iter().chain(outward) {
            table.add(
                &FlowKey::new(tuple, connection.protocol, from),
                &entry(&connection, tuple, to, 0, epoch),
            );
            let back = tuple.reversed();
            table.add(
                &FlowKey::new(back, connection.protocol, to),
                &entry(&connection, back, from, Route::REPLY, epoch),
            );
        }
    })
}

/// A closed connection keeps its port, but its client may open another from there.
fn state(connection: &Connection) -> State {
    // These are from `enum tcp_conntrack`.
    const SYN_SENT: u8 = 1;
    const LAST_ACK: u8 = 6;
    const CLOSE: u8 = 8;
    match (connection.protocol, connection.tcp_state) {
        (protocol::TCP, SYN_SENT) => State::OPENING,
        (protocol::TCP, LAST_ACK..=CLOSE) => State::CLOSED,
        (protocol::TCP, _) => State::ESTABLISHED,
        _ => State::STREAM,
    }
}

fn entry(connection: &Connection, tuple: Tuple, exit: Side, flags: u8, epoch: u32) -> Flow {
    let state = state(connection);
    let route = Route { tuple, exit, eni: NO_ENI, flags, mtu: 0, path: Path::STACK };
    let expires = clock::second().saturating_add(connection.seconds_left).saturating_add(5);
    Flow { sent: podlane_abi::Flow::SENT_ANY, ..Flow::new(&route, state, expires, epoch) }
}
