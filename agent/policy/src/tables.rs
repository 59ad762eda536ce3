//! The classes of one generation with their rules, and the ranges that are in each.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    net::IpAddr,
};

use ipnet::IpNet;
use podlane_abi::{
    ANY_CLASS, IpFamily, NameKey, NameRanks, RuleKey, Ruling, SubjectKey,
    wide::{ClientKey, Subject},
};

use crate::{
    budget::{Exceeded, Meter, Usage},
    classes::{Classifier, Signature},
    name_rules::NameRules,
    rule_set::{Entry, RuleSet},
};

/// The generation of an estimate, which only counts and makes no edit.
pub const ESTIMATE: u32 = 0;

/// A change to one map. `None` deletes. A trie's key comes with the length of its prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Rule((RuleKey, u32), Option<Ruling>),
    Peer((ClientKey, u32), Option<u32>),
    Subject((IpFamily, SubjectKey), Option<Subject>),
}

pub struct Tables {
    pub generation: u32,
    /// What has yet to be written, in an order in which no packet meets a class without its rules.
    pub edits: Vec<Edit>,
    pub meter: Meter,
    /// How many entries have been made for the set at each place.
    pub sizes: BTreeMap<usize, usize>,
    /// For the place of each set that has domain names.
    pub names: BTreeMap<usize, NameRules>,
    numbers: BTreeMap<Signature, u32>,
    classes: BTreeMap<u32, Class>,
    free_numbers: Vec<u32>,
    peers: HashMap<IpNet, u32>,
}

#[derive(Default)]
struct Class {
    members: usize,
    /// It had no member at the last collection, and has had none since.
    is_idle: bool,
    rules: Vec<(RuleKey, u32)>,
}

pub fn set_number(place: usize) -> u32 {
    u32::try_from(place + 1).expect("the budget of work bounds the rule sets")
}

/// Sets what a group of the `PEERS` trie says of one address. A value of 0 deletes.
pub fn peer_edit(group: u32, address: IpAddr, value: u32) -> Edit {
    let bits = 32 + u32::from(IpNet::from(address).prefix_len());
    Edit::Peer((ClientKey { group, address }, bits), (value != 0).then_some(value))
}

impl Tables {
    pub fn new(generation: u32, limit: Usage) -> Self {
        Self {
            generation,
            edits: Vec::new(),
            meter: Meter::new(limit),
            sizes: BTreeMap::new(),
            names: BTreeMap::new(),
            numbers: BTreeMap::from([(Signature::default(), ANY_CLASS)]),
            classes: BTreeMap::new(),
            free_numbers: Vec::new(),
            peers: HashMap::new(),
        }
    }

    /// How many classes there would be without named ports. Whoever owns a pod chooses its ports'
    /// numbers, so the classes that those make are not put down to the rules.
    pub fn classes_by_peers(&self) -> usize {
        let all = self.numbers.keys().map(|class| &class.peers);
        all.clone().zip(all.skip(1)).filter(|(one, next)| one != next).count()
    }

    /// Gives a range a class, or takes it out of the map.
    pub fn place(&mut self, range: IpNet, new: Option<u32>) {
        if self.generation == ESTIMATE {
            return;
        }
        let old = match new {
            Some(class) => self.peers.insert(range, class),
            None => self.peers.remove(&range),
        };
        if old == new {
            return;
        }
        if let Some(class) = old.and_then(|number| self.classes.get_mut(&number)) {
            class.members -= 1;
        }
        if let Some(class) = new.and_then(|number| self.classes.get_mut(&number)) {
            (class.members, class.is_idle) = (class.members + 1, false);
        }
        let key = ClientKey { group: self.generation, address: range.network() };
        self.edits.push(Edit::Peer((key, 32 + u32::from(range.prefix_len())), new));
    }

