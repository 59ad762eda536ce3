//! The maps of the Services that podlane translates.
//!
//! Lists of backends and of source ranges never change once written. A frontend moves from one
//! list to another in a single write, and frontends with equal lists share them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_abi::{
    BackendSet, Frontend, SlotKey, member,
    wide::{Backend, ClientKey, FrontendKey, MemberKey},
};
pub use podlane_state::datapath::Target;

use super::{
    maps::{self, Scalars, scalar},
    mirror::{Mirror, group_key},
    table::{Table, Trie},
};
use crate::clock;

pub struct ServiceMaps {
    frontends: Mirror<FrontendKey, Frontend>,
    backends: Lists<BackendMaps>,
    sources: Lists<SourceMap>,
    scalars: Scalars,
}

impl ServiceMaps {
    /// Picks up what an earlier agent has left.
    pub fn open() -> Result<Self> {
        let frontends: Mirror<FrontendKey, Frontend> = Mirror::open(maps::FRONTENDS, Table::hash)?;
        let mut backends = Lists::open(BackendMaps {
            slots: Table::hash(maps::BACKENDS)?,
            members: Table::hash(maps::MEMBERS)?,
        })?;
        let mut sources = Lists::open(SourceMap(Table::trie(maps::SOURCE_RANGES)?))?;
        for frontend in frontends.entries().values() {
            backends.retain(frontend.inside.id);
            backends.retain(frontend.outside.id);
            sources.retain(frontend.sources);
        }
        Ok(Self { frontends, backends, sources, scalars: Scalars::open()? })
    }

    /// Vouches for the frontends up to a second of the maps' clock, after which the programs leave
    /// them to kube-proxy. With `None` they hold for ever.
    pub fn set_lease(&mut self, until: Option<u32>) -> Result<()> {
        self.scalars.set(scalar::FRONTENDS_LEASE, until.map_or(0, |second| second.max(1)))
    }

    /// Ends a lease that has no end, as new maps and those of `services.mode: ebpf` have. It ends
    /// now, so that flows under way get their grace.
    pub fn expire_endless_lease(&mut self) -> Result<()> {
        if self.scalars.get(scalar::FRONTENDS_LEASE)? == 0 {
            self.set_lease(Some(clock::second()))
        } else {
            Ok(())
        }
    }

    pub fn contains(&self, key: &FrontendKey) -> bool {
        self.frontends.entries().contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = FrontendKey> {
        self.frontends.entries().keys().copied()
    }

    pub fn get(&self, key: &FrontendKey) -> Option<Target> {
        let frontend = self.frontends.entries().get(key)?;
        let members = |set: BackendSet, role| {
            let list = self.backends.get(set.id);
            list.iter().filter(|&&(own, _)| own == role).map(|&(_, backend)| backend).collect()
        };
        Some(Target {
            inside: members(frontend.inside, member::ACTIVE),
            outside: members(frontend.outside, member::ACTIVE),
            serving: members(frontend.inside, member::RETAINED),
            sources: self.sources.get(frontend.sources),
            affinity_seconds: frontend.affinity_seconds,
            affinity_group: frontend.affinity_group,
            flags: frontend.flags,
        })
    }

    /// Points a frontend at `target`, or removes it. After an error it is as it was. Says whether
    /// anything changed.
    pub fn set(&mut self, key: FrontendKey, target: Option<&Target>) -> Result<bool> {
        let new = target.map(|target| self.write(target)).transpose()?;
        let old = self.frontends.entries().get(&key).copied();
        let has_changed = self.frontends.set(key, new)?;
        if let Some(new) = new {
            self.backends.retain(new.inside.id);
            self.backends.retain(new.outside.id);
            self.sources.retain(new.sources);
        }
        if let Some(old) = old {
            self.backends.release(old.inside.id);
            self.backends.release(old.outside.id);
            self.sources.release(old.sources);
        }
        Ok(has_changed)
    }

    fn write(&mut self, target: &Target) -> Result<Frontend> {
        let mut set = |active: &[Backend]| {
            let retained =
                target.serving.iter().filter(|backend| active.binary_search(backend).is_err());
            let members = active.iter().map(|&backend| (member::ACTIVE, backend));
            let members =
                members.chain(retained.map(|&backend| (member::RETAINED, backend))).collect();
            anyhow::Ok(BackendSet {
                id: self.backends.id_of(&members)?,
                len: active.len().try_into()?,
            })
        };
        Ok(Frontend {
            inside: set(&target.inside)?,
            outside: set(&target.outside)?,
            sources: self.sources.id_of(&target.sources)?,
            affinity_seconds: target.affinity_seconds,
            affinity_group: target.affinity_group,
            flags: target.flags,
        })
    }

    /// Erases the lists that have been unused for a second, which no packet can still be reading.
    pub fn collect(&mut self) {
        self.backends.collect();
        self.sources.collect();
    }
}

/// The maps that hold one kind of list.
trait ListStore {
    type Item: Copy + Ord;

