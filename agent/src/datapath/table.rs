//! A map of each IP family, read and written as one.

use std::{collections::BTreeMap, marker::PhantomData};

use anyhow::Result;
use aya::{
    Pod,
    maps::{Array, HashMap, IterableMap, LpmTrie, Map, MapData, MapError, lpm_trie::Key},
};
use podlane_abi::{Addr, Addr6, Address, IpFamily, wide::StoredAs};

use super::{
    maps::{self, MapSpec},
    sys,
};

/// A key or a value that the maps of both families can hold.
pub trait Wide: Narrows<Addr> + Narrows<Addr6> + 'static {}

impl<T: Narrows<Addr> + Narrows<Addr6> + 'static> Wide for T {}

pub trait Narrows<A: Address>: StoredAs<A, Stored: Pod + Send + Sync> {}

impl<A: Address, T: StoredAs<A, Stored: Pod + Send + Sync>> Narrows<A> for T {}

/// An entry goes into the map of its addresses' family. If the node lacks that family, it is left out.
pub struct Table<K, V>(Vec<Box<dyn Access<K, V>>>);

/// Its keys are the data, and how many of its bits count.
pub type Trie<K, V> = Table<(K, u32), V>;

/// Opens each map as the aya type `$kind`, with its family's layout.
macro_rules! open {
    ($maps:expr, $kind:ident<$($wide:ident),+>) => {{
        let open = |(family, map): (IpFamily, Map)| -> Result<Box<dyn Access<_, _>>> {
            Ok(match family {
                IpFamily::V4 => Box::new(Narrow::<Addr, $kind<_, $(Stored<$wide, Addr>),+>>::of(map)?),
                IpFamily::V6 => Box::new(Narrow::<Addr6, $kind<_, $(Stored<$wide, Addr6>),+>>::of(map)?),
            })
        };
        $maps.into_iter().map(open).collect::<Result<_>>().map(Self)
    }};
}

impl<K: Wide, V: Wide> Table<K, V> {
    pub fn hash(map: MapSpec) -> Result<Self> {
        Self::of_hashes(maps::instances(map)?)
    }

    pub fn of_hashes(maps: Vec<(IpFamily, Map)>) -> Result<Self> {
        open!(maps, HashMap<K, V>)
    }
}

impl<K: Wide, V: Wide> Trie<K, V> {
    pub fn trie(map: MapSpec) -> Result<Self> {
        open!(maps::instances(map)?, LpmTrie<K, V>)
    }
}

impl<V: Wide> Table<(IpFamily, u32), V> {
    pub fn array(map: MapSpec) -> Result<Self> {
        Self::of_arrays(maps::instances(map)?)
    }

    pub fn of_arrays(maps: Vec<(IpFamily, Map)>) -> Result<Self> {
        open!(maps, Array<V>)
    }
}

impl<K: Copy + Ord, V: Copy> Table<K, V> {
    pub fn for_each(&self, mut visit: impl FnMut(K, V)) -> Result<()> {
        self.0.iter().try_for_each(|map| map.for_each(&mut visit))
    }

    pub fn entries(&self) -> Result<BTreeMap<K, V>> {
        let mut entries = BTreeMap::new();
        self.for_each(|key, value| entries.extend([(key, value)]))?;
        Ok(entries)
    }

    pub fn get(&self, key: K) -> Option<V> {
        self.0.iter().find_map(|map| map.get(key))
    }

    pub fn put(&mut self, key: K, value: V) -> Result<(), MapError> {
        self.put_with_flags(key, value, 0).map(drop)
    }

    /// Returns false if the entry is left out.
    pub fn put_with_flags(&mut self, key: K, value: V, flags: u64) -> Result<bool, MapError> {
        Ok(self.0.iter_mut().find_map(|map| map.put(key, value, flags)).transpose()?.is_some())
    }

    /// A deletion fails only if there is no such entry, so nothing is reported.
    pub fn delete(&mut self, key: K) {
        self.0.iter_mut().for_each(|map| map.delete(key));
    }

