//! Noticing what has changed in the tables of flows and denials.
//!
//! The programs keep a closed connection for ten seconds and a denial for two minutes, so reading their tables
//! every second finds even the shortest one. All that they do for an observer is to read every pod's DNS answers.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use podlane_abi::{
    DenialCause, Side, State,
    wide::{Denial, FlowKey, Tuple},
};
use podlane_messages::record::{Record, Verdict};

use super::records::Recorder;
use crate::{
    clock,
    datapath::{Denials, FlowTable, observe_dns},
    names::Names,
    policy::Causes,
    query,
};

pub const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Connection {
    translated: Tuple,
    is_closed: bool,
    /// It has come out of the node's stack, where it may have gone in as a pod's.
    is_from_stack: bool,
}

impl Connection {
    /// Whether it is a pod's connection that has been seen on its way into the stack too.
    fn is_second_sight(&self, key: &FlowKey, names: &Names) -> bool {
        self.is_from_stack && names.pod(key.tuple.src).is_some()
    }
}

#[derive(Default)]
struct Tables {
    /// Sorted by key.
    connections: Vec<(FlowKey, Connection)>,
    denials: BTreeMap<FlowKey, Denial>,
    /// The programs count even the denials that have been pushed out of their table.
    denial_counts: BTreeMap<DenialCause, u64>,
}

pub struct Watcher {
    only_denials: bool,
    last: Tables,
    /// As they were at the last change, when a pod that has gone since still had its name.
    names: Names,
    misses: Misses,
}

/// Counts the denials that came and went between two looks.
#[derive(Default)]
struct Misses {
    count: u64,
    /// Those that the last look saw, and that the programs had not counted yet.
    seen_early: u64,
}

impl Misses {
    fn note(&mut self, counted: u64, seen: u64) {
        let counted = counted.saturating_sub(self.seen_early);
        self.count += counted.saturating_sub(seen);
        self.seen_early = seen.saturating_sub(counted);
    }
}

impl Tables {
    fn read(only_denials: bool) -> Result<Self> {
        observe_dns()?;
        let (now, mut connections) = (clock::second(), Vec::new());
        let tables = if only_denials {
            Vec::new()
        } else {
            vec![FlowTable::current()?, FlowTable::previous()?]
        };
        for table in tables {
            table.for_each(|key, flow| {
                if !flow.is_reply()
                    && flow.expires >= now
                    && [key.side, flow.exit].contains(&Side::POD)
                {
                    let (is_closed, is_from_stack) =
                        (flow.state == State::CLOSED, key.side == Side::STACK);
                    connections.push((
                        key,
                        Connection { translated: flow.tuple, is_closed, is_from_stack },
                    ));
                }
            })?;
        }
        connections.sort_by_key(|&(key, _)| key);
        connections.dedup_by_key(|&mut (key, _)| key);
        // In this order, no denial is counted before it can be seen.
        let table = Denials::open()?;
        let denial_counts = table.counts()?;
        Ok(Self { connections, denials: table.recent()?, denial_counts })
    }

    /// How many connections have been denied since `earlier`.
    fn denied_since(&self, earlier: &Self) -> u64 {
        let growth = |(cause, count): (_, &u64)| {
            count.saturating_sub(earlier.denial_counts.get(cause).copied().unwrap_or(0))
        };
        self.denial_counts.iter().map(growth).sum()
    }

    /// What has happened to connections since `earlier`.
    fn changes_since(&self, earlier: &Self) -> Vec<(Verdict, FlowKey, Connection)> {
        let (mut changes, mut old) = (Vec::new(), earlier.connections.iter().peekable());
        let ended = |&(key, it): &(FlowKey, Connection)| {
            (!it.is_closed).then_some((Verdict::Closed, key, it))
        };
        for &(key, new) in &self.connections {
            while let Some(gone) = old.next_if(|(other, _)| *other < key) {
                changes.extend(ended(gone));
            }
            let was_closed = old.next_if(|(other, _)| *other == key).map(|(_, it)| it.is_closed);
            if was_closed.is_none_or(|was_closed| was_closed && !new.is_closed) {
                changes.push((Verdict::Opened, key, new));
            }
            if new.is_closed && was_closed != Some(true) {
                changes.push((Verdict::Closed, key, new));
            }
        }
        changes.extend(old.filter_map(ended));
        changes
    }
}

