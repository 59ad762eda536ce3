//! Which policies apply to each pod of the node, and what must be known to enforce them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    facts::{Facts, NamedPort, Pod, Revision},
    policy::{Direction, Kind, Peer, Policy, Rule},
};

/// The kinds of object that the rules in force depend on, besides the node's own pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub namespaces: bool,
    /// Between them, they hold every pod that a rule of a local pod can match.
    pub pods: BTreeSet<PodScope>,
    pub nodes: bool,
}

/// Some pods that one watch can follow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodScope {
    All,
    Namespace(String),
    /// Those of every namespace that this label selector matches.
    Labelled(String),
}

/// All that a rule set is made from. Pods with equal keys share a set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetKey {
    pub direction: Direction,
    revisions: Vec<u64>,
    /// For ingress, the pod's own ports that some rule names.
    pub ports: Vec<NamedPort>,
    /// What no rule decides is denied.
    pub is_strict: bool,
}

#[derive(Default)]
pub struct Plan {
    /// The policies of each rule set.
    pub sets: BTreeMap<SetKey, Vec<Arc<Policy>>>,
    /// The sets of each local pod, for ingress and for egress.
    pub pods: BTreeMap<IpAddr, [Option<SetKey>; 2]>,
    pub needs: Needs,
}

impl Plan {
    pub fn of(facts: &Facts) -> Self {
        let mut plan = Self::default();
        for (&address, local) in &facts.locals {
            let (pod, labels) = (&local.pod, facts.namespaces.get(&*local.pod.namespace));
            let selects = |revision: &&Revision| {
                let subject = &revision.policy.spec.subject;
                plan.needs.namespaces |= subject.namespaces.depend_on_labels();
                subject.namespaces.include(&pod.namespace, labels)
                    && subject.pods.matches(&pod.labels)
            };
            let selecting: Vec<_> = facts.policies.values().filter(selects).collect();
            let is_strict = facts.is_strict
                && selecting
                    .iter()
                    .all(|revision| revision.policy.identity.kind != Kind::NetworkPolicy);
            let sets = [Direction::Ingress, Direction::Egress]
                .map(|direction| plan.add_set(pod, direction, &selecting, is_strict));
            plan.pods.insert(address, sets);
        }
        plan
    }

    fn add_set(
        &mut self,
        pod: &Pod,
        direction: Direction,
        selecting: &[&Revision],
        is_strict: bool,
    ) -> Option<SetKey> {
        let applying =
            || selecting.iter().filter(|revision| revision.policy.spec.rules(direction).is_some());
        let rules =
            || applying().filter_map(|revision| revision.policy.spec.rules(direction)).flatten();
        let is_named = |port: &&NamedPort| {
            direction == Direction::Ingress
                && rules().flat_map(Rule::port_names).any(|name| *name == *port.name)
        };
        let key = SetKey {
            direction,
            revisions: applying().map(|revision| revision.number).collect(),
            ports: pod.ports.iter().filter(is_named).cloned().collect(),
            is_strict,
        };
        if key.revisions.is_empty() && !is_strict {
            return None;
        }
        if !self.sets.contains_key(&key) {
            rules().for_each(|rule| self.needs.add(rule, direction));
            self.sets.insert(
                key.clone(),
                applying().map(|revision| Arc::clone(&revision.policy)).collect(),
            );
        }
        Some(key)
    }
}

impl Needs {
    fn add(&mut self, rule: &Rule, direction: Direction) {
        let names_ports = direction == Direction::Egress && rule.port_names().next().is_some();
        self.pods.extend(names_ports.then_some(PodScope::All));
        for peer in rule.peers() {
            match peer {
                Peer::Pods(selector) => {
                    self.pods.insert(PodScope::All);
                    self.namespaces |= selector.namespaces.depend_on_labels();
                }
                Peer::Nodes(_) => self.nodes = true,
                Peer::Block { .. } => {}
            }
        }
    }
}
