//! The rule sets of a remote generation, its classes of local pods, and the entries where the two meet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    ops::Range,
    sync::Arc,
};

use podlane_abi::{ANY_CLASS, RemoteSets, RuleKey, Ruling};

use super::{
    accounts::{Accounts, Closure, Owner},
    local_peer::{Clue, LocalPeer, clues_of_set},
};
use crate::{
    budget::{Exceeded, Meter},
    cause::Cause,
    plan::{Enforcement, SetKey},
    rule_set::{Entry, RuleSet},
    tables::Edit,
};

/// The first of each range is never given out. It has no entry, and so denies everything.
const CLUSTER_WIDE_NUMBERS: Range<u32> = 1..RemoteSets::FIRST_NAMESPACED;
const NAMESPACED_NUMBERS: Range<u32> = RemoteSets::FIRST_NAMESPACED..RemoteSets::END;
/// So many clues or policies of a set take as much memory as one entry.
const ITEMS_PER_ENTRY: usize = 4;
/// How many entries it counts as that a namespace takes one of the few numbers of cluster-wide sets.
const ENTRIES_PER_NUMBER: usize = 16;

struct Set {
    key: Arc<SetKey>,
    owner: Owner,
    /// How many addresses have it.
    users: usize,
    /// How many entries it counts as besides those that it has.
    overhead: usize,
    /// Each with its class.
    entries: Vec<(u32, Entry)>,
}

struct Class {
    peer: LocalPeer,
    /// The peer of the class that it falls back on.
    fallback: LocalPeer,
}

#[derive(Default)]
pub struct RemoteSetTable {
    pub accounts: Accounts,
    /// What the sets that have been made since this was last emptied can deny a connection for.
    pub new_causes: Vec<Cause>,
    sets: HashMap<u32, Set>,
    numbers: BTreeMap<(Owner, Arc<SetKey>), u32>,
    /// The last numbers that were given to a cluster-wide set and to another.
    last_numbers: [u32; 2],
    classes: BTreeMap<u32, Class>,
    sets_by_clue: BTreeSet<(Clue, u32)>,
    classes_by_clue: BTreeSet<(Clue, u32)>,
    /// The entries that are yet to be written. Their keys lack the generation.
    unwritten: BTreeMap<(RuleKey, u32), Ruling>,
    /// The entries that the next update deletes, when no packet can be on its way to them any more.
    retired: Vec<(RuleKey, u32)>,
    retired_numbers: BTreeSet<u32>,
}

fn entry_key(set: u32, class: u32, (first, open_bits): (u32, u32)) -> (RuleKey, u32) {
    (RuleKey { generation: 0, set, class, service: first.to_be_bytes() }, RuleKey::BITS - open_bits)
}

fn having_any(index: &BTreeSet<(Clue, u32)>, clues: &[Clue]) -> BTreeSet<u32> {
    let with = |&clue: &Clue| index.range((clue, 0)..=(clue, u32::MAX));
    clues.iter().flat_map(with).map(|&(_, number)| number).collect()
}

