//! The rules of other nodes' pods, by which this node judges the *remote end* of a connection.

mod accounts;
mod local_peer;
mod placements;
mod sets;
mod transit;

use std::{collections::BTreeSet, mem, net::IpAddr};

use podlane_abi::{Note, RemoteGeneration, TransitGeneration};

pub use self::accounts::{MAX_REMOTE_ENTRIES, MAX_REMOTE_NAMESPACE_ENTRIES};
use self::{placements::Placements, transit::Transit};
use crate::{
    cause::Cause,
    facts::Facts,
    objects::Name,
    program::Sets,
    tables::{Edit, peer_edit},
};

/// After so many collections, the rules that did not fit get another try.
const RETRY_EVERY: u64 = 60;

#[derive(Default)]
pub struct RemoteEnds {
    /// Absent until the first update.
    placements: Option<Placements>,
    /// Absent while no remote pod has a cluster-wide egress rule that denies.
    transit: Option<Transit>,
    is_retry_due: bool,
    collections: u64,
}

#[derive(Default)]
pub struct RemoteUpdate {
    pub edits: Vec<Edit>,
    /// What the new sets can deny a connection for.
    pub causes: Vec<Cause>,
    /// It takes a new generation of the node's own rules, with new notes, to put it in force.
    pub has_new_notes: bool,
}

impl RemoteEnds {
    /// Whether no remote pod has any rule.
    pub fn is_empty(&self) -> bool {
        self.placements.as_ref().is_none_or(Placements::is_empty)
    }

    /// The notes by which a generation of the node's own rules names these, with their values.
    pub fn notes(&self) -> impl Iterator<Item = (Note, u32)> {
        let remote = self.placements.iter().map(|it| (Note::RemoteGeneration, it.generation.0));
        remote.chain(self.transit.iter().map(|it| (Note::TransitGeneration, it.generation.0)))
    }

    /// All that these rules can deny a connection for. Some may come twice.
    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        let of_transit = self.transit.iter().flat_map(Transit::causes);
        self.placements.iter().flat_map(Placements::causes).chain(of_transit)
    }

    /// The namespaces whose rules do not fit. `None` stands for the cluster-wide policies.
    pub fn closed(&self) -> BTreeSet<Option<&str>> {
        let of_transit = self.transit.iter().filter(|transit| transit.is_closed).map(|_| None);
        self.placements.iter().flat_map(Placements::closed).chain(of_transit).collect()
    }

    pub fn collect(&mut self) {
        self.transit.iter_mut().for_each(Transit::collect);
        self.collections += 1;
        if self.collections.is_multiple_of(RETRY_EVERY) {
            self.placements.iter_mut().for_each(Placements::retry_closed);
            self.is_retry_due = self.transit.as_ref().is_some_and(|transit| transit.is_closed);
        }
    }

    /// Looks again at some addresses, and at the pods of some namespaces or, for `None`, of all. The
    /// next generation of the node's own rules will have the number `next_generation`.
    pub fn update(
        &mut self,
        addresses: &BTreeSet<IpAddr>,
        namespaces: BTreeSet<Option<Name>>,
        next_generation: u32,
        facts: &Facts,
    ) -> RemoteUpdate {
        let is_outdated = mem::take(&mut self.is_retry_due) || namespaces.contains(&None);
        let generation = RemoteGeneration::beginning_with(next_generation);
        let placements = self.placements.get_or_insert_with(|| Placements::new(generation));
        let placed = placements.update(addresses, namespaces, facts);
        let mut update =
            RemoteUpdate { edits: placed.edits, causes: placed.causes, has_new_notes: false };
        let is_outdated = is_outdated || placements.is_empty();
        let is_kept = match &mut self.transit {
            Some(transit) => {
                !is_outdated && transit.update(addresses, &placed.moved, placements, facts).is_ok()
            }
            None => {
                placed.moved.iter().all(|&client| Transit::set_of(placements, client).is_none())
            }
        };
        if !is_kept {
            let old = self.transit.take().filter(|old| !is_outdated && !old.is_closed);
            let spare = old.map_or_else(Sets::new, |old| old.sets());
            let generation = TransitGeneration::beginning_with(next_generation);
            self.transit = Transit::build(generation, spare, placements, facts);
            update.causes.extend(self.transit.iter().flat_map(Transit::causes));
            update.has_new_notes = true;
        }
        update.edits.extend(self.transit.iter_mut().flat_map(Transit::take_edits));
        update
    }
}
