//! Moves open connections from the fast path to the stack, so that a new rule binds them too.
//!
//! Conntrack is told of each connection, with its translation, as one that is under way. A rule that
//! spares established connections then spares it, and any other rule sees its next packet.

use anyhow::Result;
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
        let legs = Legs::of([(*key, *flow), (twin_key, twin)], keeps_dnat);
        let added = recorder.add(&NewConnection {
            protocol: key.protocol,
            arrives: legs.inwards[0].1.tuple,
            leaves: flow.tuple,
            is_answered: twin.sent & podlane_abi::Flow::SENT_ANY != 0,
            seconds_left: flow.expires.saturating_sub(clock::second()).max(1),
        });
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

/// The entries of a connection that crosses the stack. In each pair, the client's direction is the first.
struct Legs {
    /// They have the keys that the entries on the fast path had.
    inwards: [(FlowKey, Flow); 2],
    outwards: [(FlowKey, Flow); 2],
}

impl Legs {
    fn of([(key, flow), (twin_key, twin)]: [(FlowKey, Flow); 2], keeps_dnat: bool) -> Self {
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
                    Flow { tuple: twin_key.tuple, exit, path: Path::STACK, flags: reply, ..twin },
                ),
            ],
            outwards: [
                (from_stack(flow.tuple), Flow { path: Path::STACK, flags: 0, ..flow }),
                (from_stack(inside.reversed()), Flow { path, flags: reply, ..twin }),
            ],
        }
    }
}
