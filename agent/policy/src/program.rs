//! One generation of the maps' contents, and keeping it up to date while its rule sets stay the same.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map::Entry},
    mem,
    net::IpAddr,
    sync::Arc,
};

use podlane_abi::{
    ANY_CLASS, IpFamily, NameKey, Note, Ruling, SubjectKey, dns_client_group, remote_pod_group,
    wide::Subject,
};

use crate::{
    budget::{Exceeded, NODE_BUDGET, Resource, Usage},
    classes::{Applicable, Classifier, Matches, Signature},
    facts::Facts,
    objects::Pod,
    plan::{Plan, SetKey},
    rule_set::RuleSet,
    tables::{ESTIMATE, Edit, Tables, peer_edit, set_number},
};

pub type Sets = BTreeSet<Arc<SetKey>>;

pub struct Program {
    /// In the order of their keys. A set's number is its place, counted from 1.
    pub sets: Vec<RuleSet>,
    pub tables: Tables,
    classifier: Classifier,
    subjects: BTreeMap<(IpFamily, u32), Subject>,
    /// The addresses of the pods whose rules have domain names, and the numbers under which their look-ups go.
    dns_clients: BTreeMap<IpAddr, u32>,
    /// The addresses of other nodes' pods, if any set has domain names.
    remote_pods: HashSet<IpAddr>,
}

/// What some rule sets would cost.
pub struct CostEstimate {
    /// If the estimate was stopped, it is what had been counted by then.
    pub usage: Usage,
    /// What stopped the estimate.
    pub exceeded: Option<Resource>,
    /// The entries of the set at each place.
    pub sizes: BTreeMap<usize, usize>,
}

impl CostEstimate {
    pub fn of(sets: &Sets, facts: &Facts, limit: Usage) -> Self {
        let mut program = Program::empty(ESTIMATE, limit);
        let exceeded = program
            .fill(sets, Some(&facts.name_key), facts)
            .err()
            .map(|Exceeded(resource)| resource);
        let tables = program.tables;
        let usage = Usage { classes: tables.classes_by_peers(), ..tables.meter.used };
        Self { usage, exceeded, sizes: tables.sizes }
    }
}

/// Gives addresses their classes, while the facts stay the same.
struct Pass<'a> {
    sets: &'a [RuleSet],
    classifier: &'a Classifier,
    tables: &'a mut Tables,
    facts: &'a Facts,
    classes: HashMap<Matches<'a>, Option<u32>>,
}

impl<'a> Pass<'a> {
    fn place(
        &mut self,
        address: IpAddr,
        pod: Option<(&'a Pod, &Applicable<'_>)>,
    ) -> Result<(), Exceeded> {
        let Self { sets, classifier, tables, facts, classes } = self;
        let class =
            match classes.entry(classifier.matches(address, pod, facts, &mut tables.meter)?) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let signature = classifier.signature(new.key(), &mut tables.meter)?;
                    let class =
                        signature.map(|signature| tables.class_of(signature, classifier, sets));
                    *new.insert(class.transpose()?)
                }
            };
        tables.place(address.into(), class);
        Ok(())
    }

    fn place_any(&mut self, addresses: impl Iterator<Item = IpAddr>) -> Result<(), Exceeded> {
        let (facts, classifier, mut namespaces) = (self.facts, self.classifier, HashMap::new());
        for address in addresses {
            let Some(pod) = facts.pods.at(address) else {
                self.place(address, None)?;
                continue;
            };
            let applicable = match namespaces.entry(&pod.namespace) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(classifier.applicable(
                    &pod.namespace,
                    facts,
                    &mut self.tables.meter,
                )?),
            };
            self.place(address, applicable.as_ref().map(|applicable| (&**pod, applicable)))?;
        }
        Ok(())
    }

    /// Looks only at the pods of the namespaces that some selector includes.
    fn place_all(&mut self) -> Result<(), Exceeded> {
        let (facts, classifier) = (self.facts, self.classifier);
        for range in &classifier.ranges.0 {
            let signature = Signature { peers: range.peers.to_vec(), ports: Vec::new() };
            let class = self.tables.class_of(signature, classifier, self.sets)?;
            self.tables.place(range.addresses, Some(class));
        }
        for namespace in classifier.candidate_namespaces(facts) {
            if let Some(applicable) =
                classifier.applicable(namespace, facts, &mut self.tables.meter)?
            {
                for (&address, pod) in facts.pods.by_namespace.get(namespace).into_iter().flatten()
                {
                    self.place(address, Some((pod, &applicable)))?;
                }
            }
        }
        if classifier.selects_nodes() {
            self.place_any(facts.node_addresses())?;
        }
        Ok(())
    }
}

impl Program {
    /// It succeeds if a [`CostEstimate`] of the same sets within [`NODE_BUDGET`] does.
    pub fn build(generation: u32, plan: &Plan, facts: &Facts) -> Result<Self, Exceeded> {
        let mut program = Self::empty(generation, NODE_BUDGET);
        program.fill(&plan.sets(), Some(&facts.name_key), facts)?;
        program.update_subjects(plan, facts);
        program.update_remote_pods(facts.pods.remotes.values().flat_map(|it| &it.addresses), facts);
        Ok(program)
    }

