//! The pods of the cluster, and which of them has each address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    objects::{LocalPod, Name, Pod, RemotePod},
    pool::Pool,
};

#[derive(PartialEq)]
pub struct Local {
    pub pod: Arc<Pod>,
    pub veth: u32,
    pub last_veth: u32,
}

#[derive(PartialEq)]
pub struct Remote {
    pub pod: Arc<Pod>,
    pub addresses: Box<[IpAddr]>,
    pub created: i64,
    pub is_published: bool,
}

/// A remote pod's claim to an address. Of the claims to one address, the greatest holds.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    address: IpAddr,
    created: i64,
    is_published: bool,
    name: Name,
}

impl Remote {
    fn claims(&self, name: &Name) -> impl Iterator<Item = Claim> {
        let Self { created, is_published, .. } = *self;
        let claim = move |&address| Claim { address, created, is_published, name: name.clone() };
        self.addresses.iter().map(claim)
    }
}

/// The pods of one namespace, by the addresses that they have.
pub type Members = BTreeMap<IpAddr, Arc<Pod>>;

/// Pods that rules cannot tell apart, such as those of one ReplicaSet, share one [`Pod`].
#[derive(Default)]
pub struct Pods {
    pub locals: BTreeMap<IpAddr, Local>,
    pub remotes: BTreeMap<Name, Remote>,
    pub by_namespace: BTreeMap<Box<str>, Members>,
    /// What rules see at the ClusterIPs of DNS Services.
    stand_ins: Members,
    claims: BTreeSet<Claim>,
    pool: Pool<Pod>,
}

impl Pods {
    /// The pod that has an address. What this node has given out counts before any other's word.
    pub fn at(&self, address: IpAddr) -> Option<&Arc<Pod>> {
        let local = self.locals.get(&address).map(|local| &local.pod);
        let remote = || self.remote_at(address).map(|remote| &remote.pod);
        local.or_else(|| self.stand_ins.get(&address)).or_else(remote)
    }

    /// The remote pod with the best claim to an address.
    pub fn remote_at(&self, address: IpAddr) -> Option<&Remote> {
        self.remote_name_at(address).map(|name| &self.remotes[name])
    }

    pub fn remote_name_at(&self, address: IpAddr) -> Option<&Name> {
        let bound = Claim { address, created: i64::MAX, is_published: true, name: Name::default() };
        let best = self.claims.range(..bound).next_back()?;
        (best.address == address).then_some(&best.name)
    }

    /// Returns the addresses that the change concerns.
    pub fn set_remote(&mut self, name: Name, pod: Option<RemotePod>) -> Vec<IpAddr> {
        let new = pod.map(|RemotePod { pod, addresses, created, is_published }| Remote {
            pod: self.pool.share(pod),
            addresses,
            created,
            is_published,
        });
        let old = self.remotes.get(&name);
        if old == new.as_ref() {
            return Vec::new();
        }
        let addresses: Vec<_> =
            old.into_iter().chain(&new).flat_map(|remote| &remote.addresses).copied().collect();
        self.reassign(&addresses, |pods| {
            for claim in pods.remotes.remove(&name).iter().flat_map(|old| old.claims(&name)) {
                pods.claims.remove(&claim);
            }
            if let Some(new) = new {
                pods.claims.extend(new.claims(&name));
                pods.remotes.insert(name, new);
            }
        });
        addresses
    }

    /// Returns the addresses that the change concerns.
    pub fn set_locals(&mut self, all: BTreeMap<IpAddr, LocalPod>) -> Vec<IpAddr> {
        let share = |(address, LocalPod { pod, veth, last_veth })| {
            (address, Local { pod: self.pool.share(pod), veth, last_veth })
        };
        let all: BTreeMap<_, _> = all.into_iter().map(share).collect();
        let differs = |address: &IpAddr| self.locals.get(address) != all.get(address);
        let addresses: Vec<_> =
            self.locals.keys().chain(all.keys()).copied().filter(differs).collect();
        self.reassign(&addresses, |pods| pods.locals = all);
        addresses
    }

    /// Returns the addresses that the change concerns.
    pub fn set_stand_ins(&mut self, all: impl Iterator<Item = (IpAddr, Pod)>) -> Vec<IpAddr> {
        let all: Members = all.map(|(address, pod)| (address, self.pool.share(pod))).collect();
        let addresses: Vec<_> = self.stand_ins.keys().chain(all.keys()).copied().collect();
        self.reassign(&addresses, |pods| pods.stand_ins = all);
        addresses
    }

    /// Keeps `by_namespace` right across a change that can give `addresses` to other pods.
    fn reassign(&mut self, addresses: &[IpAddr], change: impl FnOnce(&mut Self)) {
        for address in addresses {
            if let Some(pod) = self.at(*address).cloned()
                && let Some(members) = self.by_namespace.get_mut(&pod.namespace)
                && members.remove(address).is_some()
                && members.is_empty()
            {
                self.by_namespace.remove(&pod.namespace);
            }
        }
        change(self);
        for &address in addresses {
            if let Some(pod) = self.at(address).cloned() {
                self.by_namespace.entry(pod.namespace.clone()).or_default().insert(address, pod);
            }
        }
    }
}
