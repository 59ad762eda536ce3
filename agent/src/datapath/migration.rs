//! Takes over the scalars and counters that releases up to 0.1 pinned as maps of their own.
//!
//! Their pins are removed afterwards. A release that is rolled back to makes them anew, so any that are
//! found are newer than `SCALARS`, and have counted packets that `COUNTERS` has not.

use std::fs;

use anyhow::Result;
use aya::maps::{Array, MapData, PerCpuArray, PerCpuValues};
use podlane_abi::{Path, TableEvent};

use super::maps::{self, Scalars, scalar};

/// Each pin, and the place in `SCALARS` of its first value.
const SCALAR_MAPS: [(&str, u32); 2] =
    [("service_lease", scalar::FRONTENDS_LEASE), ("unrecorded", scalar::UNRECORDED_UNTIL)];
/// Each pin, and the place in `COUNTERS` of its first counter.
const COUNTER_MAPS: [(&str, u32); 2] =
    [("packets", Path(0).counter()), ("table_events", TableEvent(0).counter())];

/// Those releases' index of the flow table. Each release makes its own from the table.
const INDEX_MAPS: [&str; 4] = ["admitted", "admitted6", "usage", "usage6"];

pub fn gather_released_maps() -> Result<()> {
    let index = INDEX_MAPS.map(|name| maps::folder().join(name));
    index.iter().filter(|pin| pin.exists()).try_for_each(fs::remove_file)?;
    let present = |pins: [(&str, u32); 2]| {
        let pins = pins.map(|(name, first)| (maps::folder().join(name), first));
        pins.into_iter().filter(|(pin, _)| pin.exists())
    };
    let mut scalars = Scalars::open()?;
    if present(SCALAR_MAPS).next().is_some() {
        // Those releases kept the trunk's index in the place of the VLAN id 0. It is still 0 there if
        // a rollback has ended early, and then this release's programs are running on their own value.
        let [a, b, c, d, ..] =
            maps::open::<Array<MapData, [u8; 8]>>(maps::BRANCH_MACS)?.get(&0, 0)?;
        let trunk = u32::from_ne_bytes([a, b, c, d]);
        if trunk != 0 {
            scalars.set(scalar::TRUNK, trunk)?;
        }
    }
    for (pin, first) in present(SCALAR_MAPS) {
        let old: Array<MapData, u32> = maps::open_pin(&pin)?.try_into()?;
        (first..).zip(old.iter()).try_for_each(|(place, number)| scalars.set(place, number?))?;
        fs::remove_file(pin)?;
    }
    for (pin, first) in present(COUNTER_MAPS) {
        let mut counters: PerCpuArray<MapData, u64> = maps::open(maps::COUNTERS)?;
        let old: PerCpuArray<MapData, u64> = maps::open_pin(&pin)?.try_into()?;
        // After a crash here, the counters seem to have been reset, which is better than a jump.
        fs::remove_file(pin)?;
        for (place, counts) in (first..).zip(old.iter()) {
            let (counts, own) = (counts?, counters.get(&place, 0)?);
            let sums: Vec<_> = counts.iter().zip(own.iter()).map(|(old, own)| old + own).collect();
            counters.set(place, PerCpuValues::try_from(sums)?, 0)?;
        }
    }
    Ok(())
}
