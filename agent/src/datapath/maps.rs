//! Where the maps are pinned, and reading them from there.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, MapError, PerCpuArray};
pub use podlane_abi::maps::*;
use podlane_abi::{AnswerOutcome, DropReason, IpFamily, LAYOUT_VERSION, TableEvent};
use podlane_cni::protocol::Transport;
pub use podlane_state::datapath::transport_number;

pub const PINS: &str = "/sys/fs/bpf/podlane";

/// The folder of this release's layout.
pub fn folder() -> PathBuf {
    Path::new(PINS).join(format!("v{LAYOUT_VERSION}"))
}

/// The families that the pinned programs carry.
pub fn families() -> &'static [IpFamily] {
    if pin_of(CONFIG, IpFamily::V6).exists() { &IpFamily::BOTH } else { &[IpFamily::V4] }
}

/// The name under which the instance of a map that a family uses is pinned.
pub fn pin_name(map: MapSpec, family: IpFamily) -> String {
    map.name.to_lowercase() + if map.scope == Scope::Shared { "" } else { family.map_suffix() }
}

pub fn pin_of(map: MapSpec, family: IpFamily) -> PathBuf {
    folder().join(pin_name(map, family))
}

/// Opens a pinned map that the families share. aya checks the sizes of its key and its value.
pub fn open<T: TryFrom<Map, Error = MapError>>(map: MapSpec) -> Result<T> {
    open_of(map, IpFamily::V4)
}

/// Opens one family's instance of a map.
pub fn open_of<T: TryFrom<Map, Error = MapError>>(map: MapSpec, family: IpFamily) -> Result<T> {
    Ok(open_pin(&pin_of(map, family))?.try_into()?)
}

/// Opens every instance that a map has. The only instance of a shared map counts as IPv4's.
pub fn instances(map: MapSpec) -> Result<Vec<(IpFamily, Map)>> {
    let families = if map.scope == Scope::Shared { &[IpFamily::V4] } else { families() };
    families.iter().map(|&family| Ok((family, open_pin(&pin_of(map, family))?))).collect()
}

pub(super) fn open_pin(path: &Path) -> Result<Map> {
    MapData::from_pin(path).and_then(Map::from_map_data).with_context(|| {
        format!(
            "cannot open the map {} (it takes root, and an agent that has run on this node)",
            path.display()
        )
    })
}

pub fn transport(number: u8) -> Option<Transport> {
    Transport::ALL.into_iter().find(|&transport| transport_number(transport) == number)
}

/// The numbers at the places in [`scalar`].
pub struct Scalars(Array<MapData, u32>);

impl Scalars {
    pub fn open() -> Result<Self> {
        open(SCALARS).map(Self)
    }

    pub fn get(&self, place: u32) -> Result<u32> {
        Ok(self.0.get(&place, 0)?)
    }

    pub fn set(&mut self, place: u32, number: u32) -> Result<()> {
        Ok(self.0.set(place, number, 0)?)
    }
}

/// The programs' counters, summed over the CPUs.
pub struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub fn open(map: MapSpec) -> Result<Self> {
        open(map).map(Self)
    }

    pub fn get(&self, place: u32) -> Result<u64> {
        Ok(self.0.get(&place, 0)?.iter().sum())
    }

    pub fn packets() -> Result<BTreeMap<&'static str, u64>> {
        Self::read(
            COUNTERS,
            podlane_abi::Path::ALL.iter().map(|path| (path.name(), path.counter())),
        )
    }

    pub fn drops() -> Result<BTreeMap<&'static str, u64>> {
        Self::read(DROPS, DropReason::ALL.iter().map(|reason| (reason.name(), reason.0.into())))
    }

    pub fn table_events() -> Result<BTreeMap<&'static str, u64>> {
        Self::read(COUNTERS, TableEvent::ALL.iter().map(|event| (event.name(), event.counter())))
    }

    pub fn dns_answers() -> Result<BTreeMap<&'static str, u64>> {
        Self::read(COUNTERS, AnswerOutcome::ALL.iter().map(|it| (it.name(), it.counter())))
    }

    fn read(
        map: MapSpec,
        places: impl Iterator<Item = (&'static str, u32)>,
    ) -> Result<BTreeMap<&'static str, u64>> {
        let counters = Self::open(map)?;
        places.map(|(name, place)| Ok((name, counters.get(place)?))).collect()
    }
}
