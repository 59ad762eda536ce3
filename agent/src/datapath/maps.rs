//! Where the maps are pinned, and reading them from there.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError, PerCpuArray};
use podlane_abi::{DropReason, IpFamily, LAYOUT_VERSION, TableEvent};
use podlane_cni::protocol::Transport;
pub use podlane_state::datapath::transport_number;

pub const PINS: &str = "/sys/fs/bpf/podlane";

/// The folder of this release's layout.
pub fn folder() -> PathBuf {
    Path::new(PINS).join(format!("v{LAYOUT_VERSION}"))
}

/// The families that the pinned programs carry.
pub fn families() -> &'static [IpFamily] {
    if pin_of("config", IpFamily::V6).exists() { &IpFamily::BOTH } else { &[IpFamily::V4] }
}

pub fn pin_of(name: &str, family: IpFamily) -> PathBuf {
    folder().join(name.to_owned() + family.map_suffix())
}

/// Opens a pinned map that the families share. aya checks the sizes of its key and its value.
pub fn open<T: TryFrom<Map, Error = MapError>>(name: &str) -> Result<T> {
    open_of(name, IpFamily::V4)
}

/// Opens one family's instance of a map.
pub fn open_of<T: TryFrom<Map, Error = MapError>>(name: &str, family: IpFamily) -> Result<T> {
    Ok(open_pin(&pin_of(name, family))?.try_into()?)
}

/// Opens every instance that a map has. The only instance of a shared map counts as IPv4's.
pub fn instances(name: &str) -> Result<Vec<(IpFamily, Map)>> {
    let pins = IpFamily::BOTH.map(|family| (family, pin_of(name, family))).into_iter();
    let pins = pins.filter(|(family, pin)| *family == IpFamily::V4 || pin.exists());
    pins.map(|(family, pin)| Ok((family, open_pin(&pin)?))).collect()
}

fn open_pin(path: &Path) -> Result<Map> {
    MapData::from_pin(path).and_then(Map::from_map_data).with_context(|| {
        format!(
            "cannot open the map {} (it takes root, and an agent that has run on this node)",
            path.display()
        )
    })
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
