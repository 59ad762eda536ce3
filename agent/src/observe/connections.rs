//! The connections of the node's pods at one moment, each once and with its outcome.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use podlane_abi::{
    ByteCounts, Side, State,
    wide::{Flow, FlowKey, Tuple},
};
use podlane_messages::record::{Outcome, Verdict};

use crate::{
    datapath::{ConnectionBytes, FlowTable},
    remote_pods::NamedPod,
};

#[derive(Clone)]
pub struct Connection {
    /// As it reaches its server.
    pub translated: Tuple,
    pub is_closed: bool,
    pub outcome: Outcome,
    /// Network policy has let it pass at both ends. One that has only left a pod may yet be denied elsewhere.
    pub is_allowed: bool,
    pub bytes: Option<ByteCounts>,
    /// Its client and its server, as they were when it was first reported.
    pub pods: Option<[Option<Arc<NamedPod>>; 2]>,
    /// Its opening is not reported until the next look, since its answer may be on the way.
    pub is_held_back: bool,
}

/// They go by the key of their first packet.
#[derive(Default)]
pub struct Connections(pub BTreeMap<FlowKey, Connection>);

/// What has become of a connection. `replies` is the entry of the other direction.
pub fn outcome(flow: &Flow, replies: Option<&Flow>) -> Outcome {
    use podlane_abi::Flow as Bits;
    let of_server = replies.map_or(0, |it| it.sent);
    let is_aborted =
        flow.state == State::CLOSED && (flow.sent | of_server) & Bits::SENT_REFUSAL != 0;
    match (of_server & Bits::SENT_ANY != 0, of_server & Bits::SENT_REFUSAL != 0) {
        (true, _) if is_aborted => Outcome::Reset,
        (true, _) => Outcome::Answered,
        (false, true) => Outcome::Refused,
        (false, false) => Outcome::Unanswered,
    }
}

/// A refusal proves nothing, since the node itself refuses for a Service that has no endpoint.
pub fn is_allowed(flow: &Flow, outcome: Outcome) -> bool {
    flow.exit == Side::POD || matches!(outcome, Outcome::Answered | Outcome::Reset)
}

impl Connections {
    pub fn read() -> Result<Self> {
        let mut bytes = ConnectionBytes::observe()?;
        let mut connections = Self::of(&FlowTable::entries_of_pods()?);
        let counts = bytes.collect(|key| connections.0.contains_key(key))?;
        let has_room = counts.len() < ConnectionBytes::CAPACITY * 9 / 10;
        for (key, connection) in &mut connections.0 {
            connection.bytes = counts.get(key).copied().or(has_room.then(ByteCounts::default));
        }
        Ok(connections)
    }

    fn of(entries: &BTreeMap<FlowKey, Flow>) -> Self {
        let firsts = || entries.iter().filter(|(_, flow)| !flow.is_reply());
        let client = |key: &FlowKey| (key.protocol, key.tuple.src, key.tuple.src_port);
        // A pod's connection that crosses the stack has two pairs of entries, and kube-proxy may have changed its server in between.
        let mut crossings = BTreeMap::<(u8, IpAddr, u16), [Vec<Tuple>; 2]>::new();
        for (key, flow) in
            firsts().filter(|(key, flow)| (key.side, flow.exit) == (Side::POD, Side::STACK))
        {
            crossings.entry(client(key)).or_default()[0].push(flow.tuple);
        }
        let mut connections = BTreeMap::new();
        for (&key, flow) in firsts() {
            if let Some([_, out]) =
                crossings.get_mut(&client(&key)).filter(|_| key.side == Side::STACK)
            {
                out.push(key.tuple);
            } else if [key.side, flow.exit].contains(&Side::POD) {
                let outcome = outcome(flow, entries.get(&key.twin(&flow.route())));
                let (is_closed, is_allowed) =
                    (flow.state == State::CLOSED, is_allowed(flow, outcome));
                let (translated, bytes, pods) = (flow.tuple, None, None);
                connections.insert(
                    key,
                    Connection {
                        translated,
                        is_closed,
                        outcome,
                        is_allowed,
                        bytes,
                        pods,
                        is_held_back: false,
                    },
                );
            }
        }
        for (key, connection) in connections.iter_mut().filter(|(key, _)| key.side == Side::POD) {
            let Some([into, out]) =
                crossings.get(&client(key)).filter(|[into, _]| into.len() <= MOST_SERVERS)
            else {
                continue;
            };
            let only_in = |these: &[Tuple], those: &[Tuple]| {
                let mut unmatched = these.iter().filter(|it| !those.contains(it));
                unmatched.next().copied().filter(|_| unmatched.next().is_none())
            };
            if let Some(led) =
                only_in(out, into).filter(|_| only_in(into, out) == Some(connection.translated))
            {
                connection.translated = led;
            }
        }
        Self(connections)
    }

