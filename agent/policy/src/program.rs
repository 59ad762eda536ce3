//! One generation of the maps' contents, and keeping it up to date while its rule sets stay the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use ipnet::IpNet;
use podlane_abi::{
    ANY_CLASS, IpFamily, RuleKey, Ruling, SubjectKey,
    wide::{ClientKey, Subject},
};

use crate::{
    classes::{Classifier, Signature},
    facts::Facts,
    plan::{Plan, SetKey},
    policy::Peer,
    rule_set::{Entry, RuleSet},
};

/// The most entries that a node's rules and address blocks may take. The maps hold two generations.
pub const MAX_ENTRIES: usize = 250_000;

/// A change to one map. `None` deletes. A trie's key comes with the length of its prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Rule((RuleKey, u32), Option<Ruling>),
    Peer((ClientKey, u32), Option<u32>),
    Subject((IpFamily, SubjectKey), Option<Subject>),
}

/// The rules have outgrown [`MAX_ENTRIES`]. This is the set with the most entries.
pub struct Overflow(pub SetKey);

pub struct Program {
    pub generation: u32,
    /// In the order of their keys. A set's number is its place, counted from 1.
    pub sets: Vec<RuleSet>,
    /// The sets that did not fit, and deny everything.
    pub closed: BTreeSet<SetKey>,
    /// What has yet to be written, in an order in which no packet meets a class without its rules.
    pub edits: Vec<Edit>,
    classifier: Classifier,
    numbers: BTreeMap<Signature, u32>,
    classes: BTreeMap<u32, Class>,
    free_numbers: Vec<u32>,
    peers: BTreeMap<IpNet, u32>,
    subjects: BTreeMap<(IpFamily, u32), Subject>,
    /// How many entries each set has.
    sizes: Vec<usize>,
}

#[derive(Default)]
struct Class {
    members: usize,
    /// It had no member at the last collection, and has had none since.
    is_idle: bool,
    rules: Vec<(RuleKey, u32)>,
}

impl Program {
    pub fn build(
        generation: u32,
        plan: &Plan,
        facts: &Facts,
        closed: &BTreeSet<SetKey>,
    ) -> Result<Self, Overflow> {
        let mut classifier = Classifier::default();
        let set = |(key, policies): (_, &Vec<_>)| {
            if closed.contains(key) {
                RuleSet::closed(key, policies)
            } else {
                RuleSet::new(key, policies, &mut classifier)
            }
        };
        let sets: Vec<_> = plan.sets.iter().map(set).collect();
        let mut program = Self {
            generation,
            sizes: sets.iter().map(count_ranges).collect(),
            sets,
            closed: closed.clone(),
            edits: Vec::new(),
            classifier,
            numbers: BTreeMap::from([(Signature::default(), ANY_CLASS)]),
            classes: BTreeMap::new(),
            free_numbers: Vec::new(),
            peers: BTreeMap::new(),
            subjects: BTreeMap::new(),
        };
        program.add_rules(ANY_CLASS, RuleSet::general_entries)?;
        for range in program.classifier.ranges() {
            program.place(range, Some(program.classifier.of_range(range)))?;
        }
        program.update(plan, facts, facts.addresses())?;
        Ok(program)
    }

    pub fn has_sets_of(&self, plan: &Plan) -> bool {
        self.sets.iter().map(|set| &set.key).eq(plan.sets.keys())
    }

    pub fn forget_namespaces(&mut self) {
        self.classifier.forget_namespaces();
    }

    /// Looks at some addresses again, and at every local pod.
    pub fn update(
        &mut self,
        plan: &Plan,
        facts: &Facts,
        addresses: impl Iterator<Item = IpAddr>,
    ) -> Result<(), Overflow> {
        for address in addresses {
            let signature = self.classifier.of_address(address, facts);
            self.place(address.into(), signature)?;
        }
        self.update_subjects(plan, facts);
        Ok(())
    }

