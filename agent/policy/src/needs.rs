//! What must be known of the cluster to enforce the rules of the node's pods.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use crate::{
    budget::{Meter, NAMESPACE_BUDGET},
    facts::Facts,
    plan::Plan,
    policy::{Direction, Namespaces, Peer, PodSelector, Rule},
    selector::{Selector, SelectorIndex},
};

/// Beyond this many watches, one of all pods costs the API server less.
const MAX_SCOPES: usize = 200;

/// The kinds of object that the rules in force depend on, besides the node's own pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Some policy depends on the labels of namespaces, whether or not it selects a local pod.
    pub namespaces: bool,
    /// Between them, they hold every pod that a rule of a local pod can match, or must not open.
    pub pods: BTreeSet<PodScope>,
    /// The selector of each of those that is [`PodScope::Labelled`].
    pub selectors: BTreeMap<PodScope, Selector>,
    /// Some policy selects nodes. This node may translate a connection of any pod to one of them.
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

/// Gathers what the rules name.
#[derive(Default)]
struct Gathered {
    needs: Needs,
    namespace_selectors: SelectorIndex<()>,
}

impl Needs {
    /// A refused namespace's rules count too, since only their peers can show that they fit again.
    pub(crate) fn of(plans: [&Plan; 2], facts: &Facts) -> Self {
        let (mut gathered, mut seen) = (Gathered::default(), HashSet::new());
        for key in plans.into_iter().flat_map(Plan::sets) {
            for (_, rule) in key.rules().filter(|(_, rule)| seen.insert(Arc::as_ptr(rule))) {
                gathered.add_rule(rule, key.direction);
            }
        }
        gathered.add_selected_namespaces(facts);
        let mut needs = gathered.needs;
        let is_known = |scope: &&PodScope| matches!(scope, PodScope::Namespace(name) if facts.has_namespace(name));
        let is_most = 2 * needs.pods.iter().filter(is_known).count() > facts.namespaces.len();
        if is_most || needs.pods.len() > MAX_SCOPES || needs.pods.contains(&PodScope::All) {
            (needs.pods, needs.selectors) = ([PodScope::All].into(), BTreeMap::new());
        }
        needs
    }
}

impl Gathered {
    fn add_rule(&mut self, rule: &Rule, direction: Direction) {
        if rule.names_ports_of_any_pod(direction) {
            self.needs.pods.insert(PodScope::All);
        }
        for peer in rule.peers() {
            match peer {
                Peer::Pods(selector) => self.add_pods(selector),
                // No name may open a pod, and a node that podlane does not serve publishes none of its own.
                Peer::Domain(_) => self.needs.pods.extend([PodScope::All]),
                Peer::Nodes(_) | Peer::Block { .. } => {}
            }
        }
    }

    fn add_pods(&mut self, PodSelector { namespaces, pods }: &PodSelector) {
        if self.has_all() {
            return;
        }
        let scope = match namespaces {
            Namespaces::Named(name) => PodScope::Namespace(name.clone()),
            Namespaces::Matching(selector) if !selector.is_empty() => {
                return *self.namespace_selectors.entry(selector, || ());
            }
            Namespaces::Matching(_) if pods.is_empty() => PodScope::All,
            Namespaces::Matching(_) => pods.as_query().map_or(PodScope::All, PodScope::Labelled),
        };
        if matches!(scope, PodScope::Labelled(_)) {
            self.needs.selectors.insert(scope.clone(), pods.clone());
        }
        self.needs.pods.insert(scope);
    }

    fn has_all(&self) -> bool {
        self.needs.pods.len() > MAX_SCOPES || self.needs.pods.first() == Some(&PodScope::All)
    }

    /// Selectors that are too costly to try on every namespace get all pods.
    fn add_selected_namespaces(&mut self, facts: &Facts) {
        let mut meter = Meter::new(NAMESPACE_BUDGET);
        for (name, labels) in &facts.namespaces {
            if self.namespace_selectors.is_empty() || self.has_all() {
                return;
            }
            let mut is_selected = false;
            if self.namespace_selectors.find(labels, &mut meter, |()| is_selected = true).is_err() {
                self.needs.pods.insert(PodScope::All);
            }
            self.needs.pods.extend(is_selected.then(|| PodScope::Namespace(name.to_string())));
        }
    }
}