    /// Empties the table, and returns what it held.
    pub fn take_all(&mut self) -> Result<BTreeMap<K, V>> {
        let entries = self.entries()?;
        for &key in entries.keys() {
            self.delete(key);
        }
        Ok(entries)
    }
}

/// What hash tables, tries and arrays have in common.
trait Access<K, V>: Send + Sync {
    fn for_each(&self, visit: &mut dyn FnMut(K, V)) -> Result<()>;
    fn get(&self, key: K) -> Option<V>;
    /// `None` if the entry belongs to the other family.
    fn put(&mut self, key: K, value: V, flags: u64) -> Option<Result<(), MapError>>;
    fn delete(&mut self, key: K);
}

type Stored<T, A> = <T as StoredAs<A>>::Stored;

/// A map with the layout of the family `A`.
struct Narrow<A, M>(M, PhantomData<fn() -> A>);

impl<A, M: TryFrom<Map, Error = MapError>> Narrow<A, M> {
    fn of(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?, PhantomData))
    }
}

impl<A: Address, K: Narrows<A>, V: Narrows<A>> Access<K, V>
    for Narrow<A, HashMap<MapData, Stored<K, A>, Stored<V, A>>>
{
    fn for_each(&self, visit: &mut dyn FnMut(K, V)) -> Result<()> {
        sys::for_each_entry(self.0.map(), |key, value| visit(K::widen(key), V::widen(value)))
    }

    fn get(&self, key: K) -> Option<V> {
        self.0.get(&key.narrow()?, 0).ok().map(V::widen)
    }

    fn put(&mut self, key: K, value: V, flags: u64) -> Option<Result<(), MapError>> {
        Some(self.0.insert(key.narrow()?, value.narrow()?, flags))
    }

    fn delete(&mut self, key: K) {
        key.narrow().map(|key| self.0.remove(&key));
    }
}

impl<A: Address, K: Narrows<A>, V: Narrows<A>> Access<(K, u32), V>
    for Narrow<A, LpmTrie<MapData, Stored<K, A>, Stored<V, A>>>
{
    fn for_each(&self, visit: &mut dyn FnMut((K, u32), V)) -> Result<()> {
        for entry in &self.0 {
            let (key, value) = entry?;
            visit((K::widen(key.data()), key.prefix_len()), V::widen(value));
        }
        Ok(())
    }

    fn get(&self, (data, bits): (K, u32)) -> Option<V> {
        self.0.get(&Key::new(bits, data.narrow()?), 0).ok().map(V::widen)
    }

    fn put(
        &mut self,
        (data, bits): (K, u32),
        value: V,
        flags: u64,
    ) -> Option<Result<(), MapError>> {
        Some(self.0.insert(&Key::new(bits, data.narrow()?), value.narrow()?, flags))
    }

    fn delete(&mut self, (data, bits): (K, u32)) {
        data.narrow().map(|data| self.0.remove(&Key::new(bits, data)));
    }
}

impl<A: Address, V: Narrows<A>> Access<(IpFamily, u32), V>
    for Narrow<A, Array<MapData, Stored<V, A>>>
{
    fn for_each(&self, visit: &mut dyn FnMut((IpFamily, u32), V)) -> Result<()> {
        for (index, value) in (0..).zip(self.0.iter()) {
            visit(StoredAs::<A>::widen(index), V::widen(value?));
        }
        Ok(())
    }

    fn get(&self, key: (IpFamily, u32)) -> Option<V> {
        self.0.get(&StoredAs::<A>::narrow(key)?, 0).ok().map(V::widen)
    }

    fn put(&mut self, key: (IpFamily, u32), value: V, flags: u64) -> Option<Result<(), MapError>> {
        Some(self.0.set(StoredAs::<A>::narrow(key)?, value.narrow()?, flags))
    }

    /// An array keeps all its places.
    fn delete(&mut self, _: (IpFamily, u32)) {}
}
