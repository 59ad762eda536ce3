//! A node's pinned maps, read without the agent's help.

use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData, MapError, PerCpuArray};
use podlane_abi::{DropReason, Flow, FlowKey, LAYOUT_VERSION};
use podlane_lab::Lab;

/// The folder of a node's pinned maps, as a path that works outside the node.
pub struct Pins(pub PathBuf);

impl Pins {
    pub fn of(lab: &Lab, node: &str) -> Result<Self> {
        lab.path(node, &format!("/sys/fs/bpf/podlane/v{LAYOUT_VERSION}")).map(Self)
    }

    pub fn map<T: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<T> {
        let map = MapData::from_pin(self.0.join(name)).and_then(Map::from_map_data);
        map.and_then(T::try_from).with_context(|| format!("cannot open the map {name}"))
    }

    pub fn counter(&self, place: u32) -> Result<u64> {
        self.sum("counters", place)
    }

    fn sum(&self, map: &str, place: u32) -> Result<u64> {
        Ok(self.map::<PerCpuArray<MapData, u64>>(map)?.get(&place, 0)?.iter().sum())
    }

    pub fn drops(&self, reason: DropReason) -> Result<u64> {
        self.sum("drops", reason.0.into())
    }

    pub fn flows(&self) -> Result<Vec<(FlowKey, Flow)>> {
        Ok(self.map::<HashMap<MapData, FlowKey, Flow>>("flows")?.iter().flatten().collect())
    }

    /// How many entries the flow table has room for.
    pub fn capacity(&self) -> Result<u32> {
        Ok(MapData::from_pin(self.0.join("flows"))?.info()?.max_entries())
    }
}
