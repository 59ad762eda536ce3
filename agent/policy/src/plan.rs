//! Which policies apply to each pod of the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    facts::{Facts, Purpose},
    objects::{NamedPort, Pod},
    policy::{Action, Direction, Rule, Tier},
    store::Revision,
};

/// A cluster-wide policy that selects a pod.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Applied {
    pub revision: Revision,
    /// It may select the pod, but the labels of the pod's namespace are not known.
    pub only_denies: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enforcement {
    AsWritten,
    /// The namespace's policies isolate the pod and allow nothing. Cluster-wide ones apply.
    Refused,
    /// The cluster-wide policies do not fit, so everything is denied.
    Closed,
}

/// All that a rule set is made from. Pods with equal keys share a set.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetKey {
    pub direction: Direction,
    pub enforcement: Enforcement,
    /// Both lists are in the order of the policies' kinds and names.
    pub cluster_wide: Vec<Applied>,
    pub namespaced: Vec<Revision>,
    /// For ingress, the pod's own ports that some rule names.
    pub ports: Vec<NamedPort>,
    /// What no rule decides is denied.
    pub is_strict: bool,
}

/// A pod's rule sets for ingress and for egress. A direction that has none allows everything.
pub type PodSets = [Option<Arc<SetKey>>; 2];

impl SetKey {
    /// The sets of any pod, local or not. It looks only at the cluster-wide policies and at those of
    /// the pod's namespace.
    pub fn of(pod: &Pod, facts: &Facts) -> PodSets {
        Self::of_standing(
            pod,
            facts,
            Purpose::Enforcement,
            facts.policies.has_dropped(&pod.namespace),
        )
    }

    /// The sets of a pod whose namespace's policies are not even looked at.
    pub fn of_refused(pod: &Pod, facts: &Facts) -> PodSets {
        Self::of_standing(pod, facts, Purpose::Enforcement, true)
    }

    /// The sets that a pod would have if the audited policies were enforced. A direction in which none of
    /// them applies has no set, since its enforced rules have had their say.
    fn of_audit(pod: &Pod, facts: &Facts) -> PodSets {
        if facts.audited.cluster_wide.is_empty()
            && !facts.audited.by_namespace.contains_key(&*pod.namespace)
        {
            return PodSets::default();
        }
        let has_dropped = facts.audited.has_dropped(&pod.namespace);
        let is_refused = has_dropped || facts.policies.has_dropped(&pod.namespace);
        let differs = |key: &Arc<Self>| has_dropped || key.policies().any(|it| it.is_audited);
        Self::of_standing(pod, facts, Purpose::Audit, is_refused).map(|key| key.filter(differs))
    }

    fn of_standing(pod: &Pod, facts: &Facts, purpose: Purpose, is_refused: bool) -> PodSets {
        let labels = facts.namespaces.get(&*pod.namespace);
        let selects = |revision: &&Revision| revision.spec.subject.pods.matches(&pod.labels);
        let apply = |revision: &Revision| {
            let is_included = revision.spec.subject.namespaces.include(&pod.namespace, labels);
            (is_included != Some(false))
                .then(|| Applied { revision: revision.clone(), only_denies: is_included.is_none() })
        };
        let all = facts.stores(purpose).flat_map(|store| store.cluster_wide.values());
        let mut cluster_wide: Vec<_> = all.filter(selects).filter_map(apply).collect();
        let own = facts.stores(purpose).filter_map(|store| store.by_namespace.get(&*pod.namespace));
        let kept = own.filter(|_| !is_refused).flat_map(|own| own.kept.values());
        let mut namespaced: Vec<_> = kept.filter(selects).collect();
        if purpose == Purpose::Audit {
            cluster_wide.sort_by(|a, b| a.revision.identity.cmp(&b.revision.identity));
            namespaced.sort_by_key(|revision| &revision.identity);
        }
        [Direction::Ingress, Direction::Egress].map(|direction| {
            let applies = |revision: &Revision| revision.spec.rules(direction).is_some();
            let key = Self {
                direction,
                enforcement: if is_refused { Enforcement::Refused } else { Enforcement::AsWritten },
                cluster_wide: cluster_wide
                    .iter()
                    .filter(|it| applies(&it.revision))
                    .cloned()
                    .collect(),
                namespaced: namespaced.iter().copied().filter(|it| applies(it)).cloned().collect(),
                ports: Vec::new(),
                is_strict: facts.is_strict && namespaced.is_empty() && !is_refused,
            };
            (is_refused || key.is_strict || key.policies().next().is_some())
                .then(|| Arc::new(key.with_ports(&pod.ports)))
        })
    }

