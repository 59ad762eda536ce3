//! Gives each remote pod its rule sets, and each local pod its class as the peer of those sets.
//!
//! A remote pod has two sets for each direction: one for the cluster-wide policies, which many
//! namespaces share, and one for its namespace's. Nothing is ever built as a whole, so a change costs
//! only the sets that it touches.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    net::IpAddr,
    sync::Arc,
};

use podlane_abi::{Addr, Addr6, Address, IpFamily, RemoteGeneration, RemoteSets};

use super::{
    accounts::{Closure, Owner},
    local_peer::LocalPeer,
    peer_edit,
    sets::RemoteSetTable,
};
use crate::{
    budget::Meter,
    cause::Cause,
    facts::Facts,
    objects::{Name, Pod},
    plan::{PodSets, SetKey},
    rule_set::RuleSet,
    tables::Edit,
};

/// A remote pod's sets for ingress and for egress.
type Placement = [RemoteSets; 2];

pub struct Placements {
    pub generation: RemoteGeneration,
    table: RemoteSetTable,
    by_address: HashMap<IpAddr, Placement>,
    /// The addresses whose placement has changed in this update, with the one that the maps have.
    moved: BTreeMap<IpAddr, Placement>,
    /// The sets that the pods which this update has met would have on their own node.
    selected: HashMap<Arc<Pod>, PodSets>,
    classes: BTreeMap<IpAddr, u32>,
    /// The classes that the maps have. They have none while there is no set.
    written_classes: BTreeMap<IpAddr, u32>,
    last_class: u32,
    stale_owners: BTreeSet<Owner>,
    is_new: bool,
}

/// What one update of [`Placements`] has done.
#[derive(Default)]
pub struct PlacementUpdate {
    pub edits: Vec<Edit>,
    pub causes: Vec<Cause>,
    /// The addresses that have other sets now.
    pub moved: Vec<IpAddr>,
}

/// An egress address never leaves the node, so no remote pod's rule can meet it.
fn is_egress(address: IpAddr) -> bool {
    Addr::of(address).is_some_and(Addr::is_egress)
        || Addr6::of(address).is_some_and(Addr6::is_egress)
}

/// The addresses of the pods whose sets an owner may pay for.
fn addresses_of(owner: &Owner, facts: &Facts) -> Vec<IpAddr> {
    let all = &facts.pods.by_namespace;
    match owner {
        Some(namespace) => {
            all.get(&**namespace).into_iter().flat_map(BTreeMap::keys).copied().collect()
        }
        None => all.values().flat_map(BTreeMap::keys).copied().collect(),
    }
}

impl Placements {
    pub fn new(generation: RemoteGeneration) -> Self {
        Self {
            generation,
            table: RemoteSetTable::default(),
            by_address: HashMap::new(),
            moved: BTreeMap::new(),
            selected: HashMap::new(),
            classes: BTreeMap::new(),
            written_classes: BTreeMap::new(),
            last_class: RemoteGeneration::FIRST_POD_CLASS - 1,
            stale_owners: BTreeSet::new(),
            is_new: true,
        }
    }

