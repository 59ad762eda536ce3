//! Looks for foreign rules in kube-proxy's chains for single Services and backends.
//!
//! A large cluster has a hundred thousand rules there. They are therefore read on a thread of their own,
//! which holds up the notice of no other rule, and with pauses that bound the cost.

use std::{
    collections::BTreeSet,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use podlane_abi::IpFamily;

use super::{
    kube_proxy, legacy, nftables,
    ruleset::{Chain, Effect, Rule, Table},
};
use crate::host::iptables;

/// The pause after a scan is this many times as long as the scan.
const PAUSE_FACTOR: u32 = 50;
/// A scan that is done within this time counts at once, and a longer one at a later call.
const QUICK_SCAN: Duration = Duration::from_millis(200);

pub struct ServiceChains {
    families: &'static [IpFamily],
    found: Result<Vec<Chain>>,
    /// The generation of nftables' ruleset before the last scan.
    generation: Option<u32>,
    due: Instant,
    /// Gets what a scan has found, and how long it has taken.
    running: Option<Receiver<(Result<Vec<Chain>>, Duration)>>,
}

impl ServiceChains {
    /// This blocks for the first scan.
    pub fn new(families: &'static [IpFamily]) -> Self {
        let generation = crate::host::nftables::generation().ok().flatten();
        let found = scan(families, generation.is_some());
        Self { families, found, generation, due: Instant::now(), running: None }
    }

    /// The chains that had a foreign rule at the last scan. `generation` is that of nftables' ruleset now.
    pub fn foreign(&mut self, generation: Option<u32>) -> Result<Vec<Chain>> {
        let families = self.families;
        // Legacy iptables does not tell whether it has changed.
        let may_differ = || {
            generation != self.generation
                || self.found.is_err()
                || families.iter().any(|&family| iptables::is_used(family, "nat"))
        };
        if self.running.is_none() && Instant::now() >= self.due && may_differ() {
            let ((sender, receiver), start) = (mpsc::channel(), Instant::now());
            thread::spawn(move || {
                sender.send((scan(families, generation.is_some()), start.elapsed())).ok()
            });
            (self.running, self.generation) = (Some(receiver), generation);
        }
        if let Some(Ok((found, took))) = self.running.as_ref().map(|it| it.recv_timeout(QUICK_SCAN))
        {
            (self.found, self.due, self.running) =
                (found, Instant::now() + PAUSE_FACTOR * took, None);
        }
        self.found.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }
}

/// Each chain that it returns has one rule, which may do anything to any packet.
fn scan(families: &[IpFamily], has_nftables: bool) -> Result<Vec<Chain>> {
    let mut chains = Vec::new();
    let mut add = |table: Table, names: BTreeSet<String>| {
        chains.extend(names.into_iter().map(|name| Chain {
            is_hooked: true,
            rules: vec![Rule { conditions: Vec::new(), effect: Effect::Other }],
            ..Chain::regular(table.clone(), name)
        }));
    };
    for &family in families {
        let table = Table { family: Table::legacy(family), name: "nat".into() };
        add(table, legacy::foreign_service_chains(family)?);
        for name in ["nat", kube_proxy::TABLE].into_iter().filter(|_| has_nftables) {
            let table = Table { family: Table::nftables(family), name: name.into() };
            let names = nftables::foreign_service_chains(&table)?;
            add(table, names);
        }
    }
    Ok(chains)
}
