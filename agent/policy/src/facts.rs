//! What is known of the cluster, and what has changed since the maps were last brought up to date.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_abi::NameKey;
use serde::{Deserialize, Serialize};

use crate::{
    labels::Labels,
    objects::{LocalPod, Name, RemotePod, SelectableNode},
    pods::Pods,
    policy::{Kind, Policy},
    resolvers::DnsService,
    store::PolicyStore,
};

/// Which pods the policies could select, whatever their labels are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub namespaces: BTreeSet<String>,
    pub is_cluster_wide: bool,
}

impl Reach {
    pub fn includes(&self, namespace: &str) -> bool {
        self.is_cluster_wide || self.namespaces.contains(namespace)
    }

    pub fn is_empty(&self) -> bool {
        !self.is_cluster_wide && self.namespaces.is_empty()
    }
}

/// What rule sets are made for, and so which policies count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Enforcement,
    /// The audited policies count too.
    Audit,
}

/// A setter takes `None` for an object that has gone, and ignores what is no news.
#[derive(Default)]
pub struct Facts {
    /// The secret from which the programs make the digests of names. It must be set before the first update.
    pub name_key: NameKey,
    /// The policies that are enforced.
    pub(crate) policies: PolicyStore,
    pub(crate) audited: PolicyStore,
    revisions: u64,
    dns_services: Vec<DnsService>,
    pub(crate) namespaces: BTreeMap<Name, Labels>,
    pub(crate) pods: Pods,
    pub(crate) is_strict: bool,
    nodes: BTreeMap<Name, SelectableNode>,
    node_addresses: BTreeSet<(IpAddr, Name)>,
    /// The local pods at these addresses may have other rules now, or have gone.
    pub(crate) stale_subjects: BTreeSet<IpAddr>,
    /// The namespaces all of whose pods have to be looked at again. `None` stands for the whole cluster.
    pub(crate) stale_namespaces: BTreeSet<Option<Name>>,
    /// These may be in another class now.
    pub(crate) stale_addresses: BTreeSet<IpAddr>,
    pub(crate) are_namespaces_stale: bool,
    /// Counts the changes of pods, nodes and namespaces.
    pub(crate) peer_changes: u64,
}

/// The changes that turn the objects with the names `old` into `new`.
fn changes<'a, T>(
    old: impl Iterator<Item = &'a Name>,
    new: BTreeMap<Name, T>,
) -> Vec<(Name, Option<T>)> {
    let gone: Vec<_> = old.filter(|name| !new.contains_key(*name)).cloned().collect();
    let present = new.into_iter().map(|(name, object)| (name, Some(object)));
    gone.into_iter().map(|name| (name, None)).chain(present).collect()
}

impl Facts {
    /// In the mode `strict`, a pod that no NetworkPolicy selects is isolated in both directions.
    pub fn set_strict(&mut self, is_strict: bool) {
        if std::mem::replace(&mut self.is_strict, is_strict) != is_strict {
            self.mark_subjects(None);
        }
    }

    pub fn set_policy(&mut self, kind: Kind, name: Name, policy: Option<Policy>) {
        let policy = policy.map(|it| it.with_dns_services(&self.dns_services).unwrap_or(it));
        let (audited, enforced) = match policy {
            Some(policy) if policy.is_audited => (Some(policy), None),
            other => (None, other),
        };
        self.revisions += 1;
        let mut changed = self.audited.set((kind, name.clone()), audited, self.revisions);
        changed.extend(self.policies.set((kind, name), enforced, self.revisions));
        for namespace in changed {
            self.mark_subjects(namespace.as_deref());
        }
    }

    pub fn set_policies(&mut self, kind: Kind, all: BTreeMap<Name, Policy>) {
        let known = self.policies.names(kind).chain(self.audited.names(kind));
        for (name, policy) in changes(known, all) {
            self.set_policy(kind, name, policy);
        }
    }

    pub fn set_dns_services(&mut self, services: Vec<DnsService>) {
        if self.dns_services == services {
            return;
        }
        let all = self.stores(Purpose::Audit).flat_map(PolicyStore::all);
        let changed: Vec<_> = all
            .filter_map(|(key, it)| Some((key.clone(), it.with_dns_services(&services)?)))
            .collect();
        let stand_ins = services.iter().flat_map(|service| {
            service.cluster_ips.iter().filter_map(|&address| Some((address, service.stand_in()?)))
        });
        let addresses = self.pods.set_stand_ins(stand_ins);
        self.mark_peers(addresses);
        self.dns_services = services;
        for ((kind, name), policy) in changed {
            self.set_policy(kind, name, Some(policy));
        }
    }

