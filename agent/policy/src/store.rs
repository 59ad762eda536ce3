//! The policies of the cluster, by namespace, within each namespace's limit.

use std::{cmp::Ordering, collections::BTreeMap, ops::Deref, sync::Arc};

use crate::{
    budget::MAX_NAMESPACE_ITEMS,
    objects::Name,
    policy::{Identity, Kind, Policy},
};

type Key = (Kind, Name);

/// One state of a policy. No other has the same number, so only the numbers are compared.
#[derive(Clone)]
pub struct Revision {
    pub number: u64,
    pub policy: Arc<Policy>,
}

impl Deref for Revision {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl PartialEq for Revision {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Revision {}

impl PartialOrd for Revision {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Revision {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number.cmp(&other.number)
    }
}

#[derive(Default)]
pub struct NamespacePolicies {
    pub kept: BTreeMap<Key, Revision>,
    /// The policies that came when there was no room, and their items. While there is one, nothing
    /// says which pods it selects, so every pod of the namespace is isolated.
    pub dropped: BTreeMap<Key, (Identity, usize)>,
    kept_items: usize,
    dropped_items: usize,
}

impl NamespacePolicies {
    pub fn items(&self) -> usize {
        self.kept_items + self.dropped_items
    }
}

#[derive(Default)]
pub struct PolicyStore {
    pub cluster_wide: BTreeMap<Key, Revision>,
    pub by_namespace: BTreeMap<Name, NamespacePolicies>,
    /// The namespace of each policy that has one.
    namespaces: BTreeMap<Key, Name>,
    /// How many policies depend on the labels of namespaces.
    label_readers: usize,
    /// How many select nodes, which only a cluster-wide one can.
    node_readers: usize,
}

impl PolicyStore {
    pub fn names(&self, kind: Kind) -> impl Iterator<Item = &Name> {
        let keys = self.cluster_wide.keys().chain(self.namespaces.keys());
        keys.filter(move |key| key.0 == kind).map(|key| &key.1)
    }

    /// Every policy that is kept.
    pub fn all(&self) -> impl Iterator<Item = (&Key, &Revision)> {
        self.cluster_wide.iter().chain(self.by_namespace.values().flat_map(|own| &own.kept))
    }

    pub fn has_dropped(&self, namespace: &str) -> bool {
        self.by_namespace.get(namespace).is_some_and(|own| !own.dropped.is_empty())
    }

    pub fn depends_on_namespace_labels(&self) -> bool {
        self.label_readers > 0
    }

    pub fn selects_nodes(&self) -> bool {
        self.node_readers > 0
    }

    /// Whether a namespace is within its limit again, and still lacks a policy that was dropped.
    pub fn has_room_for_dropped(&self) -> bool {
        let mut all = self.by_namespace.values();
        all.any(|policies| !policies.dropped.is_empty() && policies.items() <= MAX_NAMESPACE_ITEMS)
    }

    /// Returns the namespaces whose policies have changed. `None` stands for the whole cluster. `number` is
    /// for the new revision.
    pub fn set(&mut self, key: Key, policy: Option<Policy>, number: u64) -> Vec<Option<Name>> {
        let old = match self.namespaces.get(&key) {
            Some(namespace) => self.by_namespace[namespace].kept.get(&key),
            None => self.cluster_wide.get(&key),
        };
        if old.is_some_and(|old| Some(&**old) == policy.as_ref()) {
            return Vec::new();
        }
        let removed = self.remove(&key);
        removed.into_iter().chain(policy.map(|policy| self.insert(key, policy, number))).collect()
    }

    #[expect(clippy::option_option, reason = "a policy that was there may have no namespace")]
    fn remove(&mut self, key: &Key) -> Option<Option<Name>> {
        let Some(namespace) = self.namespaces.remove(key) else {
            let old = self.cluster_wide.remove(key)?;
            self.label_readers -= usize::from(old.spec.depends_on_namespace_labels());
            self.node_readers -= usize::from(old.spec.selects_nodes());
            return Some(None);
        };
        let policies = self.by_namespace.get_mut(&namespace)?;
        if let Some(old) = policies.kept.remove(key) {
            policies.kept_items -= old.items;
            self.label_readers -= usize::from(old.spec.depends_on_namespace_labels());
        }
        policies.dropped_items -= policies.dropped.remove(key).map_or(0, |(_, items)| items);
        if policies.kept.is_empty() && policies.dropped.is_empty() {
            self.by_namespace.remove(&namespace);
        }
        Some(Some(namespace))
    }

    fn insert(&mut self, key: Key, policy: Policy, number: u64) -> Option<Name> {
        let namespace = policy.identity.namespace.as_deref().map(Name::from);
        let kept = if let Some(namespace) = &namespace {
            self.namespaces.insert(key.clone(), namespace.clone());
            let policies = self.by_namespace.entry(namespace.clone()).or_default();
            if policies.kept_items + policy.items > MAX_NAMESPACE_ITEMS {
                policies.dropped_items += policy.items;
                policies.dropped.insert(key, (policy.identity, policy.items));
                return Some(namespace.clone());
            }
            policies.kept_items += policy.items;
            &mut policies.kept
        } else {
            &mut self.cluster_wide
        };
        self.label_readers += usize::from(policy.spec.depends_on_namespace_labels());
        self.node_readers += usize::from(policy.spec.selects_nodes());
        kept.insert(key, Revision { number, policy: Arc::new(policy) });
        namespace
    }
}
