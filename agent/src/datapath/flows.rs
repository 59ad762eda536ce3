//! The flow table from user space: listing, sweeping, and moving it to another size or layout.

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, Map, MapData, MapError};
use podlane_abi::{
    Addr, Addr6, Address, CURRENT_TABLE, IpFamily, Local, PREVIOUS_TABLE, Side,
    wide::{Flow, FlowKey, StoredAs},
};

use super::{
    PINS, maps, sys,
    table::{Narrows, Table},
};
use crate::clock;

/// `BPF_NOEXIST`.
const ONLY_IF_NEW: u64 = 1;

/// The flows of every family, each of which has a table of its own.
pub struct FlowTable(Table<FlowKey, Flow>);

type Slots = ArrayOfMaps<MapData, MapData>;

fn in_slot(family: IpFamily, slot: u32) -> Result<Option<MapData>> {
    match maps::open_of::<Slots>(maps::FLOW_TABLES, family)?.get(&slot, 0) {
        Err(MapError::KeyNotFound) => Ok(None),
        found => Ok(Some(found?)),
    }
}

impl FlowTable {
    pub fn current() -> Result<Self> {
        Self::in_slot(CURRENT_TABLE)
    }

    /// The flows that are still to be moved into the current table. Usually there are none.
    pub fn previous() -> Result<Self> {
        Self::in_slot(PREVIOUS_TABLE)
    }

    fn in_slot(slot: u32) -> Result<Self> {
        let mut tables = Vec::new();
        for &family in maps::families() {
            tables.extend(in_slot(family, slot)?.map(|table| (family, table)));
        }
        Self::of(tables)
    }

    fn of(tables: impl IntoIterator<Item = (IpFamily, MapData)>) -> Result<Self> {
        let maps = tables.into_iter().map(|(family, table)| (family, Map::HashMap(table)));
        Table::of_hashes(maps.collect()).map(Self)
    }

    /// How many entries fit into one family's table.
    pub fn capacity() -> Result<u32> {
        let table = in_slot(IpFamily::V4, CURRENT_TABLE)?;
        Ok(table.context("the agent has not set up the flow table")?.info()?.max_entries())
    }

    pub fn for_each(&self, visit: impl FnMut(FlowKey, Flow)) -> Result<()> {
        self.0.for_each(visit)
    }

    /// Returns the live entries that are wanted, of both directions. One from before a pod got its address is not live.
    /// While the table is being resized, an entry can be in both tables, and then the current one counts.
    pub fn entries(is_wanted: impl Fn(&FlowKey, &Flow) -> bool) -> Result<BTreeMap<FlowKey, Flow>> {
        let (now, pods, mut entries) = (clock::second(), pods()?, BTreeMap::new());
        for table in [Self::previous()?, Self::current()?] {
            table.for_each(|key, flow| {
                let is_newer =
                    |end: &IpAddr| pods.get(end).is_some_and(|pod| pod.since > flow.epoch);
                if flow.expires >= now
                    && is_wanted(&key, &flow)
                    && ![key.tuple.src, flow.tuple.dst].iter().any(is_newer)
                {
                    entries.insert(key, flow);
                }
            })?;
        }
        Ok(entries)
    }

    /// The entries for what enters or leaves a pod, and for what a pod has sent through the stack.
    pub fn entries_of_pods() -> Result<BTreeMap<FlowKey, Flow>> {
        let pods = pods()?;
        Self::entries(|key, flow| {
            [key.side, flow.exit].contains(&Side::POD) || pods.contains_key(&key.tuple.src)
        })
    }

    /// Returns each live connection by the key of its first packet.
    pub fn connections(
        is_wanted: impl Fn(&FlowKey, &Flow) -> bool,
    ) -> Result<BTreeMap<FlowKey, Flow>> {
        Self::entries(|key, flow| !flow.is_reply() && is_wanted(key, flow))
    }

    /// Makes `fresh` a family's current table, unless that has its size already. The programs go on
    /// finding the old one's entries, until [`Self::finish_move`] has copied them.
    pub(super) fn resize(family: IpFamily, fresh: &MapData) -> Result<()> {
        let open = |table: &MapData| Self::of([(family, MapData::from_id(table.info()?.id())?)]);
        let mut slots: Slots = maps::open_of(maps::FLOW_TABLES, family)?;
        if let Some(current) = in_slot(family, CURRENT_TABLE)? {
            if current.info()?.max_entries() == fresh.info()?.max_entries() {
                return Ok(());
            }
            if let Some(previous) = in_slot(family, PREVIOUS_TABLE)? {
                // There are only two slots, and the last move has not finished.
                let newer = open(&current)?;
                open(&previous)?.copy_into(&mut open(fresh)?, |key| newer.0.get(*key).is_some())?;
            }
            slots.set(PREVIOUS_TABLE, &current, 0)?;
        }
        // This pin is for bpftool. The slot keeps the table alive.
        let pin = maps::pin_of(maps::FLOWS, family);
        if pin.exists() {
            fs::remove_file(&pin)?;
        }
        fresh.pin(pin)?;
        Ok(slots.set(CURRENT_TABLE, fresh, 0)?)
    }

