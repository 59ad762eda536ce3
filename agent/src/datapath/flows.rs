//! The flow table from user space: listing, sweeping, and moving it to another size or layout.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, HashMap, IterableMap, Map, MapData, MapError};
use podlane_abi::{Addr, CURRENT_TABLE, Flow, FlowKey, PREVIOUS_TABLE, Side};

use super::{PINS, maps, sys};
use crate::clock;

/// `BPF_NOEXIST`.
const ONLY_IF_NEW: u64 = 1;

pub struct FlowTable(HashMap<MapData, FlowKey, Flow>);

type Slots = ArrayOfMaps<MapData, MapData>;

impl FlowTable {
    pub fn current() -> Result<Self> {
        Self::in_slot(CURRENT_TABLE)?.context("the agent has not set up the flow table")
    }

    /// The table that is being emptied into the current one.
    pub fn previous() -> Result<Option<Self>> {
        Self::in_slot(PREVIOUS_TABLE)
    }

    fn in_slot(slot: u32) -> Result<Option<Self>> {
        match maps::open::<Slots>("flow_tables")?.get(&slot, 0) {
            Ok(map) => Ok(Some(Self(Map::HashMap(map).try_into()?))),
            Err(MapError::KeyNotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// How many entries fit.
    pub fn capacity(&self) -> Result<u32> {
        Ok(self.0.map().info()?.max_entries())
    }

    pub fn for_each(&self, visit: impl FnMut(FlowKey, Flow)) -> Result<()> {
        sys::for_each_entry(self.0.map(), visit)
    }

    /// Makes `fresh` the current table, unless that has its size already. The programs go on
    /// finding the old one's entries, until [`Self::finish_move`] has copied them.
    pub(super) fn resize(fresh: MapData) -> Result<()> {
        let mut fresh = Self(Map::HashMap(fresh).try_into()?);
        let mut slots: Slots = maps::open("flow_tables")?;
        if let Some(current) = Self::in_slot(CURRENT_TABLE)? {
            if current.capacity()? == fresh.capacity()? {
                return Ok(());
            }
            if let Some(previous) = Self::previous()? {
                // There are only two slots, and the last move has not finished.
                let has_moved_on = |key: &FlowKey| current.0.get(key, 0).is_ok();
                previous.copy_into(&mut fresh, has_moved_on)?;
            }
            slots.set(PREVIOUS_TABLE, current.0.map(), 0)?;
        }
        // This pin is for bpftool. The slot keeps the table alive.
        let pin = maps::folder().join("flows");
        if pin.exists() {
            fs::remove_file(&pin)?;
        }
        fresh.0.map().pin(pin)?;
        Ok(slots.set(CURRENT_TABLE, fresh.0.map(), 0)?)
    }

    /// Copies the previous table's live entries, and lets go of it once they have all fitted.
    /// Returns how many have not.
    pub(super) fn finish_move(&mut self) -> Result<u64> {
        let Some(previous) = Self::previous()? else { return Ok(0) };
        let left = previous.copy_into(self, |_| false)?;
        if left == 0 {
            let slots = MapData::from_pin(maps::folder().join("flow_tables"))?;
            sys::clear_slot(slots.fd().as_fd(), PREVIOUS_TABLE)?;
        }
        Ok(left)
    }

    fn copy_into(&self, other: &mut Self, skip: impl Fn(&FlowKey) -> bool) -> Result<u64> {
        let (now, mut left) = (clock::second(), 0);
        self.for_each(|key, _| {
            // The programs still write to the entry, so it is read again at the last moment.
            if let Ok(flow) = self.0.get(&key, 0)
                && flow.expires >= now
                && !skip(&key)
            {
                left += u64::from(!other.add(&key, &flow));
            }
        })?;
        Ok(left)
    }

    /// Stores an entry unless its key has one. Returns false if there is no room.
    pub fn add(&mut self, key: &FlowKey, flow: &Flow) -> bool {
        self.0.insert(key, flow, ONLY_IF_NEW).is_ok() || self.0.get(key, 0).is_ok()
    }

    /// Removes the entries that have expired, or are from before an address of theirs came to its
    /// holder, in the epoch that `since` gives. Returns how many remain.
    pub(super) fn sweep(&mut self, since: &BTreeMap<Addr, u32>) -> Result<u64> {
        let now = clock::second();
        let is_over = |key: &FlowKey, flow: &Flow| {
            flow.expires < now
                || [key.tuple.src, flow.tuple.dst]
                    .iter()
                    .any(|address| since.get(address) > Some(&flow.epoch))
        };
        let mut live = 0;
        let reader = MapData::from_id(self.0.map().info()?.id())?;
        sys::for_each_entry(&reader, |key, flow| {
            // A new connection may have taken the key since the batch was read.
            if is_over(&key, &flow) && self.0.get(&key, 0).is_ok_and(|flow| is_over(&key, &flow)) {
                let _ = self.0.remove(&key);
            } else {
                live += 1;
            }
        })?;
        Ok(live)
    }

    /// The folders that releases with another layout have left.
    pub fn other_layouts() -> Result<Vec<PathBuf>> {
        let is_other = |path: &PathBuf| *path != maps::folder() && path.join("flows").exists();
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
        is_pod: impl Fn(Addr) -> bool,
    ) -> Result<()> {
        let now = clock::second();
        sys::for_each_entry(
            &MapData::from_pin(layout.join("flows"))?,
            |key: FlowKey, flow: Flow| {
                let is_orphan = (key.side == Side::POD && !is_pod(key.tuple.src))
                    || (flow.exit == Side::POD && !is_pod(flow.tuple.dst));
                if flow.expires >= now && !is_orphan {
                    self.add(&key, &Flow { epoch, ..flow });
                }
            },
        )
    }
}