impl Watcher {
    pub fn start(only_denials: bool) -> Result<Self> {
        let last = Tables::read(only_denials)?;
        Ok(Self { only_denials, last, names: Names::default(), misses: Misses::default() })
    }

    /// How many denials have come too fast to be seen, since the last call.
    pub fn take_missed(&mut self) -> u64 {
        std::mem::take(&mut self.misses.count)
    }

    /// The connections that were open at the start, with the audit's findings on them first.
    pub fn list_open(&mut self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
        let whole = self.only_denials.then(|| Tables::read(false)).transpose()?;
        let connections = whole.as_ref().unwrap_or(&self.last).connections.iter();
        let open: BTreeMap<_, _> = connections.filter(|(_, it)| !it.is_closed).copied().collect();
        let is_open = |key: &FlowKey| {
            Side::ALL.iter().any(|&side| open.contains_key(&FlowKey { side, reserved: 0, ..*key }))
        };
        self.names = Names::of(&query::report());
        let (recorder, causes) = (Recorder::new([&self.names; 2])?, Causes::read()?);
        let mut visit = |record| visit(Record { already_open: true, ..record });
        let denials = Denials::open()?.recent_or(|_, it| causes.is_standing_audit(it.cause))?;
        for (key, denial) in denials {
            if denial.cause.is_audit != 0 && is_open(&key) {
                visit(recorder.denial(&key, &denial, &causes))?;
                self.last.denials.insert(key, denial);
            }
        }
        for (key, connection) in
            open.iter().filter(|(key, it)| !it.is_second_sight(key, &self.names))
        {
            visit(recorder.record(
                Verdict::Opened,
                key.protocol,
                &key.tuple,
                &connection.translated,
            ))?;
        }
        Ok(())
    }

    /// What has happened since the last call, denials first.
    pub fn poll(&mut self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
        let earlier = std::mem::replace(&mut self.last, Tables::read(self.only_denials)?);
        let is_new = |(key, new): &(&FlowKey, &Denial)| {
            earlier.denials.get(key).is_none_or(|old| old.cause != new.cause)
        };
        let denials: Vec<_> = self.last.denials.iter().filter(is_new).collect();
        self.misses.note(self.last.denied_since(&earlier), denials.len() as u64);
        let changes = self.last.changes_since(&earlier);
        if denials.is_empty() && changes.is_empty() {
            return Ok(());
        }
        let old_names = std::mem::replace(&mut self.names, Names::of(&query::report()));
        let recorder = Recorder::new([&self.names, &old_names])?;
        let causes = if denials.is_empty() { Causes::default() } else { Causes::read()? };
        for (key, denial) in denials {
            visit(recorder.denial(key, denial, &causes))?;
        }
        for (verdict, key, connection) in changes {
            if !connection.is_second_sight(&key, &self.names) {
                visit(recorder.record(verdict, key.protocol, &key.tuple, &connection.translated))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each connection is a source port, and whether it is closed.
    fn tables(connections: &[(u16, bool)]) -> Tables {
        let connection = |&(src_port, is_closed): &(u16, bool)| {
            let address = [10, 0, 0, 1].into();
            let translated = Tuple { src: address, dst: address, src_port, dst_port: 80 };
            let connection = Connection { translated, is_closed, is_from_stack: false };
            (FlowKey::new(translated, 6, Side::POD), connection)
        };
        Tables { connections: connections.iter().map(connection).collect(), ..Tables::default() }
    }

    #[test]
    fn a_denial_is_missed_only_if_no_look_has_seen_it() {
        let mut misses = Misses::default();
        let counts = [(5, 7), (2, 0), (10_000, 2048)].map(|(counted, seen)| {
            misses.note(counted, seen);
            misses.count
        });
        assert_eq!(counts, [0, 0, 7952]);
    }

    #[test]
    fn each_connection_opens_once_and_closes_once() {
        let before = tables(&[
            (1, false),
            (2, false),
            (3, false),
            (4, true),
            (5, true),
            (6, true),
            (9, false),
        ]);
        let after = tables(&[(2, false), (3, true), (5, true), (6, false), (7, false), (8, true)]);
        let changes = after.changes_since(&before);
        let said: Vec<_> = changes
            .iter()
            .map(|(verdict, key, _)| format!("{} {verdict}", key.tuple.src_port))
            .collect();
        let expected =
            ["1 closed", "3 closed", "6 opened", "7 opened", "8 opened", "8 closed", "9 closed"];
        assert_eq!(said, expected);
    }
}
