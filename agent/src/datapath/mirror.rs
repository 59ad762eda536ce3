//! Maps that only the agent writes, with a copy in memory, so that only changes cost a system call.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_abi::wide::ClientKey;

use super::{
    maps::{self, MapSpec, Scalars, scalar},
    table::Table,
};

pub fn trie_key(range: IpNet) -> (IpAddr, u32) {
    (range.network(), range.prefix_len().into())
}

/// The key of a range in one of the lists that a trie holds.
pub fn group_key(group: u32, range: IpNet) -> (ClientKey, u32) {
    (ClientKey { group, address: range.network() }, 32 + u32::from(range.prefix_len()))
}

pub struct Mirror<K, V> {
    name: &'static str,
    store: Table<K, V>,
    entries: BTreeMap<K, V>,
}

impl<K: Copy + Ord, V: Copy + PartialEq> Mirror<K, V> {
    /// `open` is the constructor of [`Table`] for the map's kind.
    pub fn open(map: MapSpec, open: fn(MapSpec) -> Result<Table<K, V>>) -> Result<Self> {
        let store = open(map)?;
        Ok(Self { name: map.name, entries: store.entries()?, store })
    }

    pub fn entries(&self) -> &BTreeMap<K, V> {
        &self.entries
    }

    /// Sets or removes an entry, and says whether that changed it.
    pub fn set(&mut self, key: K, value: Option<V>) -> Result<bool> {
        if self.entries.get(&key) == value.as_ref() {
            return Ok(false);
        }
        if let Some(value) = value {
            let is_stored = self.store.put_with_flags(key, value, 0).with_context(|| {
                format!("cannot write to the map {}, which may be full", self.name)
            })?;
            if !is_stored {
                return Ok(false);
            }
            self.entries.insert(key, value);
        } else {
            self.store.delete(key);
            self.entries.remove(&key);
        }
        Ok(true)
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&K, &V) -> bool) {
        for (key, _) in self.entries.extract_if(.., |key, value| !is_wanted(key, value)) {
            self.store.delete(key);
        }
    }

    /// Makes the map hold exactly `wanted`, adding before it removes. Says whether that changed it.
    pub fn replace(&mut self, wanted: &BTreeMap<K, V>) -> Result<bool> {
        let mut has_changed = false;
        for (&key, &value) in wanted {
            has_changed |= self.set(key, Some(value))?;
        }
        let unwanted: Vec<_> =
            self.entries.keys().filter(|key| !wanted.contains_key(key)).copied().collect();
        for key in unwanted {
            has_changed |= self.set(key, None)?;
        }
        Ok(has_changed)
    }
}

/// The destinations that pods reach through the stack, because kube-proxy may rewrite them.
pub struct ProxiedRanges {
    ranges: Mirror<(IpAddr, u32), u8>,
    scalars: Scalars,
}

impl ProxiedRanges {
    pub fn open() -> Result<Self> {
        Ok(Self { ranges: Mirror::open(maps::PROXIED, Table::trie)?, scalars: Scalars::open()? })
    }

    /// Vouches for the list up to a second of the maps' clock. After that, the programs send every
    /// new connection that leaves the node through the stack. With `None` it holds for ever.
    pub fn set_lease(&mut self, until: Option<u32>) -> Result<()> {
        self.scalars.set(scalar::PROXIED_LEASE, until.unwrap_or(0))
    }

    pub fn set(&mut self, range: IpNet, is_proxied: bool) -> Result<bool> {
        self.ranges.set(trie_key(range), is_proxied.then_some(1))
    }

    pub fn ranges(&self) -> Vec<IpNet> {
        let range =
            |&(address, bits): &(IpAddr, u32)| IpNet::new(address, bits.try_into().ok()?).ok();
        self.ranges.entries().keys().filter_map(range).collect()
    }
}
