//! Moves open connections from the fast path to the stack, so that a new rule binds them too.
//!
//! Conntrack is told of each connection, with its translation, as one that is under way. A rule that
//! spares established connections then spares it, and any other rule sees its next packet.
//!
//! Netfilter does not know the ports that the programs have picked, so conntrack may have another connection
//! with the same addresses and ports. The moved one then has a spare source port inside the stack, and
//! the programs give it its own again on the way out.

use anyhow::{Result, ensure};
use podlane_abi::{
    Path, Route, Side, State, protocol,
    wide::{Flow, FlowKey, Tuple},
};
use tracing::{info, warn};

use crate::{
    clock,
    datapath::FlowTable,
    host::conntrack::{NewConnection, Recorder},
};

/// `must_move` picks the connections by their first direction. `keeps_services` says that the programs
/// translate Services on the stack too, as they do without kube-proxy. After an error, some connections
/// may still be on the fast path.
pub fn hand_to_stack(
    must_move: impl Fn(&FlowKey, &Flow) -> bool,
    keeps_services: bool,
) -> Result<()> {
    let connections = FlowTable::connections(|key, flow| {
        // An echo's next request is routed afresh, and so is a closed connection's next SYN.
        [protocol::TCP, protocol::UDP].contains(&key.protocol)
            && flow.state != State::CLOSED
            && ![key.side, flow.exit].contains(&Side::STACK)
            && must_move(key, flow)
    })?;
    if connections.is_empty() {
        return Ok(());
    }
    let (mut table, previous) = (FlowTable::current()?, FlowTable::previous()?);
    let (recorder, mut failure) = (Recorder::open()?, None);
    for (key, flow) in &connections {
        let (twin_key, derived) = flow.twin(key);
        let twin = table.get(twin_key).or_else(|| previous.get(twin_key)).unwrap_or(derived);
        let keeps_dnat = keeps_services && flow.path == Path::SERVICE;
        let legs_with = |port| Legs::of([(*key, *flow), (twin_key, twin)], keeps_dnat, port);
        let add = |legs: Legs| {
            let outwards = legs.outwards[0].0;
            let holder = table.get(outwards).or_else(|| previous.get(outwards));
            ensure!(holder.is_none_or(|it| it.tuple == flow.tuple), "its port is taken");
            let added = recorder.add(&NewConnection {
                protocol: key.protocol,
                arrives: legs.inwards[0].1.tuple,
                leaves: outwards.tuple,
                is_answered: twin.sent & podlane_abi::Flow::SENT_ANY != 0,
                seconds_left: flow.expires.saturating_sub(clock::second()).max(1),
            });
            added.map(|()| legs)
        };
        let own_port = flow.tuple.src_port;
        let added = spare_ports(own_port)
            .fold(add(legs_with(own_port)), |added, port| added.or_else(|_| add(legs_with(port))));
        let (legs, added) = match added {
            Ok(legs) => (legs, Ok(())),
            Err(error) => (legs_with(own_port), Err(error)),
        };
        let mut store = |(key, flow): &(FlowKey, Flow)| table.replace(key, flow);
        // The rule must bind the connection even if that breaks it.
        failure = added.and(legs.outwards.iter().try_for_each(&mut store)).err().or(failure);
        legs.inwards.iter().try_for_each(store)?;
    }
    info!(
        connections = connections.len(),
        "moved open connections from the fast path to the stack"
    );
    if let Some(error) = failure {
        warn!(error = format!("{error:#}"), "some of those connections may have broken");
    }
    Ok(())
}

/// Some unprivileged ports that lie far from `port` and from each other.
fn spare_ports(port: u16) -> impl Iterator<Item = u16> {
    const TRIES: u16 = 8;
    const STRIDE: u16 = 7001;
    (1..=TRIES).map(move |step| port.wrapping_add(step * STRIDE).max(1024))
}

/// The entries of a connection that crosses the stack. In each pair, the client's direction is the first.
struct Legs {
    /// They have the keys that the entries on the fast path had.
    inwards: [(FlowKey, Flow); 2],
    outwards: [(FlowKey, Flow); 2],
}

impl Legs {
    /// The client's packets leave the stack with the source port `port`.
    fn of(
        [(key, flow), (twin_key, twin)]: [(FlowKey, Flow); 2],
        keeps_dnat: bool,
        port: u16,
    ) -> Self {
        let leaves = Tuple { src_port: port, ..flow.tuple };
        let with_backend =
            Tuple { dst: flow.tuple.dst, dst_port: flow.tuple.dst_port, ..key.tuple };
        let (inside, path) =
            if keeps_dnat { (with_backend, flow.path) } else { (key.tuple, Path::STACK) };
        let from_stack = |tuple| FlowKey::new(tuple, key.protocol, Side::STACK);
        let (exit, reply) = (Side::STACK, Route::REPLY);
        Self {
            inwards: [
                (key, Flow { tuple: inside, exit, path, flags: 0, ..flow }),
                (
                    twin_key,
                    Flow {
                        tuple: leaves.reversed(),
                        exit,
                        path: Path::STACK,
                        flags: reply,
                        ..twin
                    },
                ),
            ],
            outwards: [
                (from_stack(leaves), Flow { path: Path::STACK, flags: 0, ..flow }),
                (from_stack(inside.reversed()), Flow { path, flags: reply, ..twin }),
            ],
        }
    }
}
