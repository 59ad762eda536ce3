//! The programs' reports on single packets.

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use podlane_abi::{
    Addr, Addr6, IpFamily,
    wide::{StoredAs, TraceEvent, TraceFilter},
};

use super::{maps, sys, table::Table};

/// Turns the reports on, for a while.
pub struct TraceSwitch(Table<(IpFamily, u32), TraceFilter>);

impl TraceSwitch {
    pub fn open() -> Result<Self> {
        Table::array(maps::TRACE_FILTER).map(Self)
    }

    pub(super) fn of(family: IpFamily, filter: Map) -> Result<Self> {
        Table::of_arrays(vec![(family, filter)]).map(Self)
    }

    /// Has packets reported until a second of the maps' clock: those with one of `addresses`, which
    /// has at most one of each family, or all if it is empty.
    pub fn set(&mut self, addresses: &[IpAddr], until: u32) -> Result<()> {
        for family in IpFamily::BOTH {
            let own = addresses.iter().copied().find(|&address| family.has(address));
            let until = if own.is_some() || addresses.is_empty() { until } else { 0 };
            self.0.put((family, 0), TraceFilter { address: own.unwrap_or(family.any()), until })?;
        }
        Ok(())
    }
}

/// One family's reports.
pub struct TraceRing(IpFamily, RingBuf<MapData>);

impl TraceRing {
    /// Opens every family's, and discards what they hold.
    pub fn open_all() -> Result<Vec<Self>> {
        let open = |&family| {
            let mut ring = Self(family, maps::open_of(maps::TRACE, family)?);
            while ring.take().is_some() {}
            Ok(ring)
        };
        maps::families().iter().map(open).collect()
    }

    pub(super) fn of(family: IpFamily, ring: Map) -> Result<Self> {
        Ok(Self(family, ring.try_into()?))
    }

    pub fn take(&mut self) -> Option<TraceEvent> {
        let bytes = self.1.next()?;
        match self.0 {
            IpFamily::V4 => sys::record(&bytes).map(StoredAs::<Addr>::widen),
            IpFamily::V6 => sys::record(&bytes).map(StoredAs::<Addr6>::widen),
        }
    }
}

impl AsFd for TraceRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}
