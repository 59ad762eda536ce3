//! Where the maps are pinned, and reading them from there.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError, PerCpuArray};
use podlane_abi::{DropReason, LAYOUT_VERSION, TableEvent, protocol};
use podlane_cni::protocol::Transport;

pub const PINS: &str = "/sys/fs/bpf/podlane";

/// The folder of this release's layout.
pub fn folder() -> PathBuf {
    Path::new(PINS).join(format!("v{LAYOUT_VERSION}"))
}

/// Opens a pinned map as the given type, whose key and value sizes aya checks.
pub fn open<T: TryFrom<Map, Error = MapError>>(name: &str) -> Result<T> {
    let path = folder().join(name);
    MapData::from_pin(&path).and_then(Map::from_map_data).and_then(T::try_from).with_context(|| {
        format!(
            "cannot open the map {} (it takes root, and an agent that has run on this node)",
            path.display()
        )
    })
}

pub fn transport_number(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => protocol::TCP,
        Transport::Udp => protocol::UDP,
    }
}

pub fn transport(number: u8) -> Option<Transport> {
    [Transport::Tcp, Transport::Udp]
        .into_iter()
        .find(|&transport| transport_number(transport) == number)
}

/// The programs' counters, summed over the CPUs.
pub struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub fn open(name: &str) -> Result<Self> {
        open(name).map(Self)
    }

    pub fn get(&self, index: u8) -> Result<u64> {
        Ok(self.0.get(&index.into(), 0)?.iter().sum())
    }

    pub fn packets() -> Result<BTreeMap<&'static str, u64>> {
        Self::read("packets", podlane_abi::Path::ALL.iter().map(|path| (path.name(), path.0)))
    }

    pub fn drops() -> Result<BTreeMap<&'static str, u64>> {
        Self::read("drops", DropReason::ALL.iter().map(|reason| (reason.name(), reason.0)))
    }

    pub fn table_events() -> Result<BTreeMap<&'static str, u64>> {
        Self::read("table_events", TableEvent::ALL.iter().map(|event| (event.name(), event.0)))
    }

    fn read(
        map: &str,
        codes: impl Iterator<Item = (&'static str, u8)>,
    ) -> Result<BTreeMap<&'static str, u64>> {
        let counters = Self::open(map)?;
        codes.map(|(name, index)| Ok((name, counters.get(index)?))).collect()
    }
}
