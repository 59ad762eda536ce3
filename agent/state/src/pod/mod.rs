//! The pods on this node and their network interfaces, wherever their addresses come from.

mod addresses;
mod carrier;
mod label;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, Ipv4Addr},
};

pub use addresses::{AddressOrigin, Addresses, egress_range};
pub use carrier::{Branch, CARD_INTERFACE, Carrier};
use ipnet::IpNet;
pub use label::{Label, link_name};
use podlane_cni_types::protocol::{Attachment, HostPort, PodName};
use podlane_ipam::{Key, Mac, Millis};
use serde::{Deserialize, Serialize};

/// One sandbox of a pod, or a container outside Kubernetes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub container_id: String,
    /// Absent outside Kubernetes.
    pub name: Option<PodName>,
    pub interfaces: Vec<Interface>,
}

impl fmt::Display for Pod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => name.fmt(formatter),
            None => self.container_id.fmt(formatter),
        }
    }
}

/// What one CNI ADD has given a pod. The ledger stores it, so its fields' names are part of that format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub key: Key,
    pub addresses: Addresses,
    /// When it got its addresses.
    pub since: Millis,
    pub veth: Veth,
    pub carrier: Carrier,
}

/// How an interface is connected to the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Veth {
    /// The name of the host's end.
    pub link: String,
    pub host_ports: Vec<HostPort>,
    /// It has a bandwidth limit.
    pub shaped: bool,
    /// The MAC of a pod that aws-node set up. podlane derives the others' from their address.
    pub inherited_mac: Option<Mac>,
    pub exceptions: Exceptions,
    pub egress_link: Option<EgressLink>,
}

/// The second veth on which aws-node has put a pod's egress address. podlane needs none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EgressLink {
    /// The name of the host's end.
    pub link: String,
    /// The MAC of the pod's.
    pub mac: Mac,
}

/// What the settings and the pod's annotation say about its packets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exceptions {
    /// All its packets cross the kernel's network stack, and none takes the fast path.
    pub takes_stack: bool,
    /// The ranges that it may send from, besides its own address.
    pub sources: Vec<IpNet>,
}

impl Interface {
    /// The host's end of the veth that carries one of its addresses, and the MAC of the pod's end if
    /// aws-node has made it.
    pub fn link_of(&self, address: IpAddr) -> (&str, Option<Mac>) {
        match &self.veth.egress_link {
            Some(EgressLink { link, mac }) if address != self.addresses.first => (link, Some(*mac)),
            _ => (&self.veth.link, self.veth.inherited_mac),
        }
    }

    /// Its address, if that is from the pool of the default network card.
    pub fn of_pool(&self) -> Option<Ipv4Addr> {
        self.addresses.ipv4().filter(|_| self.carrier.is_shared())
    }

    pub fn is_inherited(&self) -> bool {
        self.veth.inherited_mac.is_some()
    }
}

pub fn key(attachment: &Attachment) -> Key {
    Key::new(&attachment.container_id, &attachment.ifname)
}

/// Every pod that has an interface, by the id of its container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pods(BTreeMap<String, Pod>);

impl Pods {
    pub fn interfaces(&self) -> impl Iterator<Item = (&Pod, &Interface)> + Clone {
        self.0.values().flat_map(|pod| pod.interfaces.iter().map(move |interface| (pod, interface)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.interfaces().flat_map(|(_, interface)| interface.addresses.all())
    }

    pub fn branches(&self) -> impl Iterator<Item = (&Interface, &Branch)> {
        self.interfaces()
            .filter_map(|(_, interface)| Some((interface, interface.carrier.branch()?)))
    }

    /// The other interfaces of `key`'s container.
    pub fn beside<'a>(&'a self, key: &'a Key) -> impl Iterator<Item = &'a Interface> + Clone {
        let all = self.0.get(&key.container_id).into_iter().flat_map(|pod| &pod.interfaces);
        all.filter(move |interface| interface.key != *key)
    }

    /// The interfaces on further network cards that came with `key`'s ADD, and go with its DEL.
    pub fn companions(&self, key: &Key) -> Vec<Key> {
        let others = self.beside(key);
        let is_last = others.clone().all(|other| other.carrier.card().is_some())
            && !key.interface.starts_with(CARD_INTERFACE);
        others.filter(|_| is_last).map(|other| other.key.clone()).collect()
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses().any(|taken| taken == address)
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&Interface) -> bool) {
        self.0.values_mut().for_each(|pod| pod.interfaces.retain(&is_wanted));
        self.0.retain(|_, pod| !pod.interfaces.is_empty());
    }

    pub fn names(&self) -> BTreeSet<&PodName> {
        self.0.values().filter_map(|pod| pod.name.as_ref()).collect()
    }

    pub fn get(&self, key: &Key) -> Option<(&Pod, &Interface)> {
        let pod = self.0.get(&key.container_id)?;
        Some((pod, pod.interfaces.iter().find(|interface| interface.key == *key)?))
    }

    /// Adds an interface, unless its key has one with the same addresses already.
    pub fn insert(&mut self, name: Option<PodName>, interface: Interface) {
        if self.get(&interface.key).is_some_and(|(_, old)| old.addresses == interface.addresses) {
            return;
        }
        self.remove(&interface.key);
        let container_id = interface.key.container_id.clone();
        let pod = self.0.entry(container_id.clone());
        pod.or_insert(Pod { container_id, name, interfaces: Vec::new() })
            .interfaces
            .push(interface);
    }

    /// Gives each pod the exceptions that `decide` has for it, if that knows any. Returns whether
    /// that changed something.
    pub fn update_exceptions(&mut self, decide: impl Fn(&PodName) -> Option<Exceptions>) -> bool {
        let mut has_changed = false;
        for pod in self.0.values_mut() {
            let Some(wanted) = pod.name.as_ref().and_then(&decide) else { continue };
            for interface in &mut pod.interfaces {
                has_changed |= interface.veth.exceptions != wanted;
                interface.veth.exceptions.clone_from(&wanted);
            }
        }
        has_changed
    }

    pub fn remove(&mut self, key: &Key) -> Option<Interface> {
        let interfaces = &mut self.0.get_mut(&key.container_id)?.interfaces;
        let removed = interfaces.extract_if(.., |interface| interface.key == *key).next();
        if interfaces.is_empty() {
            self.0.remove(&key.container_id);
        }
        removed
    }
}