impl RemoteSetTable {
    pub fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    pub fn key(&self, number: u32) -> Option<&Arc<SetKey>> {
        self.sets.get(&number).map(|set| &set.key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Arc<SetKey>> {
        self.sets.values().map(|set| &set.key)
    }

    /// Returns the deletions that the last update has left.
    pub fn begin_update(&mut self, generation: u32) -> Vec<Edit> {
        self.accounts.begin_update();
        self.retired_numbers.clear();
        let delete = |(key, bits)| Edit::Rule((RuleKey { generation, ..key }, bits), None);
        mem::take(&mut self.retired).into_iter().map(delete).collect()
    }

    pub fn take_unwritten(&mut self, generation: u32) -> impl Iterator<Item = Edit> + use<> {
        let write = move |((key, bits), ruling)| {
            Edit::Rule((RuleKey { generation, ..key }, bits), Some(ruling))
        };
        mem::take(&mut self.unwritten).into_iter().map(write)
    }

    /// The number of a set, for one more address. If the set's owner is closed over it, the set may
    /// lack entries, and must be released before they are written.
    pub fn acquire(&mut self, owner: &Owner, key: &Arc<SetKey>) -> u32 {
        let name = (owner.clone(), Arc::clone(key));
        if let Some(&number) = self.numbers.get(&name) {
            self.sets.entry(number).and_modify(|set| set.users += 1);
            return number;
        }
        let is_cluster_wide = !key.cluster_wide.is_empty();
        let number = match self.free_number(is_cluster_wide) {
            Ok(number) => number,
            Err(denying) => return denying,
        };
        let clues =
            if key.enforcement == Enforcement::Closed { Vec::new() } else { clues_of_set(key) };
        let overhead = (clues.len() + key.policies().count()) / ITEMS_PER_ENTRY
            + if is_cluster_wide && owner.is_some() { ENTRIES_PER_NUMBER } else { 0 };
        let (owner, key) = name.clone();
        self.accounts.charge(&owner, overhead);
        self.sets.insert(number, Set { key, owner, users: 1, overhead, entries: Vec::new() });
        self.numbers.insert(name, number);
        self.sets_by_clue.extend(clues.iter().map(|&clue| (clue, number)));
        let classes = having_any(&self.classes_by_clue, &clues);
        self.fill(number, [ANY_CLASS].into_iter().chain(classes));
        number
    }

    pub fn release(&mut self, number: u32) {
        let Some(set) = self.sets.get_mut(&number) else { return };
        set.users -= 1;
        if set.users > 0 {
            return;
        }
        self.retire(number, |_| true);
        let Some(Set { key, owner, overhead, .. }) = self.sets.remove(&number) else { return };
        for clue in clues_of_set(&key) {
            self.sets_by_clue.remove(&(clue, number));
        }
        self.accounts.refund(&owner, overhead);
        self.numbers.remove(&(owner, key));
        self.retired_numbers.insert(number);
    }

    /// Numbers are given out in turn, so that none comes back soon.
    fn free_number(&mut self, is_cluster_wide: bool) -> Result<u32, u32> {
        let range = if is_cluster_wide { CLUSTER_WIDE_NUMBERS } else { NAMESPACED_NUMBERS };
        let last = &mut self.last_numbers[usize::from(!is_cluster_wide)];
        let next = (*last).max(range.start) + 1;
        let is_free = |number: &u32| {
            !self.sets.contains_key(number) && !self.retired_numbers.contains(number)
        };
        *last = (next..range.end).chain(range.start + 1..next).find(is_free).ok_or(range.start)?;
        Ok(*last)
    }

    pub fn peer(&self, class: u32) -> Option<&LocalPeer> {
        self.classes.get(&class).map(|class| &class.peer)
    }

    /// Returns the sets that may have other verdicts for the class, and must be given to [`Self::fill`].
    pub fn add_class(&mut self, class: u32, peer: LocalPeer, fallback: LocalPeer) -> BTreeSet<u32> {
        let clues = peer.clues(&fallback);
        self.classes_by_clue.extend(clues.iter().map(|&clue| (clue, class)));
        self.classes.insert(class, Class { peer, fallback });
        having_any(&self.sets_by_clue, &clues)
    }

    pub fn remove_class(&mut self, class: u32) {
        let Some(Class { peer, fallback }) = self.classes.remove(&class) else { return };
        let clues = peer.clues(&fallback);
        for &clue in &clues {
            self.classes_by_clue.remove(&(clue, class));
        }
        for number in having_any(&self.sets_by_clue, &clues) {
            self.retire(number, |other| other == class);
        }
    }

    /// Works out a set's entries for some classes, as far as its owner's budget goes.
    pub fn fill(&mut self, number: u32, classes: impl IntoIterator<Item = u32>) {
        if self.try_to_fill(number, classes).is_err() {
            self.accounts.close(&self.sets[&number].owner, Closure::OfSelectedPods);
        }
    }

    fn try_to_fill(
        &mut self,
        number: u32,
        classes: impl IntoIterator<Item = u32>,
    ) -> Result<(), Exceeded> {
        let Some(set) = self.sets.get_mut(&number) else { return Ok(()) };
        // A set with no rule of its own has one entry, which no budget can refuse.
        let is_bare =
            set.key.enforcement == Enforcement::Closed || set.key.policies().next().is_none();
        let mut unlimited = Meter::unlimited();
        let meter = if is_bare { &mut unlimited } else { self.accounts.meter(&set.owner) };
        let rules = RuleSet::new(&set.key, meter)?;
        for class in classes {
            if !is_bare && self.accounts.closure(&set.owner).is_some() {
                break;
            }
            let meter = if is_bare { &mut unlimited } else { self.accounts.meter(&set.owner) };
            let entries = if let Some(Class { peer, fallback }) = self.classes.get(&class) {
                peer.entries(fallback, &rules, meter)?
            } else {
                self.new_causes.extend(rules.causes());
                LocalPeer::general_entries(&rules, meter)?
            };
            self.accounts.charge(&set.owner, entries.len());
            let keyed = |&(prefix, ruling): &Entry| (entry_key(number, class, prefix), ruling);
            self.unwritten.extend(entries.iter().map(keyed));
            set.entries.extend(entries.into_iter().map(|entry| (class, entry)));
        }
        set.entries.shrink_to_fit();
        Ok(())
    }

    fn retire(&mut self, number: u32, is_class_gone: impl Fn(u32) -> bool) {
        let Some(set) = self.sets.get_mut(&number) else { return };
        let before = set.entries.len();
        for (class, (prefix, _)) in set.entries.extract_if(.., |(class, _)| is_class_gone(*class)) {
            let key = entry_key(number, class, prefix);
            if self.unwritten.remove(&key).is_none() {
                self.retired.push(key);
            }
        }
        self.accounts.refund(&set.owner, before - set.entries.len());
    }
}