    /// A program with no subjects, and so no domain names. Its sets have their numbers in the order of `sets`.
    pub fn of_sets(
        generation: u32,
        sets: &Sets,
        limit: Usage,
        facts: &Facts,
    ) -> Result<Self, Exceeded> {
        let mut program = Self::empty(generation, limit);
        program.fill(sets, None, facts).map(|()| program)
    }

    fn empty(generation: u32, limit: Usage) -> Self {
        Self {
            sets: Vec::new(),
            tables: Tables::new(generation, limit),
            classifier: Classifier::default(),
            subjects: BTreeMap::new(),
            dns_clients: BTreeMap::new(),
            remote_pods: HashSet::new(),
        }
    }

    fn fill(
        &mut self,
        keys: &Sets,
        name_key: Option<&NameKey>,
        facts: &Facts,
    ) -> Result<(), Exceeded> {
        for (place, key) in keys.iter().enumerate() {
            let set = RuleSet::new(key, &mut self.tables.meter)?;
            self.tables.add_rules(place, ANY_CLASS, set.general_entries())?;
            if let Some(name_key) = name_key {
                self.tables.add_names(place, &set, name_key)?;
            }
            self.sets.push(set);
        }
        self.classifier = Classifier::new(&self.sets, &mut self.tables.meter)?;
        self.pass(facts).place_all()
    }

    fn pass<'a>(&'a mut self, facts: &'a Facts) -> Pass<'a> {
        let Self { sets, classifier, tables, .. } = self;
        Pass { sets, classifier, tables, facts, classes: HashMap::new() }
    }

    /// Adds `others`, and the notes that say which denials are cluster-wide.
    pub fn add_notes(&mut self, others: impl Iterator<Item = (Note, u32)>) {
        let denials: BTreeSet<_> =
            self.sets.iter().flat_map(RuleSet::cluster_wide_egress_denials).collect();
        let notes =
            denials.into_iter().map(|denial| (Note::IsClusterWide(denial), 1)).chain(others);
        let generation = self.tables.generation;
        let edit = |(note, value): (Note, u32)| {
            Edit::Rule((note.key(generation), Note::BITS), Some(Ruling(value)))
        };
        self.tables.edits.extend(notes.map(edit));
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.subjects.values()
    }

    pub fn has_sets_of(&self, plan: &Plan) -> bool {
        self.sets.iter().map(|set| &set.key).eq(&plan.sets())
    }

    /// Looks at some addresses again. After an error the program is of no more use.
    pub fn update_peers(
        &mut self,
        addresses: &BTreeSet<IpAddr>,
        facts: &Facts,
    ) -> Result<(), Exceeded> {
        self.tables.meter.used.work = 0;
        self.update_remote_pods(addresses.iter(), facts);
        self.pass(facts).place_any(addresses.iter().copied())
    }

    /// Marks those of `addresses` that no name may open. The pod's own node refuses such a connection too, but only
    /// if it knows the client.
    fn update_remote_pods<'a>(
        &mut self,
        addresses: impl Iterator<Item = &'a IpAddr>,
        facts: &Facts,
    ) {
        if self.tables.names.is_empty() {
            return;
        }
        let group = remote_pod_group(self.tables.generation);
        for &address in addresses {
            let is_pod = facts.pods.remote_at(address).is_some();
            let has_changed = if is_pod {
                self.remote_pods.insert(address)
            } else {
                self.remote_pods.remove(&address)
            };
            if has_changed {
                self.tables.edits.push(peer_edit(group, address, is_pod.into()));
            }
        }
    }

    /// `plan` must have the program's sets.
    pub fn update_subjects(&mut self, plan: &Plan, facts: &Facts) {
        let number = |key: &Option<Arc<SetKey>>| {
            let place = self.sets.binary_search_by(|set| Some(&set.key).cmp(&key.as_ref()));
            place.map_or(0, set_number)
        };
        let subject = |(&address, [ingress, egress]): (&IpAddr, &[_; 2])| {
            let subject = Subject { address, ingress: number(ingress), egress: number(egress) };
            ((IpFamily::of(address), facts.pods.locals[&address].veth), subject)
        };
        let wanted: BTreeMap<_, _> = plan.pods.iter().map(subject).collect();
        let old = mem::replace(&mut self.subjects, wanted);
        let generation = self.tables.generation;
        for place @ &(family, veth) in
            old.keys().chain(self.subjects.keys()).collect::<BTreeSet<_>>()
        {
            let (key, new) = (SubjectKey { generation, veth }, self.subjects.get(place));
            if old.get(place) != new {
                self.tables.edits.push(Edit::Subject((family, key), new.copied()));
            }
        }
        self.update_dns_clients(facts);
    }

    fn update_dns_clients(&mut self, facts: &Facts) {
        let has_names = |subject: &&Subject| {
            let place = (subject.egress as usize).checked_sub(1);
            place.is_some_and(|place| self.tables.names.contains_key(&place))
        };
        let clients = self.subjects.values().filter(has_names);
        let wanted =
            clients.map(|it| (it.address, facts.pods.locals[&it.address].last_veth)).collect();
        let old = mem::replace(&mut self.dns_clients, wanted);
        let group = dns_client_group(self.tables.generation);
        for address in old.keys().chain(self.dns_clients.keys()).collect::<BTreeSet<_>>() {
            let new = self.dns_clients.get(address);
            if old.get(address) != new {
                self.tables.edits.push(peer_edit(group, *address, new.copied().unwrap_or(0)));
            }
        }
    }
}
