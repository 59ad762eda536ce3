//! This node's pods as the peers of remote pods' rules, and how a rule set finds those that it names.

use std::{
    hash::{BuildHasher, RandomState},
    iter,
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;

use crate::{
    budget::{Exceeded, Meter},
    labels::{Digest, Labels},
    objects::{NamedPort, Pod},
    plan::SetKey,
    policy::{Action, Direction, Namespaces, Peer, PodSelector, Rule},
    rule_set::{self, Entry, RuleSet},
    verdicts,
};

/// What a rule can see of a local pod. Each class of a remote generation has one: a pod's has all
/// fields, an IP family's only the address of its first pod, and the class of all pods none.
#[derive(Clone, Default, PartialEq)]
pub struct LocalPeer {
    pub address: Option<IpAddr>,
    pub pod: Option<Arc<Pod>>,
    pub namespace_labels: Option<Labels>,
}

/// Something that a peer must have for some rule to tell it from the class that it falls back on.
#[derive(Hash)]
enum Feature<'a> {
    IsPod,
    Namespace(&'a str),
    NamespaceLabel(Digest, Digest),
    UnknownNamespace,
    Label(Digest, Digest),
    PortName(&'a str),
    /// The range holds the address of just one of the two.
    Range(IpNet),
}

/// The digest of a feature. A set has to look only at the peers with which it shares one.
pub type Clue = u64;

fn clues(features: &[Feature<'_>]) -> Vec<Clue> {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let mut clues: Vec<_> = features.iter().map(|feature| KEY.hash_one(feature)).collect();
    clues.sort_unstable();
    clues.dedup();
    clues
}

fn selects_every_pod(PodSelector { namespaces, pods }: &PodSelector) -> bool {
    pods.is_empty() && matches!(namespaces, Namespaces::Matching(all) if all.is_empty())
}

pub fn clues_of_set(key: &SetKey) -> Vec<Clue> {
    let mut features = Vec::new();
    for (_, rule) in key.rules() {
        let mut has_unselected_peers = rule.peers.is_none();
        for peer in rule.peers() {
            match peer {
                Peer::Pods(selector) if selects_every_pod(selector) => has_unselected_peers = true,
                Peer::Pods(selector) => add_selector(selector, rule.action, &mut features),
                Peer::Block { range, except } => {
                    has_unselected_peers = true;
                    features.extend(iter::once(range).chain(except).copied().map(Feature::Range));
                }
                Peer::Nodes(_) | Peer::Domain(_) => {}
            }
        }
        if has_unselected_peers && key.direction == Direction::Egress {
            features.extend(rule.port_names().map(Feature::PortName));
        }
    }
    clues(&features)
}

fn add_selector<'a>(selector: &'a PodSelector, action: Action, features: &mut Vec<Feature<'a>>) {
    let namespaces = match &selector.namespaces {
        Namespaces::Named(name) => return features.push(Feature::Namespace(name)),
        Namespaces::Matching(namespaces) => namespaces,
    };
    if let Some((key, values)) = namespaces.required_label() {
        features.extend(values.iter().map(|&value| Feature::NamespaceLabel(key, value)));
        features.extend((action == Action::Deny).then_some(Feature::UnknownNamespace));
    } else if let Some((key, values)) = selector.pods.required_label() {
        features.extend(values.iter().map(|&value| Feature::Label(key, value)));
    } else {
        features.push(Feature::IsPod);
    }
}

impl LocalPeer {
    /// `fallback` is the peer whose verdicts hold wherever this one has none.
    pub fn clues(&self, fallback: &Self) -> Vec<Clue> {
        let mut features = Vec::new();
        for (own, other) in [(self.address, fallback.address), (fallback.address, self.address)] {
            let around = iter::successors(own.map(IpNet::from), IpNet::supernet);
            let apart = around.take_while(|range| other.is_none_or(|it| !range.contains(&it)));
            features.extend(apart.map(Feature::Range));
        }
        if let Some(pod) = &self.pod {
            features.extend([Feature::IsPod, Feature::Namespace(&pod.namespace)]);
            features.extend(pod.labels.iter().map(|(key, value)| Feature::Label(key, value)));
            features.extend(pod.ports.iter().map(|port| Feature::PortName(&port.name)));
            match &self.namespace_labels {
                Some(labels) => features
                    .extend(labels.iter().map(|(key, value)| Feature::NamespaceLabel(key, value))),
                None => features.push(Feature::UnknownNamespace),
            }
        }
        clues(&features)
    }

    /// The entries of a set for this peer, wherever its verdicts differ from those of `fallback`.
    pub fn entries(
        &self,
        fallback: &Self,
        set: &RuleSet,
        meter: &mut Meter,
    ) -> Result<Vec<Entry>, Exceeded> {
        let (own, usual) = (self.matching_steps(set, meter)?, fallback.matching_steps(set, meter)?);
        let names_ports = |&place: &usize| set.steps[place].rule.port_names().next().is_some();
        if own == usual && (set.key.direction == Direction::Ingress || !own.iter().any(names_ports))
        {
            return Ok(Vec::new());
        }
        let own = set.verdicts(own, self.ports(), meter)?;
        let usual = set.verdicts(usual, fallback.ports(), meter)?;
        Ok(rule_set::entries(verdicts::differences(&own, &usual).into_iter()))
    }

    /// The entries of a set that hold for every local pod. They cover every service.
    pub fn general_entries(set: &RuleSet, meter: &mut Meter) -> Result<Vec<Entry>, Exceeded> {
        let steps = Self::default().matching_steps(set, meter)?;
        Ok(rule_set::covering_entries(set.verdicts(steps, &[], meter)?))
    }

    fn ports(&self) -> &[NamedPort] {
        self.pod.as_ref().map_or(&[], |pod| &pod.ports)
    }

    fn matching_steps(&self, set: &RuleSet, meter: &mut Meter) -> Result<Vec<usize>, Exceeded> {
        let mut places = Vec::new();
        for (place, step) in set.steps.iter().enumerate() {
            meter.work(1 + step.rule.peers().map(work_of).sum::<usize>())?;
            places.extend(self.matches(&step.rule).then_some(place));
        }
        Ok(places)
    }

    fn matches(&self, rule: &Rule) -> bool {
        let is_peer = |peer: &Peer| match peer {
            Peer::Pods(selector) if selects_every_pod(selector) => true,
            Peer::Pods(PodSelector { namespaces, pods }) => self.pod.as_ref().is_some_and(|pod| {
                let is_included =
                    namespaces.include(&pod.namespace, self.namespace_labels.as_ref());
                is_included.unwrap_or(rule.action == Action::Deny) && pods.matches(&pod.labels)
            }),
            other => self.address.is_some_and(|address| other.is_block_with(&address)),
        };
        rule.peers.as_ref().is_none_or(|peers| peers.iter().any(is_peer))
    }
}

fn work_of(peer: &Peer) -> usize {
    match peer {
        Peer::Pods(selector) => 1 + selector.items(),
        Peer::Block { except, .. } => 1 + except.len(),
        Peer::Nodes(_) | Peer::Domain(_) => 1,
    }
}
