//! The destinations that a proxy may rewrite: the Service ranges, and each address outside them.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;

use super::{catalog::Catalog, role::LEASE_SECONDS};
use crate::{clock, datapath::ProxiedRanges};

pub struct Proxied {
    map: ProxiedRanges,
    /// `None` while the map holds what the last agent left.
    ranges: Option<Vec<IpNet>>,
}

impl Proxied {
    pub fn open() -> Result<Self> {
        Ok(Self { map: ProxiedRanges::open()?, ranges: None })
    }

    /// Says whether the ranges are new. If so, every address has become stale.
    pub fn set_ranges(&mut self, ranges: &[IpNet], catalog: &mut Catalog) -> Result<bool> {
        if self.ranges.as_deref() == Some(ranges) {
            return Ok(false);
        }
        catalog.touch_addresses();
        let stale = &mut catalog.stale.addresses;
        for &range in ranges {
            self.map.set(range, true)?;
        }
        for old in self.map.ranges().into_iter().filter(|old| !ranges.contains(old)) {
            if old.prefix_len() == old.max_prefix_len() {
                stale.insert(old.addr());
                continue;
            }
            // A range's addresses are written before it goes, so that no packet misses both.
            for &address in stale.iter().filter(|&address| old.contains(address)) {
                self.map.set(address.into(), true)?;
            }
            self.map.set(old, false)?;
        }
        self.ranges = Some(ranges.to_vec());
        Ok(true)
    }

    /// Says that the map is up to date. If kube-proxy runs, that holds for a few seconds.
    pub fn vouch(&mut self, has_kube_proxy: bool) -> Result<()> {
        self.map.set_lease(has_kube_proxy.then(|| clock::second() + LEASE_SECONDS))
    }

    /// Says whether that changed the map.
    pub fn set_address(&mut self, address: IpAddr, is_in_use: bool) -> Result<bool> {
        let is_covered = self.ranges.iter().flatten().any(|range| range.contains(&address));
        self.map.set(address.into(), is_in_use && !is_covered)
    }
}
