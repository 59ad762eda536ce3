//! Deletes expired flows, and the flows and conntrack entries of pods that have gone. It runs on a
//! thread of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use podlane_abi::{Account, Holder, IpFamily, Local, TableEvent};
pub use podlane_state::datapath::HeavyUsers;
use tracing::warn;

use super::{ConnectionBytes, Counters, FlowTable, admissions, dns, maps, table::Table};
use crate::host::conntrack;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// A sweep visits every bucket, however few flows there are. A table with fewer entries than this is
/// swept less often, unless a pod has gone.
const FEW_ENTRIES: u64 = 200;
const SWEEP_FEW_EVERY: Duration = Duration::from_mins(5);

pub struct FlowSweeper {
    wake: mpsc::SyncSender<()>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    swept_epoch: AtomicU32,
    entries: AtomicU64,
}

impl FlowSweeper {
    /// `report` hears of every change in who holds much of the table.
    pub fn start(report: impl Fn(HeavyUsers) + Send + 'static) -> Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let progress = Arc::<Progress>::default();
        let mut worker = Worker::new(Arc::clone(&progress))?;
        thread::Builder::new().name("flow-sweeper".into()).spawn(move || {
            let (mut has_vacancies, mut reported) = (true, HeavyUsers::default());
            loop {
                if let Err(error) = worker.run_once(has_vacancies) {
                    warn!(error = format!("{error:#}"), "cannot clear away old flows");
                }
                if worker.heavy_users != reported {
                    reported = worker.heavy_users.clone();
                    report(reported.clone());
                }
                has_vacancies = match woken.recv_timeout(LOOK_EVERY) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    woken => woken.is_ok(),
                };
            }
        })?;
        Ok(Self { wake, progress })
    }

    /// Says that an address has become vacant.
    pub fn wake(&self) {
        // A full channel means that it is about to look anyway.
        let _ = self.wake.try_send(());
    }

    /// No flow is left of the addresses that became vacant up to this epoch.
    pub fn swept_epoch(&self) -> u32 {
        self.progress.swept_epoch.load(Relaxed)
    }

    /// The entries in the flow table, with those that have expired since the last sweep.
    pub fn entries(&self) -> u64 {
        self.progress.entries.load(Relaxed)
    }
}

struct Worker {
    table: FlowTable,
    capacity: u64,
    locals: Table<IpAddr, Local>,
    events: Counters,
    progress: Arc<Progress>,
    heavy_users: HeavyUsers,
    purged_epoch: u32,
    last_sweep: Option<Sweep>,
}

/// The table's counts at the end of a sweep.
#[derive(Clone, Copy)]
struct Sweep {
    at: Instant,
    live: u64,
    /// Insertions less removals, as the programs count them.
    balance: u64,
    overflows: u64,
}

impl Worker {
    fn new(progress: Arc<Progress>) -> Result<Self> {
        Ok(Self {
            capacity: FlowTable::capacity()?.into(),
            table: FlowTable::current()?,
            locals: Table::hash(maps::LOCALS)?,
            events: Counters::open(maps::COUNTERS)?,
            progress,
            heavy_users: HeavyUsers::default(),
            purged_epoch: 0,
            last_sweep: None,
        })
    }

    fn run_once(&mut self, has_vacancies: bool) -> Result<()> {
        if has_vacancies {
            self.purge_conntrack()?;
        }
        let count = |event: TableEvent| self.events.get(event.counter());
        let balance = count(TableEvent::INSERTED)?.wrapping_sub(count(TableEvent::REMOVED)?);
        let overflows = count(TableEvent::OVERFLOWED)?;
        if let Some(last) = self.last_sweep {
            let entries =
                last.live.saturating_add_signed(balance.wrapping_sub(last.balance).cast_signed());
            self.progress.entries.store(entries, Relaxed);
            if entries > self.capacity / 4 || self.heavy_users != HeavyUsers::default() {
                self.find_heavy_users(entries)?;
            }
            // Half of the room that the last sweep left has been used up.
            let is_tight =
                entries > u64::midpoint(last.live, self.capacity) || overflows != last.overflows;
            let is_quiet = entries < FEW_ENTRIES
                && self.progress.swept_epoch.load(Relaxed) == self.purged_epoch;
            let pause = if is_quiet { SWEEP_FEW_EVERY } else { SWEEP_EVERY };
            if !is_tight && last.at.elapsed() < pause {
                return Ok(());
            }
        }
        self.purge_conntrack()?;
        let since: BTreeMap<_, _> = self
            .locals
            .entries()?
            .into_iter()
            .map(|(address, local)| (address, local.since))
            .collect();
        let left = self.table.finish_move()?;
        if left > 0 {
            warn!(
                entries = left,
                "the old flow table stays in use until its flows fit into the new one"
            );
        }
        let live = self.table.sweep(&since)?;
        self.progress.entries.store(live, Relaxed);
        self.progress.swept_epoch.store(self.purged_epoch, Relaxed);
        self.last_sweep = Some(Sweep { at: Instant::now(), live, balance, overflows });
        self.find_heavy_users(live)?;
        ConnectionBytes::forget_unobserved()?;
        dns::forget_departed_clients(&self.locals)
    }

    fn find_heavy_users(&mut self, entries: u64) -> Result<()> {
        // An account still counts what was swept, until new connections make the programs notice.
        let (accounts, most) =
            (admissions::accounts()?, u32::try_from(entries / 2).unwrap_or(u32::MAX));
        let pods = self.locals.entries()?.into_iter().filter(|(_, local)| local.is_pod());
        let counts = pods.filter_map(|(address, local)| {
            Some((
                address,
                most.min(*accounts.get(&(IpFamily::of(address), Account::of_local(local)))?),
            ))
        });
        let pods: BTreeMap<_, _> =
            counts.filter(|&(_, count)| u64::from(count) > self.capacity / 8).collect();
        let outsiders = accounts.iter().filter(|((_, account), _)| account.is_outside());
        let of_outsiders = most.min(outsiders.map(|(_, count)| count).sum());
        let has_heavy_outsiders = u64::from(of_outsiders) > self.capacity / 8;
        let is_crowded = (has_heavy_outsiders || !pods.is_empty()) && entries > self.capacity / 2;
        self.heavy_users = HeavyUsers { pods, has_heavy_outsiders, is_crowded };
        Ok(())
    }

    fn purge_conntrack(&mut self) -> Result<()> {
        let mut vacant = self.locals.entries()?;
        vacant.retain(|_, local| local.holder == Holder::VACANT && local.since > self.purged_epoch);
        let addresses: BTreeSet<_> = vacant.keys().copied().collect();
        if let Some(epoch) = vacant.values().map(|local| local.since).max() {
            self.purged_epoch = epoch;
            conntrack::forget(&addresses)?;
        }
        Ok(())
    }
}