    fn read(&self) -> Result<Vec<(u32, Self::Item)>>;
    fn write(&mut self, id: u32, index: u32, item: Self::Item) -> Result<()>;
    fn erase(&mut self, id: u32, index: u32, item: Self::Item);
}

struct BackendMaps {
    slots: Table<SlotKey, Backend>,
    members: Table<MemberKey, u8>,
}

impl ListStore for BackendMaps {
    /// A value of `members`, and the backend.
    type Item = (u8, Backend);

    fn read(&self) -> Result<Vec<(u32, Self::Item)>> {
        let item = |(SlotKey { set, .. }, backend)| {
            (set, (self.members.get(MemberKey { set, backend }).unwrap_or(member::ACTIVE), backend))
        };
        Ok(self.slots.entries()?.into_iter().map(item).collect())
    }

    fn write(&mut self, set: u32, index: u32, (role, backend): Self::Item) -> Result<()> {
        // A list is read back from its slots, so the slot comes last.
        self.members
            .put(MemberKey { set, backend }, role)
            .and_then(|()| self.slots.put(SlotKey { set, index }, backend))
            .context("the map of backends is full")
    }

    fn erase(&mut self, set: u32, index: u32, (_, backend): Self::Item) {
        self.slots.delete(SlotKey { set, index });
        self.members.delete(MemberKey { set, backend });
    }
}

struct SourceMap(Trie<ClientKey, u8>);

impl ListStore for SourceMap {
    type Item = IpNet;

    fn read(&self) -> Result<Vec<(u32, IpNet)>> {
        let item = |(client, bits): (ClientKey, u32)| {
            Ok((client.group, IpNet::new(client.address, bits.saturating_sub(32).try_into()?)?))
        };
        self.0.entries()?.into_keys().map(item).collect()
    }

    fn write(&mut self, id: u32, _: u32, range: IpNet) -> Result<()> {
        self.0.put(group_key(id, range), 1).context("the map of source ranges is full")
    }

    fn erase(&mut self, id: u32, _: u32, range: IpNet) {
        self.0.delete(group_key(id, range));
    }
}

type List<S> = Arc<[<S as ListStore>::Item]>;

/// Numbered lists with a count of their users. The empty list is number 0, and is not stored.
struct Lists<S: ListStore> {
    store: S,
    by_id: BTreeMap<u32, (List<S>, u32)>,
    /// The lists that are whole, and so may get another user.
    by_items: BTreeMap<Arc<[S::Item]>, u32>,
    /// When each list without a user lost its last.
    unused: BTreeMap<u32, u64>,
    last_id: u32,
}

impl<S: ListStore> Lists<S> {
    fn open(store: S) -> Result<Self> {
        let mut lists = BTreeMap::<u32, Vec<S::Item>>::new();
        for (id, item) in store.read()? {
            lists.entry(id).or_default().push(item);
        }
        Ok(Self {
            store,
            last_id: lists.keys().copied().max().unwrap_or(0),
            unused: lists.keys().map(|&id| (id, clock::millis())).collect(),
            by_id: lists.into_iter().map(|(id, items)| (id, (items.into(), 0))).collect(),
            by_items: BTreeMap::new(),
        })
    }

    fn get(&self, id: u32) -> Arc<[S::Item]> {
        self.by_id.get(&id).map(|(items, _)| Arc::clone(items)).unwrap_or_default()
    }

    /// Finds or writes the list. It is collected again unless it is then retained.
    fn id_of(&mut self, items: &Arc<[S::Item]>) -> Result<u32> {
        if items.is_empty() {
            return Ok(0);
        }
        if let Some(&id) = self.by_items.get(items) {
            return Ok(id);
        }
        self.last_id += 1;
        let id = self.last_id;
        if let Err(error) =
            (0..).zip(items.iter()).try_for_each(|(index, &item)| self.store.write(id, index, item))
        {
            self.erase(id, items);
            return Err(error);
        }
        self.by_id.insert(id, (Arc::clone(items), 0));
        self.by_items.insert(Arc::clone(items), id);
        self.unused.insert(id, clock::millis());
        Ok(id)
    }

    fn retain(&mut self, id: u32) {
        if let Some((items, users)) = self.by_id.get_mut(&id) {
            *users += 1;
            if self.unused.remove(&id).is_some() {
                self.by_items.insert(Arc::clone(items), id);
            }
        }
    }

    fn release(&mut self, id: u32) {
        if let Some((_, users)) = self.by_id.get_mut(&id) {
            *users -= 1;
            if *users == 0 {
                self.unused.insert(id, clock::millis());
            }
        }
    }

    fn collect(&mut self) {
        let now = clock::millis();
        let due: Vec<_> = self.unused.extract_if(.., |_, since| *since + 1000 <= now).collect();
        for (id, _) in due {
            let Some((items, _)) = self.by_id.remove(&id) else { continue };
            if self.by_items.get(&items) == Some(&id) {
                self.by_items.remove(&items);
            }
            self.erase(id, &items);
        }
    }

    /// From the end, so that a crash leaves a list without gaps.
    fn erase(&mut self, id: u32, items: &[S::Item]) {
        let length = u32::try_from(items.len()).unwrap_or(u32::MAX);
        for (index, &item) in (0..length).zip(items).rev() {
            self.store.erase(id, index, item);
        }
    }
}
