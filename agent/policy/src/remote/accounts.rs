//! What the rules of each namespace's remote pods cost this node, and whose are left out for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{
    budget::{Meter, NAMESPACE_BUDGET, NODE_BUDGET, Usage},
    objects::Name,
};

/// The most entries that the sets of one namespace's remote pods may have.
pub const MAX_REMOTE_NAMESPACE_ENTRIES: usize = 25_000;
/// The most entries that the rules of all remote pods may take. While an agent replaces them, the maps hold twice as many.
pub const MAX_REMOTE_ENTRIES: usize = 200_000;
/// In the middle of an update, old and new sets together may have so many times as much.
const TRANSITION: usize = 2;
/// How many times one update may try a policy of a namespace on its pods.
const MAX_SELECTIONS: usize = 10_000_000;

/// The namespace that pays for a set. `None` stands for the cluster-wide policies.
pub type Owner = Option<Name>;

#[derive(Default)]
pub struct Accounts {
    entries: HashMap<Owner, usize>,
    total: usize,
    /// The owners whose sets deny everything.
    closed: BTreeMap<Owner, Closure>,
    /// Those of them whose pods still have their old sets.
    newly_closed: BTreeSet<Owner>,
    /// The work and the selections of the update that is under way.
    meters: HashMap<Owner, Meter>,
    selections: HashMap<Name, usize>,
    is_settled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Closure {
    /// The pods that its policies select are closed.
    OfSelectedPods,
    /// It costs too much to find out which those are.
    OfAllPods,
}

impl Accounts {
    pub fn begin_update(&mut self) {
        (self.meters, self.selections, self.is_settled) = Default::default();
    }

    pub fn closure(&self, owner: &Owner) -> Option<Closure> {
        self.closed.get(owner).copied()
    }

    pub fn closed(&self) -> impl Iterator<Item = &Owner> {
        self.closed.keys()
    }

    pub fn reopen(&mut self, owner: &Owner) {
        self.closed.remove(owner);
    }

    pub fn close(&mut self, owner: &Owner, closure: Closure) {
        if self.closure(owner) < Some(closure) {
            self.closed.insert(owner.clone(), closure);
            self.newly_closed.insert(owner.clone());
        }
    }

    pub fn meter(&mut self, owner: &Owner) -> &mut Meter {
        let work = if owner.is_some() { NAMESPACE_BUDGET.work } else { NODE_BUDGET.work };
        let limit = Usage { entries: usize::MAX, classes: usize::MAX, work };
        self.meters.entry(owner.clone()).or_insert_with(|| Meter::new(limit))
    }

    /// Counts that so many policies of a namespace are tried on one of its pods.
    pub fn select(&mut self, namespace: &Name, policies: usize) {
        let count = self.selections.entry(namespace.clone()).or_default();
        *count += policies;
        if *count > MAX_SELECTIONS {
            self.close(&Some(namespace.clone()), Closure::OfAllPods);
        }
    }

    pub fn charge(&mut self, owner: &Owner, entries: usize) {
        let used = self.entries.entry(owner.clone()).or_default();
        (*used, self.total) = (*used + entries, self.total + entries);
        if owner.is_some() && *used > TRANSITION * MAX_REMOTE_NAMESPACE_ENTRIES {
            self.close(owner, Closure::OfSelectedPods);
        }
    }

    pub fn refund(&mut self, owner: &Owner, entries: usize) {
        self.total -= entries;
        if let Some(used) = self.entries.get_mut(owner) {
            *used -= entries;
            if *used == 0 {
                self.entries.remove(owner);
            }
        }
    }

    /// Closes the namespaces that this update has left with too many entries.
    pub fn settle(&mut self) {
        let is_over = |owner: &&Owner| {
            owner.is_some() && self.entries.get(*owner) > Some(&MAX_REMOTE_NAMESPACE_ENTRIES)
        };
        for owner in self.meters.keys().filter(is_over).cloned().collect::<Vec<_>>() {
            self.close(&owner, Closure::OfSelectedPods);
        }
        self.is_settled = true;
    }

    /// An owner whose pods must be given closed sets now. If all owners together have too many
    /// entries, that is the one with the most.
    pub fn next_to_close(&mut self) -> Option<Owner> {
        let limit = MAX_REMOTE_ENTRIES * if self.is_settled { 1 } else { TRANSITION };
        if self.newly_closed.is_empty() && self.total > limit {
            let open = self.entries.iter().filter(|(owner, _)| !self.closed.contains_key(owner));
            let (largest, _) = open.max_by_key(|&(owner, used)| (used, owner))?;
            self.close(&largest.clone(), Closure::OfSelectedPods);
        }
        self.newly_closed.pop_first()
    }
}