    /// The policies that count for a purpose.
    pub(crate) fn stores(&self, purpose: Purpose) -> impl Iterator<Item = &PolicyStore> + Clone {
        [&self.policies].into_iter().chain((purpose == Purpose::Audit).then_some(&self.audited))
    }

    /// Whether policies that were dropped at their namespace's limit would fit now. That namespace
    /// stays refused until they are set again, so the caller should list the policies anew.
    pub fn has_room_for_dropped_policies(&self) -> bool {
        self.stores(Purpose::Audit).any(PolicyStore::has_room_for_dropped)
    }

    pub fn set_namespace(&mut self, name: Name, labels: Option<Labels>) {
        if self.namespaces.get(&name) == labels.as_ref() {
            return;
        }
        let members = self.pods.by_namespace.get(&*name).into_iter().flat_map(BTreeMap::keys);
        self.mark_peers(members.copied().collect());
        self.mark_subjects(Some(&name));
        self.are_namespaces_stale = true;
        match labels {
            Some(labels) => self.namespaces.insert(name, labels),
            None => self.namespaces.remove(&name),
        };
    }

    pub fn set_namespaces(&mut self, all: BTreeMap<Name, Labels>) {
        for (name, labels) in changes(self.namespaces.keys(), all) {
            self.set_namespace(name, labels);
        }
    }

    pub fn set_remote_pod(&mut self, name: Name, pod: Option<RemotePod>) {
        let addresses = self.pods.set_remote(name, pod);
        self.mark_peers(addresses);
    }

    pub fn set_remote_pods(&mut self, all: BTreeMap<Name, RemotePod>) {
        for (name, pod) in changes(self.pods.remotes.keys(), all) {
            self.set_remote_pod(name, pod);
        }
    }

    pub fn set_node(&mut self, name: Name, node: Option<SelectableNode>) {
        if self.nodes.get(&name) == node.as_ref() {
            return;
        }
        let mut addresses = self.nodes.remove(&name).map(|old| old.addresses).unwrap_or_default();
        for &address in &addresses {
            self.node_addresses.remove(&(address, name.clone()));
        }
        if let Some(node) = node {
            addresses.extend(&node.addresses);
            self.node_addresses.extend(node.addresses.iter().map(|&own| (own, name.clone())));
            self.nodes.insert(name, node);
        }
        self.mark_peers(addresses);
    }

    pub fn set_nodes(&mut self, all: BTreeMap<Name, SelectableNode>) {
        for (name, node) in changes(self.nodes.keys(), all) {
            self.set_node(name, node);
        }
    }

    pub fn set_local_pods(&mut self, all: BTreeMap<IpAddr, LocalPod>) {
        let addresses = self.pods.set_locals(all);
        self.stale_subjects.extend(&addresses);
        self.mark_peers(addresses);
    }

    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.contains_key(name)
    }

    pub fn reach(&self) -> Reach {
        let stores = || self.stores(Purpose::Audit);
        let namespaces = stores().flat_map(|store| store.by_namespace.keys());
        Reach {
            is_cluster_wide: self.is_strict || stores().any(|store| !store.cluster_wide.is_empty()),
            namespaces: namespaces.map(ToString::to_string).collect(),
        }
    }

    /// The name under which the pod of another node that has an address was set.
    pub fn remote_pod_at(&self, address: IpAddr) -> Option<&Name> {
        self.pods.remote_name_at(address)
    }

    pub(crate) fn node_at(&self, address: IpAddr) -> Option<&SelectableNode> {
        let (found, name) = self.node_addresses.range((address, Name::default())..).next()?;
        (*found == address).then(|| &self.nodes[name])
    }

    pub(crate) fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.node_addresses.iter().map(|(address, _)| *address)
    }

    /// Notes that the pods of one namespace, or of all, may have other rules.
    fn mark_subjects(&mut self, namespace: Option<&str>) {
        self.stale_namespaces.insert(namespace.map(Name::from));
        let locals = self.pods.locals.iter();
        let inside =
            locals.filter(|(_, local)| namespace.is_none_or(|name| *local.pod.namespace == *name));
        self.stale_subjects.extend(inside.map(|(address, _)| address));
    }

    fn mark_peers(&mut self, addresses: Vec<IpAddr>) {
        self.peer_changes += u64::from(!addresses.is_empty());
        self.stale_addresses.extend(addresses);
    }
}