    /// Copies the previous tables' live entries, and lets go of them once they have all fitted.
    /// Returns how many have not.
    pub(super) fn finish_move(&mut self) -> Result<u64> {
        let mut all_left = 0;
        for &family in maps::families() {
            let Some(previous) = in_slot(family, PREVIOUS_TABLE)? else { continue };
            let left = Self::of([(family, previous)])?.copy_into(self, |_| false)?;
            if left == 0 {
                let slots = MapData::from_pin(maps::pin_of(maps::FLOW_TABLES, family))?;
                sys::clear_slot(slots.fd().as_fd(), PREVIOUS_TABLE)?;
            }
            all_left += left;
        }
        Ok(all_left)
    }

    fn copy_into(&self, other: &mut Self, skip: impl Fn(&FlowKey) -> bool) -> Result<u64> {
        let (now, mut left) = (clock::second(), 0);
        self.for_each(|key, _| {
            // The programs still write to the entry, so it is read again at the last moment.
            if let Some(flow) = self.0.get(key)
                && flow.expires >= now
                && !skip(&key)
            {
                left += u64::from(!other.add(&key, &flow));
            }
        })?;
        Ok(left)
    }

    pub fn get(&self, key: FlowKey) -> Option<Flow> {
        self.0.get(key)
    }

    /// Stores an entry in place of the one that its key has.
    pub fn replace(&mut self, key: &FlowKey, flow: &Flow) -> Result<()> {
        self.0.put(*key, *flow).context("cannot write to the flow table")
    }

    /// Stores an entry unless its key has one. Returns false if there is no room.
    pub fn add(&mut self, key: &FlowKey, flow: &Flow) -> bool {
        self.0.put_with_flags(*key, *flow, ONLY_IF_NEW).is_ok() || self.0.get(*key).is_some()
    }

    /// Removes entries from the current table and from the previous one.
    pub fn remove_where(is_unwanted: impl Fn(&FlowKey, &Flow) -> bool) -> Result<()> {
        for slot in [PREVIOUS_TABLE, CURRENT_TABLE] {
            let mut table = Self::in_slot(slot)?;
            Self::in_slot(slot)?.for_each(|key, flow| {
                if is_unwanted(&key, &flow) {
                    table.0.delete(key);
                }
            })?;
        }
        Ok(())
    }

    /// Removes the entries that have expired, or are from before an address of theirs came to its
    /// holder, in the epoch that `since` gives. Returns how many remain.
    pub(super) fn sweep(&mut self, since: &BTreeMap<IpAddr, u32>) -> Result<u64> {
        let now = clock::second();
        let is_over = |key: &FlowKey, flow: &Flow| {
            flow.expires < now
                || [key.tuple.src, flow.tuple.dst]
                    .iter()
                    .any(|address| since.get(address) > Some(&flow.epoch))
        };
        let mut live = 0;
        Self::current()?.for_each(|key, flow| {
            // A new connection may have taken the key since the batch was read.
            if is_over(&key, &flow) && self.0.get(key).is_some_and(|flow| is_over(&key, &flow)) {
                self.0.delete(key);
            } else {
                live += 1;
            }
        })?;
        Ok(live)
    }

    /// The folders that releases with another layout have left.
    pub fn other_layouts() -> Result<Vec<PathBuf>> {
        let is_other =
            |path: &PathBuf| *path != maps::folder() && table_of(path, IpFamily::V4).exists();
        Ok(fs::read_dir(PINS)?
            .filter_map(|entry| Some(entry.ok()?.path()))
            .filter(is_other)
            .collect())
    }

    /// Takes over the live flows of another layout, as of `epoch`, except those for which
    /// `is_pod` says that their pod has gone.
    ///
    /// A layout may add fields to the end of the key and of the value, in which zero means what a
    /// layout without the field means. A flow whose key says more than this layout can is left out.
    pub fn inherit(
        &mut self,
        layout: &Path,
        epoch: u32,
        is_pod: impl Fn(IpAddr) -> bool,
    ) -> Result<()> {
        let now = clock::second();
        let mut take_over = |key: FlowKey, flow: Flow| {
            let is_orphan = (key.side == Side::POD && !is_pod(key.tuple.src))
                || (flow.exit == Side::POD && !is_pod(flow.tuple.dst));
            if flow.expires >= now && !is_orphan {
                self.add(&key, &Flow { epoch, ..flow });
            }
        };
        read_layout::<Addr>(&table_of(layout, IpFamily::V4), &mut take_over)?;
        let ipv6 = table_of(layout, IpFamily::V6);
        if ipv6.exists() { read_layout::<Addr6>(&ipv6, take_over) } else { Ok(()) }
    }
}

fn pods() -> Result<BTreeMap<IpAddr, Local>> {
    let mut locals = Table::<IpAddr, Local>::hash(maps::LOCALS)?.entries()?;
    locals.retain(|_, local| local.is_pod());
    Ok(locals)
}

fn table_of(layout: &Path, family: IpFamily) -> PathBuf {
    layout.join(maps::pin_name(maps::FLOWS, family))
}

/// Reads a table whose keys and values may have other sizes than this layout's.
fn read_layout<A: Address>(pin: &Path, mut visit: impl FnMut(FlowKey, Flow)) -> Result<()>
where
    FlowKey: Narrows<A>,
    Flow: Narrows<A>,
{
    let table = MapData::from_pin(pin)?;
    sys::for_each_entry(&table, |key, flow| visit(FlowKey::widen(key), Flow::widen(flow)))
}
