//! Maps that only the agent writes, with a copy in memory, so that only changes cost a system call.

use std::{collections::BTreeMap, net::Ipv4Addr};

use anyhow::{Context, Result};
use aya::{
    Pod,
    maps::{HashMap, LpmTrie, Map, MapData, MapError, lpm_trie::Key as TrieKey},
};
use ipnet::Ipv4Net;
use podlane_abi::{Addr, ClientKey};

use super::maps;

/// What hash tables and tries have in common.
pub trait Store: TryFrom<Map, Error = MapError> {
    type Key: Copy + Ord;
    type Value: Copy + PartialEq;

    fn entries(&self) -> Result<BTreeMap<Self::Key, Self::Value>, MapError>;
    fn put(&mut self, key: Self::Key, value: Self::Value) -> Result<(), MapError>;
    fn delete(&mut self, key: Self::Key) -> Result<(), MapError>;
}

pub type Hash<K, V> = HashMap<MapData, K, V>;
/// Its keys are the data, and how many of its bits count.
pub type Trie<K, V> = LpmTrie<MapData, K, V>;

impl<K: Pod + Ord, V: Pod + PartialEq> Store for Hash<K, V> {
    type Key = K;
    type Value = V;

    fn entries(&self) -> Result<BTreeMap<K, V>, MapError> {
        self.iter().collect()
    }

    fn put(&mut self, key: K, value: V) -> Result<(), MapError> {
        self.insert(key, value, 0)
    }

    fn delete(&mut self, key: K) -> Result<(), MapError> {
        self.remove(&key)
    }
}

impl<K: Pod + Ord, V: Pod + PartialEq> Store for Trie<K, V> {
    type Key = (K, u32);
    type Value = V;

    fn entries(&self) -> Result<BTreeMap<(K, u32), V>, MapError> {
        self.iter()
            .map(|entry| entry.map(|(key, value)| ((key.data(), key.prefix_len()), value)))
            .collect()
    }

    fn put(&mut self, (data, bits): (K, u32), value: V) -> Result<(), MapError> {
        self.insert(&TrieKey::new(bits, data), value, 0)
    }

    fn delete(&mut self, (data, bits): (K, u32)) -> Result<(), MapError> {
        self.remove(&TrieKey::new(bits, data))
    }
}

pub fn trie_key(range: Ipv4Net) -> (Addr, u32) {
    (range.network().into(), range.prefix_len().into())
}

/// The key of a range in one of the lists that a trie holds.
pub fn group_key(group: u32, range: Ipv4Net) -> (ClientKey, u32) {
    (ClientKey { group, address: range.network().into() }, 32 + u32::from(range.prefix_len()))
}

pub struct Mirror<S: Store> {
    name: &'static str,
    store: S,
    entries: BTreeMap<S::Key, S::Value>,
}

impl<S: Store> Mirror<S> {
    pub fn open(name: &'static str) -> Result<Self> {
        let store: S = maps::open(name)?;
        Ok(Self { name, entries: store.entries()?, store })
    }

    pub fn entries(&self) -> &BTreeMap<S::Key, S::Value> {
        &self.entries
    }

    /// Sets or removes an entry, and says whether that changed it.
    pub fn set(&mut self, key: S::Key, value: Option<S::Value>) -> Result<bool> {
        if self.entries.get(&key) == value.as_ref() {
            return Ok(false);
        }
        if let Some(value) = value {
            self.store.put(key, value).with_context(|| {
                format!("cannot write to the map {}, which may be full", self.name)
            })?;
            self.entries.insert(key, value);
        } else {
            // This can only fail if somebody else has deleted it.
            let _ = self.store.delete(key);
            self.entries.remove(&key);
        }
        Ok(true)
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&S::Key) -> bool) {
        for (key, _) in self.entries.extract_if(.., |key, _| !is_wanted(key)) {
            // As in `set`.
            let _ = self.store.delete(key);
        }
    }

    /// Makes the map hold exactly `wanted`, adding before it removes. Says whether that changed it.
    pub fn replace(&mut self, wanted: &BTreeMap<S::Key, S::Value>) -> Result<bool> {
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
pub struct ProxiedRanges(Mirror<Trie<Addr, u8>>);

impl ProxiedRanges {
    pub fn open() -> Result<Self> {
        Mirror::open("proxied").map(Self)
    }

    pub fn set(&mut self, range: Ipv4Net, is_proxied: bool) -> Result<bool> {
        self.0.set(trie_key(range), is_proxied.then_some(1))
    }

    pub fn ranges(&self) -> Vec<Ipv4Net> {
        let range = |&(address, bits): &(Addr, u32)| {
            Ipv4Net::new(Ipv4Addr::from(address), bits.try_into().ok()?).ok()
        };
        self.0.entries().keys().filter_map(range).collect()
    }
}
