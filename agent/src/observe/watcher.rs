//! Noticing what has changed in the tables of flows and denials.
//!
//! The programs keep a closed connection for ten seconds and a denial for two minutes, so reading their tables
//! every second finds even the shortest one. For an observer they only read every pod's DNS answers, and count each
//! connection's bytes.

use std::{collections::BTreeMap, mem, time::Duration};

use anyhow::Result;
use podlane_abi::{
    DenialCause,
    wide::{Denial, FlowKey},
};
use podlane_messages::record::{Line, Record, Verdict};

use super::{
    connections::{Connection, Connections},
    records::{Interest, Recorder},
};
use crate::{
    clock,
    datapath::{Denials, observe_dns},
    parties::Parties,
    policy::Causes,
    query,
};

pub const INTERVAL: Duration = Duration::from_secs(1);

type Change = (Verdict, FlowKey, Connection);

#[derive(Default)]
struct Tables {
    connections: Connections,
    denials: BTreeMap<FlowKey, Denial>,
    /// The programs count even the denials that have been pushed out of their table.
    denial_counts: BTreeMap<DenialCause, u64>,
}

pub struct Watcher {
    interest: Interest,
    last: Tables,
    parties: Parties,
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
        // In this order, no denial is counted before it can be seen, and an audited connection is found.
        let table = Denials::open()?;
        let (denial_counts, denials) = (table.counts()?, table.recent()?);
        let connections = if only_denials { Connections::default() } else { Connections::read()? };
        Ok(Self { connections, denials, denial_counts })
    }

    /// How many connections have been denied since `earlier`.
    fn denied_since(&self, earlier: &Self) -> u64 {
        let growth = |(cause, count): (_, &u64)| {
            count.saturating_sub(earlier.denial_counts.get(cause).copied().unwrap_or(0))
        };
        self.denial_counts.iter().map(growth).sum()
    }
}

impl Watcher {
    pub fn start(interest: Interest) -> Result<Self> {
        let mut parties = Parties::connect();
        parties.with_labels = interest.with_labels;
        // A suggested policy must not take a pod for an outside host.
        if interest.with_labels {
            parties.search_all_pods();
        }
        Ok(Self {
            last: Tables::read(interest.only_denials)?,
            interest,
            parties,
            misses: Misses::default(),
        })
    }

    /// The connections that were open at the last look, with the audit's findings on them first.
    pub fn list_open(&mut self) -> Result<Vec<Record>> {
        let mut records = self.list(false)?;
        for record in &mut records {
            record.already_open = true;
        }
        Ok(records)
    }

    /// As [`Self::list_open`], with the recent denials and the connections that have just closed.
    pub fn list_recent(&mut self) -> Result<Vec<Record>> {
        self.list(true)
    }

    fn list(&mut self, with_past: bool) -> Result<Vec<Record>> {
        let causes = Causes::read()?;
        let mut denials = Denials::open()?.recent_or(|_, it| causes.is_standing_audit(it.cause))?;
        let whole = self.connections_for(denials.values())?;
        let connections = whole.as_ref().unwrap_or(&self.last.connections);
        denials.retain(|key, denial| {
            let is_open = connections.of_denial(key).is_some_and(|it| !it.is_closed);
            (denial.cause.is_audit != 0 && is_open)
                || (with_past && self.last.denials.contains_key(key))
        });
        self.last.denials.extend(&denials);
        let listed = self.last.connections.0.iter().filter(|(_, it)| with_past || !it.is_closed);
        let changes = listed.map(|(&key, it)| {
            (if it.is_closed { Verdict::Closed } else { Verdict::Opened }, key, it.clone())
        });
        self.describe(&denials, changes.collect(), whole.as_ref())
    }

    /// What has happened since the last look, denials first.
    pub fn poll(&mut self) -> Result<Vec<Record>> {
        let earlier = mem::replace(&mut self.last, Tables::read(self.interest.only_denials)?);
        let mut denials = self.last.denials.clone();
        denials
            .retain(|key, new| earlier.denials.get(key).is_none_or(|old| old.cause != new.cause));
        self.misses.note(self.last.denied_since(&earlier), denials.len() as u64);
        let changes = self.last.connections.changes_since(earlier.connections);
        let whole = self.connections_for(denials.values())?;
        self.describe(&denials, changes, whole.as_ref())
    }

    /// Keeps the first `limit` records, and adds how many more there were, with the denials that came too fast to be seen.
    pub fn lines(&mut self, records: Vec<Record>, limit: usize) -> Result<Vec<Line>> {
        let lost = mem::take(&mut self.misses.count) + records.len().saturating_sub(limit) as u64;
        let kept = records.into_iter().take(limit).map(|record| Line::Record(record.into()));
        let time = clock::time()?;
        Ok(kept.chain((lost > 0).then_some(Line::Lost { time, lost })).collect())
    }

    /// An observer of denials reads the flow table only for the outcomes of audited connections.
    fn connections_for<'a>(
        &self,
        mut denials: impl Iterator<Item = &'a Denial>,
    ) -> Result<Option<Connections>> {
        let is_needed = self.interest.only_denials && denials.any(|it| it.cause.is_audit != 0);
        is_needed.then(Connections::read).transpose()
    }

    fn describe(
        &mut self,
        denials: &BTreeMap<FlowKey, Denial>,
        changes: Vec<Change>,
        whole: Option<&Connections>,
    ) -> Result<Vec<Record>> {
        if denials.is_empty() && changes.is_empty() {
            return Ok(Vec::new());
        }
        self.parties.refresh(&query::report());
        let ends = |key: &FlowKey, it: &Connection| podlane_abi::Tuple {
            src: key.tuple.src,
            ..it.translated
        };
        let unnamed =
            changes.iter().filter(|(.., it)| it.pods.is_none() || self.interest.with_labels);
        let tuples = denials
            .values()
            .map(|it| it.connection)
            .chain(unnamed.map(|(_, key, it)| ends(key, it)));
        self.parties.look_up(tuples.flat_map(|it| [it.src, it.dst]));

        let recorder = Recorder::new(&self.parties, &self.interest)?;
        let causes = if denials.is_empty() { Causes::default() } else { Causes::read()? };
        let connections = whole.unwrap_or(&self.last.connections);
        let mut records: Vec<_> = denials
            .iter()
            .filter_map(|(key, it)| recorder.denial(key, it, &causes, connections))
            .collect();
        for (verdict, key, connection) in changes {
            let pods = connection
                .pods
                .clone()
                .unwrap_or_else(|| recorder.pods(&ends(&key, &connection), 0));
            records.extend(recorder.connection(verdict, &key, &connection, &pods));
            self.last.connections.0.entry(key).and_modify(|it| it.pods = Some(pods));
        }
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_missed_only_if_no_look_has_seen_it() {
        let mut misses = Misses::default();
        let counts = [(5, 7), (2, 0), (10_000, 2048)].map(|(counted, seen)| {
            misses.note(counted, seen);
            misses.count
        });
        assert_eq!(counts, [0, 0, 7952]);
    }
}