    /// Whether no remote pod has any rule.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// All that the sets can deny a connection for. Some may come twice.
    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        let sets =
            self.table.keys().filter_map(|key| RuleSet::new(key, &mut Meter::unlimited()).ok());
        sets.flat_map(|set| set.causes().collect::<Vec<_>>())
    }

    /// The namespaces whose remote pods are closed. `None` stands for the cluster-wide policies.
    pub fn closed(&self) -> impl Iterator<Item = Option<&str>> {
        self.table.accounts.closed().map(Option::as_deref)
    }

    /// The set of a remote pod's cluster-wide egress rules.
    pub fn cluster_egress(&self, address: IpAddr) -> Option<&Arc<SetKey>> {
        self.table.key(self.by_address.get(&address)?[1].cluster_wide())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.by_address.keys().copied()
    }

    /// Gives the owners that were closed another try at the next update.
    pub fn retry_closed(&mut self) {
        self.stale_owners.extend(self.table.accounts.closed().cloned());
    }

    /// Looks again at some addresses, and at the pods of the namespaces whose policies have changed.
    pub fn update(
        &mut self,
        addresses: &BTreeSet<IpAddr>,
        mut owners: BTreeSet<Owner>,
        facts: &Facts,
    ) -> PlacementUpdate {
        let edits = self.table.begin_update(self.generation.0);
        let mut update = PlacementUpdate { edits, ..PlacementUpdate::default() };
        owners.append(&mut self.stale_owners);
        if mem::take(&mut self.is_new) {
            owners.insert(None);
            facts.pods.locals.keys().for_each(|&address| self.follow_local(address, facts));
        }
        // A new class has entries in the old sets before any address leaves those.
        for &address in addresses {
            self.follow_local(address, facts);
        }
        self.settle(facts);
        self.flush(&mut update);

        self.table.accounts.begin_update();
        for owner in &owners {
            self.table.accounts.reopen(owner);
        }
        let of_owners = owners.iter().flat_map(|owner| addresses_of(owner, facts));
        for address in addresses.iter().copied().chain(of_owners).collect::<BTreeSet<_>>() {
            self.place(address, facts);
            self.enforce_budgets(facts);
        }
        self.settle(facts);
        self.flush(&mut update);
        self.selected = HashMap::new();
        update.causes = mem::take(&mut self.table.new_causes);
        update
    }

    /// Gives a local pod a new class if rules could tell it from what it was.
    fn follow_local(&mut self, address: IpAddr, facts: &Facts) {
        let local = facts.pods.locals.get(&address).filter(|_| !is_egress(address));
        let peer = local.map(|local| LocalPeer {
            address: Some(address),
            pod: Some(Arc::clone(&local.pod)),
            namespace_labels: facts.namespaces.get(&*local.pod.namespace).cloned(),
        });
        if self.classes.get(&address).and_then(|&class| self.table.peer(class)) == peer.as_ref() {
            return;
        }
        if let Some(old) = self.classes.remove(&address) {
            self.table.remove_class(old);
        }
        let Some(peer) = peer else { return };
        let family = RemoteGeneration::family_class(IpFamily::of(address));
        let fallback = self.table.peer(family).cloned().unwrap_or_else(|| {
            let first = LocalPeer { address: Some(address), ..LocalPeer::default() };
            self.add_class(family, first.clone(), LocalPeer::default(), facts);
            first
        });
        self.last_class += 1;
        self.classes.insert(address, self.last_class);
        self.add_class(self.last_class, peer, fallback, facts);
    }

    fn add_class(&mut self, class: u32, peer: LocalPeer, fallback: LocalPeer, facts: &Facts) {
        for set in self.table.add_class(class, peer, fallback) {
            self.table.fill(set, [class]);
            self.enforce_budgets(facts);
        }
    }

    fn settle(&mut self, facts: &Facts) {
        self.table.accounts.settle();
        self.enforce_budgets(facts);
    }

    fn enforce_budgets(&mut self, facts: &Facts) {
        while let Some(owner) = self.table.accounts.next_to_close() {
            for address in addresses_of(&owner, facts) {
                self.place(address, facts);
            }
        }
    }

    /// Gives an address the sets of the published pod that has it, or none.
    fn place(&mut self, address: IpAddr, facts: &Facts) {
        let remote = facts.pods.remote_at(address).filter(|remote| remote.is_published);
        let new = match remote.filter(|_| !facts.pods.locals.contains_key(&address)) {
            Some(remote) => self.acquire_sets(&remote.pod, facts),
            None => Placement::default(),
        };
        let old = if new == Placement::default() {
            self.by_address.remove(&address)
        } else {
            self.by_address.insert(address, new)
        };
        let old = old.unwrap_or_default();
        for sets in old {
            self.table.release(sets.cluster_wide());
            self.table.release(sets.namespaced());
        }
        if old != new {
            self.moved.entry(address).or_insert(old);
        }
    }

    fn acquire_sets(&mut self, pod: &Arc<Pod>, facts: &Facts) -> Placement {
        let namespace = Name::from(&*pod.namespace);
        let (owner, accounts) = (Some(namespace.clone()), &mut self.table.accounts);
        let whole = if accounts.closure(&owner) == Some(Closure::OfAllPods) {
            SetKey::of_refused(pod, facts)
        } else {
            let known = self.selected.entry(Arc::clone(pod)).or_insert_with(|| {
                let policies = facts.policies.by_namespace.get(&namespace);
                accounts.select(&namespace, policies.map_or(0, |policies| policies.kept.len()));
                SetKey::of(pod, facts)
            });
            known.clone()
        };
        whole.map(|whole| {
            let parts = whole.map(|whole| whole.split()).unwrap_or_default();
            let [cluster_wide, namespaced] =
                parts.map(|part| part.map_or(0, |part| self.acquire(part, &owner)));
            RemoteSets::new(cluster_wide, namespaced)
        })
    }

    /// A namespace also pays for a cluster-wide set that the names of its pods' ports have made.
    fn acquire(&mut self, key: SetKey, namespace: &Owner) -> u32 {
        let is_shared = key.namespaced.is_empty() && key.ports.is_empty();
        let owner = if is_shared { &None } else { namespace };
        if self.table.accounts.closure(owner).is_some() && key.policies().next().is_some() {
            self.table.acquire(&None, &Arc::new(key.closed()))
        } else {
            self.table.acquire(owner, &Arc::new(key))
        }
    }

    /// Adds the edits so far, in an order in which no packet meets a set or a class without its rules.
    fn flush(&mut self, update: &mut PlacementUpdate) {
        let PlacementUpdate { edits, moved, .. } = update;
        edits.extend(self.table.take_unwritten(self.generation.0));
        let group = self.generation.local_group();
        let classes = if self.is_empty() { BTreeMap::new() } else { self.classes.clone() };
        for (&address, class) in &classes {
            if self.written_classes.remove(&address).as_ref() != Some(class) {
                edits.push(peer_edit(group, address, *class));
            }
        }
        let groups = [self.generation.ingress_group(), self.generation.egress_group()];
        for (address, old) in mem::take(&mut self.moved) {
            let new = self.by_address.get(&address).copied().unwrap_or_default();
            let changed = (0..2).filter(|&direction| old[direction] != new[direction]);
            edits.extend(changed.map(|it| peer_edit(groups[it], address, new[it].0)));
            moved.push(address);
        }
        let gone = mem::replace(&mut self.written_classes, classes).into_keys();
        edits.extend(gone.map(|address| peer_edit(group, address, 0)));
    }
}