    /// The number of a signature's class. A new class gets its rules.
    pub fn class_of(
        &mut self,
        signature: Signature,
        classifier: &Classifier,
        sets: &[RuleSet],
    ) -> Result<u32, Exceeded> {
        self.meter.work(signature.peers.len())?;
        if let Some(&number) = self.numbers.get(&signature) {
            return Ok(number);
        }
        let next = || self.classes.last_key_value().map_or(ANY_CLASS, |(&last, _)| last) + 1;
        let number = self.free_numbers.pop().unwrap_or_else(next);
        let (positions, mut rules) = (classifier.positions(&signature), Vec::new());
        self.meter.class()?;
        self.meter.work(positions.len())?;
        for of_set in positions.chunk_by(|a, b| a.0 == b.0) {
            let (place, steps) = (of_set[0].0, of_set.iter().map(|(_, step)| *step));
            let entries =
                sets[place].entries_for(steps.clone(), &signature.ports, &mut self.meter)?;
            rules.append(&mut self.add_rules(place, number, entries)?);
            if let Some(names) = self.names.get(&place) {
                let reach =
                    names.reach_for(&sets[place], steps, &signature.ports, &mut self.meter)?;
                let set = NameRanks::reach_set(set_number(place));
                rules.append(&mut self.add_entries(place, (set, number), reach)?);
            }
        }
        rules.shrink_to_fit();
        self.classes.insert(number, Class { rules, ..Class::default() });
        self.numbers.insert(signature, number);
        Ok(number)
    }

    /// Adds the entries of the set at `place` for one class, and returns their keys.
    pub fn add_rules(
        &mut self,
        place: usize,
        class: u32,
        entries: Vec<Entry>,
    ) -> Result<Vec<(RuleKey, u32)>, Exceeded> {
        self.add_entries(place, (set_number(place), class), entries)
    }

    /// Adds the entries for the domain names of the set at `place`, if it has any.
    pub fn add_names(
        &mut self,
        place: usize,
        set: &RuleSet,
        key: &NameKey,
    ) -> Result<(), Exceeded> {
        let Some(names) = NameRules::of(set) else { return Ok(()) };
        let number = set_number(place);
        for (digest, entries) in names.name_entries(set, key, &mut self.meter)? {
            let RuleKey { set, class, .. } = digest.key(self.generation, number);
            self.add_entries(place, (set, class), entries)?;
        }
        self.add_entries(
            place,
            (NameRanks::reach_set(number), ANY_CLASS),
            names.general_reach(set),
        )?;
        self.names.insert(place, names);
        Ok(())
    }

    /// The entries count towards the size of the set at `place`, whatever set and class their keys have.
    fn add_entries(
        &mut self,
        place: usize,
        (set, class): (u32, u32),
        entries: Vec<Entry>,
    ) -> Result<Vec<(RuleKey, u32)>, Exceeded> {
        *self.sizes.entry(place).or_default() += entries.len();
        self.meter.entries(entries.len())?;
        let generation = self.generation;
        if generation == ESTIMATE {
            return Ok(Vec::new());
        }
        let add = |((first, open_bits), ruling): Entry| {
            let service = first.to_be_bytes();
            let key = (RuleKey { generation, set, class, service }, RuleKey::BITS - open_bits);
            self.edits.push(Edit::Rule(key, Some(ruling)));
            key
        };
        Ok(entries.into_iter().map(add).collect())
    }

    /// Deletes the classes that have had no member since the last call. A packet that was on its way
    /// when the last member left has long been judged by then.
    pub fn collect(&mut self) {
        let is_dead = |_: &u32, class: &mut Class| {
            class.members == 0 && mem::replace(&mut class.is_idle, true)
        };
        let before = self.free_numbers.len();
        for (number, class) in self.classes.extract_if(.., is_dead) {
            self.meter.used.entries -= class.rules.len();
            self.meter.used.classes -= 1;
            self.edits.extend(class.rules.into_iter().map(|key| Edit::Rule(key, None)));
            self.free_numbers.push(number);
        }
        if self.free_numbers.len() > before {
            self.numbers
                .retain(|_, number| *number == ANY_CLASS || self.classes.contains_key(number));
        }
    }
}
