//! What is known of the cluster, and what has changed since the maps were last brought up to date.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    labels::Labels,
    policy::{Kind, Policy},
};

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

/// What a rule can see of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub namespace: Box<str>,
    pub labels: Labels,
    pub ports: Box<[NamedPort]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: Box<str>,
    pub protocol: u8,
    pub number: u16,
}

/// A pod of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPod {
    pub pod: Pod,
    /// The index of the host's end of its veth.
    pub veth: u32,
}

/// A pod of another node that has an address of its own, and has not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemotePod {
    pub pod: Pod,
    /// One of each family, and one for each further network card.
    pub addresses: Box<[IpAddr]>,
    /// Of two pods that list one address, the later has it.
    pub created: i64,
    /// Its node's agent has published it, and so enforces its rules.
    pub is_published: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}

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

/// One state of a policy. No other has the same number.
#[derive(Clone)]
pub struct Revision {
    pub number: u64,
    pub policy: Arc<Policy>,
}

/// A setter takes `None` for an object that has gone, and ignores what is no news.
#[derive(Default)]
pub struct Facts {
    pub(crate) policies: BTreeMap<(Kind, Name), Revision>,
    pub(crate) namespaces: BTreeMap<Name, Labels>,
    pub(crate) locals: BTreeMap<IpAddr, LocalPod>,
    pub(crate) nodes: BTreeMap<Name, Node>,
    pub(crate) is_strict: bool,
    remotes: BTreeMap<Name, RemotePod>,
    /// The remote pods by their address, the latest last.
    claims: BTreeSet<(IpAddr, i64, Name)>,
    revisions: u64,
    /// The local pods may have other rules now.
    pub(crate) is_plan_stale: bool,
    /// These may be in another class now.
    pub(crate) stale_addresses: BTreeSet<IpAddr>,
    pub(crate) are_namespaces_stale: bool,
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
        self.is_plan_stale |= std::mem::replace(&mut self.is_strict, is_strict) != is_strict;
    }

    pub fn set_policy(&mut self, kind: Kind, name: Name, policy: Option<Policy>) {
        let key = (kind, name);
        if self.policies.get(&key).map(|old| &*old.policy) == policy.as_ref() {
            return;
        }
        self.revisions += 1;
        self.is_plan_stale = true;
        match policy.map(Arc::new) {
            Some(policy) => self.policies.insert(key, Revision { number: self.revisions, policy }),
            None => self.policies.remove(&key),
        };
    }

    pub fn set_policies(&mut self, kind: Kind, all: BTreeMap<Name, Policy>) {
        let old = self.policies.keys().filter(|key| key.0 == kind).map(|key| &key.1);
        for (name, policy) in changes(old, all) {
            self.set_policy(kind, name, policy);
        }
    }

    pub fn set_namespace(&mut self, name: Name, labels: Option<Labels>) {
        if self.namespaces.get(&name) == labels.as_ref() {
            return;
        }
        let first = Name::from(format!("{name}/"));
        let inside =
            self.remotes.range(first..).take_while(|(_, remote)| *remote.pod.namespace == *name);
        self.stale_addresses.extend(inside.flat_map(|(_, remote)| &remote.addresses));
        for (&address, _) in self.locals.iter().filter(|(_, local)| *local.pod.namespace == *name) {
            self.stale_addresses.insert(address);
            self.is_plan_stale = true;
        }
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
        if self.remotes.get(&name) == pod.as_ref() {
            return;
        }
        if let Some(old) = self.remotes.remove(&name) {
            for &address in &old.addresses {
                self.claims.remove(&(address, old.created, name.clone()));
                self.stale_addresses.insert(address);
            }
        }
        if let Some(new) = pod {
            for &address in &new.addresses {
                self.claims.insert((address, new.created, name.clone()));
                self.stale_addresses.insert(address);
            }
            self.remotes.insert(name, new);
        }
    }

    pub fn set_remote_pods(&mut self, all: BTreeMap<Name, RemotePod>) {
        for (name, pod) in changes(self.remotes.keys(), all) {
            self.set_remote_pod(name, pod);
        }
    }

    pub fn set_node(&mut self, name: Name, node: Option<Node>) {
        if self.nodes.get(&name) == node.as_ref() {
            return;
        }
        let old = self.nodes.remove(&name);
        self.stale_addresses.extend(old.iter().chain(&node).flat_map(|node| &node.addresses));
        self.nodes.extend(node.map(|node| (name, node)));
    }

    pub fn set_nodes(&mut self, all: BTreeMap<Name, Node>) {
        for (name, node) in changes(self.nodes.keys(), all) {
            self.set_node(name, node);
        }
    }

    pub fn set_local_pods(&mut self, all: BTreeMap<IpAddr, LocalPod>) {
        for address in self.locals.keys().chain(all.keys()) {
            if self.locals.get(address) != all.get(address) {
                self.stale_addresses.insert(*address);
                self.is_plan_stale = true;
            }
        }
        self.locals = all;
    }

    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.contains_key(name)
    }

    pub fn reach(&self) -> Reach {
        let namespaces = self.policies.values().map(|revision| &revision.policy.identity.namespace);
        Reach {
            is_cluster_wide: self.is_strict || namespaces.clone().any(Option::is_none),
            namespaces: namespaces.flatten().cloned().collect(),
        }
    }

    /// The pod that has an address. What this node has given out counts before any other's word.
    pub(crate) fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.locals.get(&address).map(|local| &local.pod).or_else(|| {
            let (claimed, _, name) =
                self.claims.range(..(address, i64::MAX, Name::default())).next_back()?;
            (*claimed == address).then(|| &self.remotes[name].pod)
        })
    }

    /// Every address of a pod or a node. Some may come twice.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let of_nodes = self.nodes.values().flat_map(|node| &node.addresses);
        self.claims.iter().map(|claim| &claim.0).chain(self.locals.keys()).chain(of_nodes).copied()
    }
}