    fn update_subjects(&mut self, plan: &Plan, facts: &Facts) {
        let number = |key: &Option<SetKey>| {
            let place = self.sets.binary_search_by(|set| Some(&set.key).cmp(&key.as_ref()));
            place.map_or(0, set_number)
        };
        let subject = |(&address, [ingress, egress]): (&IpAddr, &[_; 2])| {
            let subject = Subject { address, ingress: number(ingress), egress: number(egress) };
            ((IpFamily::of(address), facts.locals[&address].veth), subject)
        };
        let wanted: BTreeMap<_, _> = plan.pods.iter().map(subject).collect();
        let old = mem::replace(&mut self.subjects, wanted);
        for place @ &(family, veth) in
            old.keys().chain(self.subjects.keys()).collect::<BTreeSet<_>>()
        {
            let (key, new) =
                (SubjectKey { generation: self.generation, veth }, self.subjects.get(place));
            if old.get(place) != new {
                self.edits.push(Edit::Subject((family, key), new.copied()));
            }
        }
    }

    /// Gives a range the class of a signature, or takes it out of the map.
    fn place(&mut self, range: IpNet, signature: Option<Signature>) -> Result<(), Overflow> {
        let new = signature.map(|signature| self.class_of(signature)).transpose()?;
        let old = match new {
            Some(class) => self.peers.insert(range, class),
            None => self.peers.remove(&range),
        };
        if old == new {
            return Ok(());
        }
        if let Some(class) = old.and_then(|number| self.classes.get_mut(&number)) {
            class.members -= 1;
        }
        if let Some(class) = new.and_then(|number| self.classes.get_mut(&number)) {
            (class.members, class.is_idle) = (class.members + 1, false);
        }
        let key = ClientKey { group: self.generation, address: range.network() };
        self.edits.push(Edit::Peer((key, 32 + u32::from(range.prefix_len())), new));
        Ok(())
    }

    fn class_of(&mut self, signature: Signature) -> Result<u32, Overflow> {
        if let Some(&number) = self.numbers.get(&signature) {
            return Ok(number);
        }
        let next = || self.classes.last_key_value().map_or(ANY_CLASS, |(&last, _)| last) + 1;
        let number = self.free_numbers.pop().unwrap_or_else(next);
        let rules = self.add_rules(number, |set| set.entries_for(&signature))?;
        self.classes.insert(number, Class { rules, ..Class::default() });
        self.numbers.insert(signature, number);
        Ok(number)
    }

    fn add_rules(
        &mut self,
        class: u32,
        entries: impl Fn(&RuleSet) -> Vec<Entry>,
    ) -> Result<Vec<(RuleKey, u32)>, Overflow> {
        let mut keys = Vec::new();
        for (place, set) in self.sets.iter().enumerate() {
            for ((first, open_bits), ruling) in entries(set) {
                let (generation, set, service) =
                    (self.generation, set_number(place), first.to_be_bytes());
                let key = (RuleKey { generation, set, class, service }, RuleKey::BITS - open_bits);
                self.edits.push(Edit::Rule(key, Some(ruling)));
                self.sizes[place] += 1;
                keys.push(key);
            }
        }
        match self.sizes.iter().zip(&self.sets).max_by_key(|(size, _)| **size) {
            Some((_, largest)) if self.sizes.iter().sum::<usize>() > MAX_ENTRIES => {
                Err(Overflow(largest.key.clone()))
            }
            _ => Ok(keys),
        }
    }

    /// Deletes the classes that have had no member since the last call. A packet that was on its way
    /// when the last member left has long been judged by then.
    pub fn collect(&mut self) {
        let is_dead = |_: &u32, class: &mut Class| {
            class.members == 0 && mem::replace(&mut class.is_idle, true)
        };
        for (number, class) in self.classes.extract_if(.., is_dead) {
            for key in class.rules {
                self.sizes[key.0.set as usize - 1] -= 1;
                self.edits.push(Edit::Rule(key, None));
            }
            self.free_numbers.push(number);
        }
        self.numbers.retain(|_, number| *number == ANY_CLASS || self.classes.contains_key(number));
    }

    pub fn has_empty_classes(&self) -> bool {
        self.classes.values().any(|class| class.members == 0)
    }
}

pub fn set_number(place: usize) -> u32 {
    u32::try_from(place + 1).expect("a node has at most two rule sets for each pod")
}

fn count_ranges(set: &RuleSet) -> usize {
    let peers = set.steps.iter().flat_map(|step| step.rule.peers());
    peers.map(|peer| if let Peer::Block { except, .. } = peer { 1 + except.len() } else { 0 }).sum()
}