    fn with_ports(self, ports: &[NamedPort]) -> Self {
        if self.direction == Direction::Egress || ports.is_empty() {
            return self;
        }
        let names: BTreeSet<_> = self.rules().flat_map(|(_, rule)| rule.port_names()).collect();
        let ports = ports.iter().filter(|port| names.contains(&*port.name)).cloned().collect();
        Self { ports, ..self }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Revision> {
        self.cluster_wide.iter().map(|applied| &applied.revision).chain(&self.namespaced)
    }

    /// The rules that apply, each with its policy.
    pub fn rules(&self) -> impl Iterator<Item = (&Revision, &Arc<Rule>)> {
        let cluster_wide = self.cluster_wide.iter().map(|it| (&it.revision, it.only_denies));
        let all = cluster_wide.chain(self.namespaced.iter().map(|revision| (revision, false)));
        all.flat_map(|(revision, only_denies)| {
            let rules = revision.spec.rules(self.direction).into_iter().flatten();
            rules
                .filter(move |rule| !only_denies || rule.action == Action::Deny)
                .map(move |rule| (revision, rule))
        })
    }

    /// The namespace whose policies it has, if it has any.
    pub fn namespace(&self) -> Option<&str> {
        self.namespaced.first()?.identity.namespace.as_deref()
    }

    /// The same rules as two sets, of which the second decides what the first leaves open: the
    /// cluster-wide rules that can apply, and the isolation by the namespace's policies or by `strict`.
    pub fn split(&self) -> [Option<Self>; 2] {
        let is_isolated = self.enforcement == Enforcement::Refused || !self.namespaced.is_empty();
        let can_apply = |it: &&Applied| !is_isolated || it.revision.spec.tier == Tier::Admin;
        let cluster_wide = Self {
            enforcement: Enforcement::AsWritten,
            cluster_wide: self.cluster_wide.iter().filter(can_apply).cloned().collect(),
            namespaced: Vec::new(),
            ports: Vec::new(),
            is_strict: false,
            ..*self
        };
        let isolation = Self {
            cluster_wide: Vec::new(),
            namespaced: self.namespaced.clone(),
            ports: Vec::new(),
            ..*self
        };
        let has_cluster_wide = !cluster_wide.cluster_wide.is_empty();
        [
            has_cluster_wide.then_some(cluster_wide),
            (is_isolated || self.is_strict).then_some(isolation),
        ]
        .map(|part| part.map(|part| part.with_ports(&self.ports)))
    }

    /// A set that denies everything in this one's place. It keeps a policy of each list, for its name.
    pub fn closed(&self) -> Self {
        Self {
            enforcement: Enforcement::Closed,
            cluster_wide: self.cluster_wide.first().cloned().into_iter().collect(),
            namespaced: self.namespaced.first().cloned().into_iter().collect(),
            ports: Vec::new(),
            ..*self
        }
    }

    /// The set that stands in for this one, without its namespace's policies.
    pub fn demoted(&self, enforcement: Enforcement) -> Arc<Self> {
        let key = Self {
            enforcement,
            cluster_wide: self.cluster_wide.clone(),
            namespaced: Vec::new(),
            ports: Vec::new(),
            ..*self
        };
        Arc::new(key.with_ports(&self.ports))
    }
}

/// The sets of each local pod.
pub struct Plan {
    pub purpose: Purpose,
    pub pods: BTreeMap<IpAddr, PodSets>,
}

impl Plan {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, pods: BTreeMap::new() }
    }

    /// Works out again the sets of the local pods at some addresses.
    pub fn update(&mut self, addresses: &BTreeSet<IpAddr>, facts: &Facts) {
        let mut known = self.sets();
        let mut share = |key: Arc<SetKey>| {
            known.get(&key).cloned().unwrap_or_else(|| {
                known.insert(Arc::clone(&key));
                key
            })
        };
        for &address in addresses {
            match facts.pods.locals.get(&address) {
                Some(local) => {
                    let sets = match self.purpose {
                        Purpose::Enforcement => SetKey::of(&local.pod, facts),
                        Purpose::Audit => SetKey::of_audit(&local.pod, facts),
                    };
                    self.pods.insert(address, sets.map(|key| key.map(&mut share)))
                }
                None => self.pods.remove(&address),
            };
        }
    }

    pub fn sets(&self) -> BTreeSet<Arc<SetKey>> {
        self.pods.values().flatten().flatten().cloned().collect()
    }

    /// The same pods, with each set replaced.
    pub fn map(&self, replace: impl Fn(&Arc<SetKey>) -> Arc<SetKey>) -> Self {
        let replace = |sets: &PodSets| sets.each_ref().map(|key| key.as_ref().map(&replace));
        let pods = self.pods.iter().map(|(&address, sets)| (address, replace(sets)));
        Self { purpose: self.purpose, pods: pods.collect() }
    }
}
