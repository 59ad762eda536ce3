//! Works out which of the rules' peers an address is.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter,
    net::IpAddr,
};

use ipnet::IpNet;

use crate::{
    facts::{Facts, NamedPort, Pod},
    policy::{Direction, Peer, PodSelector, Rule},
};

/// The number of a peer that some rule lists.
pub type PeerId = usize;

/// All that the rules can see of an address. Addresses with equal signatures form a class.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    pub peers: BTreeSet<PeerId>,
    /// Its pod's ports that some egress rule names.
    pub ports: Vec<NamedPort>,
}

/// The peers of all rules on the node, indexed so that a pod is tried only against those that it has
/// a chance to match.
#[derive(Default)]
pub struct Classifier {
    ids: BTreeMap<Peer, PeerId>,
    peers: Vec<Peer>,
    port_names: BTreeSet<String>,
    /// The pod selectors that require a label, by its key and its value.
    by_label: HashMap<String, HashMap<String, Vec<PeerId>>>,
    other_selectors: Vec<PeerId>,
    /// Which of the other selectors include each namespace that has been met.
    by_namespace: HashMap<Box<str>, Vec<PeerId>>,
    node_selectors: Vec<PeerId>,
    /// Every range that a block names, with the blocks that begin at it.
    ranges: BTreeMap<IpNet, Vec<PeerId>>,
}

impl Classifier {
    /// Takes in a rule's peers, and returns their numbers.
    pub fn learn(&mut self, rule: &Rule, direction: Direction) -> Vec<PeerId> {
        if direction == Direction::Egress {
            self.port_names.extend(rule.port_names().map(str::to_owned));
        }
        rule.peers()
            .map(|peer| self.ids.get(peer).copied().unwrap_or_else(|| self.add(peer)))
            .collect()
    }

    fn add(&mut self, peer: &Peer) -> PeerId {
        let id = self.peers.len();
        match peer {
            Peer::Pods(selector) => match selector.pods.required_label() {
                Some((key, values)) => {
                    let by_value = self.by_label.entry(key.to_owned()).or_default();
                    for value in values {
                        by_value.entry(value.clone()).or_default().push(id);
                    }
                }
                None => self.other_selectors.push(id),
            },
            Peer::Nodes(_) => self.node_selectors.push(id),
            Peer::Block { range, except } => {
                self.ranges.entry(*range).or_default().push(id);
                for &hole in except {
                    self.ranges.entry(hole).or_default();
                }
            }
        }
        self.peers.push(peer.clone());
        self.ids.insert(peer.clone(), id);
        id
    }

    pub fn forget_namespaces(&mut self) {
        self.by_namespace.clear();
    }

    pub fn ranges(&self) -> Vec<IpNet> {
        self.ranges.keys().copied().collect()
    }

    /// The signature of the addresses in `range` that lie in no smaller range, and are nobody's.
    pub fn of_range(&self, range: IpNet) -> Signature {
        let around = iter::successors(Some(range), IpNet::supernet);
        let blocks = around.filter_map(|outer| self.ranges.get(&outer)).flatten().copied();
        let is_excepted = |id: PeerId| matches!(&self.peers[id], Peer::Block { except, .. } if except.iter().any(|hole| hole.contains(&range)));
        Signature { peers: blocks.filter(|&id| !is_excepted(id)).collect(), ports: Vec::new() }
    }

    /// The signature of an address, or `None` if that of the range around it will do.
    pub fn of_address(&mut self, address: IpAddr, facts: &Facts) -> Option<Signature> {
        let mut own = facts.pod_at(address).map(|pod| self.of_pod(pod, facts)).unwrap_or_default();
        if !self.node_selectors.is_empty()
            && let Some(node) = facts.nodes.values().find(|node| node.addresses.contains(&address))
        {
            own.peers.extend(self.node_selectors.iter().filter(|&&id| {
                matches!(&self.peers[id], Peer::Nodes(selector) if selector.matches(&node.labels))
            }));
        }
        if own == Signature::default() && !self.ranges.contains_key(&address.into()) {
            return None;
        }
        own.peers.append(&mut self.of_range(address.into()).peers);
        Some(own)
    }

    fn of_pod(&mut self, pod: &Pod, facts: &Facts) -> Signature {
        let namespace_labels = facts.namespaces.get(&*pod.namespace);
        let selector = |id: PeerId| -> Option<&PodSelector> {
            if let Peer::Pods(selector) = &self.peers[id] { Some(selector) } else { None }
        };
        let is_in_namespace = |&id: &PeerId| {
            selector(id).is_some_and(|selector| {
                selector.namespaces.include(&pod.namespace, namespace_labels)
            })
        };
        let others = self.by_namespace.entry(pod.namespace.clone()).or_insert_with(|| {
            self.other_selectors.iter().copied().filter(is_in_namespace).collect()
        });
        let labelled =
            pod.labels.iter().filter_map(|(key, value)| self.by_label.get(key)?.get(value));
        let candidates =
            labelled.flatten().copied().filter(is_in_namespace).chain(others.iter().copied());
        let is_selected =
            |&id: &PeerId| selector(id).is_some_and(|selector| selector.pods.matches(&pod.labels));
        Signature {
            peers: candidates.filter(is_selected).collect(),
            ports: pod
                .ports
                .iter()
                .filter(|port| self.port_names.contains(&*port.name))
                .cloned()
                .collect(),
        }
    }
}