    /// The connection that a denial with this key is about, if it was only audited.
    pub fn of_denial(&self, key: &FlowKey) -> Option<&Connection> {
        Side::ALL.iter().find_map(|&side| self.0.get(&FlowKey { side, reserved: 0, ..*key }))
    }

    /// Takes over what `earlier` knows, and returns what has happened since.
    pub fn changes_since(&mut self, mut earlier: Self) -> Vec<(Verdict, FlowKey, Connection)> {
        let mut changes = Vec::new();
        for (&key, new) in &mut self.0 {
            let old = earlier.0.remove(&key).filter(|old| !old.is_closed || new.is_closed);
            new.pods = old.as_ref().and_then(|old| old.pods.clone());
            new.is_held_back =
                old.is_none() && new.outcome == Outcome::Unanswered && !new.is_closed;
            if !new.is_held_back && old.as_ref().is_none_or(|old| old.is_held_back) {
                changes.push((Verdict::Opened, key, new.clone()));
            }
            if new.is_closed && old.is_none_or(|old| !old.is_closed) {
                changes.push((Verdict::Closed, key, new.clone()));
            }
        }
        for (key, gone) in earlier.0.into_iter().filter(|(_, it)| !it.is_closed) {
            changes.extend(gone.is_held_back.then(|| (Verdict::Opened, key, gone.clone())));
            changes.push((Verdict::Closed, key, gone));
        }
        changes
    }
}

/// A UDP socket that talks to more servers at once gets no backend in its records.
const MOST_SERVERS: usize = 16;

#[cfg(test)]
mod tests {
    use podlane_abi::Route;

    use super::*;

    fn tuple(src_port: u16, server: u8) -> Tuple {
        Tuple { src: [10, 0, 0, 1].into(), dst: [10, 0, 0, server].into(), src_port, dst_port: 80 }
    }

    /// Both entries of a connection whose server has sent what `of_server` says.
    fn entries(
        tuple: Tuple,
        [side, exit]: [Side; 2],
        state: State,
        of_server: u8,
    ) -> [(FlowKey, Flow); 2] {
        let route = Route { tuple, mtu: 0, exit, eni: 0, path: podlane_abi::Path::STACK, flags: 0 };
        let (key, flow) = (FlowKey::new(tuple, 6, side), Flow::new(&route, state, 0, 0));
        let (twin_key, twin) = flow.twin(&key);
        [(key, flow), (twin_key, Flow { sent: of_server, ..twin })]
    }

    /// Each is a source port, whether it is closed, and whether it is answered.
    fn connections(all: &[(u16, bool, bool)]) -> Connections {
        let entries = all.iter().flat_map(|&(port, is_closed, is_answered)| {
            let state = if is_closed { State::CLOSED } else { State::OPENING };
            entries(tuple(port, 2), [Side::POD, Side::WIRE], state, is_answered.into())
        });
        Connections::of(&entries.collect())
    }

    fn told(now: &mut Connections, earlier: Connections) -> Vec<String> {
        let changes = now.changes_since(earlier).into_iter();
        changes
            .map(|(verdict, key, it)| format!("{} {verdict} {}", key.tuple.src_port, it.outcome))
            .collect()
    }

    #[test]
    fn each_connection_opens_once_and_closes_once() {
        let answered = |all: &[(u16, bool)]| {
            connections(
                &all.iter().map(|&(port, is_closed)| (port, is_closed, true)).collect::<Vec<_>>(),
            )
        };
        let before = answered(&[
            (1, false),
            (2, false),
            (3, false),
            (4, true),
            (5, true),
            (6, true),
            (9, false),
        ]);
        let mut after =
            answered(&[(2, false), (3, true), (5, true), (6, false), (7, false), (8, true)]);
        let expected =
            ["3 closed", "6 opened", "7 opened", "8 opened", "8 closed", "1 closed", "9 closed"];
        assert_eq!(told(&mut after, before), expected.map(|it| format!("{it} answered")));
    }

    #[test]
    fn a_connection_has_one_more_look_to_be_answered() {
        let mut first = connections(&[(1, false, false), (2, false, false)]);
        assert_eq!(told(&mut first, Connections::default()), [""; 0]);
        let mut second = connections(&[(1, false, true), (2, false, false)]);
        assert_eq!(told(&mut second, first), ["1 opened answered", "2 opened unanswered"]);
    }

    #[test]
    fn a_connection_that_kube_proxy_translates_is_one_and_has_its_backend() {
        let halves =
            [(tuple(1, 200), [Side::POD, Side::STACK]), (tuple(1, 2), [Side::STACK, Side::POD])];
        let entries =
            halves.into_iter().flat_map(|(tuple, sides)| entries(tuple, sides, State::OPENING, 1));
        let found = Connections::of(&entries.collect()).0.into_iter();
        assert_eq!(
            found.map(|(key, it)| [key.tuple, it.translated]).collect::<Vec<_>>(),
            [[tuple(1, 200), tuple(1, 2)]]
        );
    }
}
