//! The maps of network policy.

use std::net::IpAddr;

use anyhow::Result;
use aya::maps::{Array, MapData};
use podlane_abi::{
    IpFamily, PolicySwitch, RuleKey, Ruling, SubjectKey,
    wide::{ClientKey, Subject},
};
use podlane_policy::{Edit, Update};

use super::{
    maps,
    mirror::{Mirror, group_key},
    table::Table,
};

pub struct PolicyMaps {
    switch: PolicySwitch,
    switch_map: Array<MapData, PolicySwitch>,
    subjects: Mirror<(IpFamily, SubjectKey), Subject>,
    peers: Mirror<(ClientKey, u32), u32>,
    rules: Mirror<(RuleKey, u32), Ruling>,
}

impl PolicyMaps {
    pub fn open() -> Result<Self> {
        let switch_map: Array<_, PolicySwitch> = maps::open("policy")?;
        Ok(Self {
            switch: switch_map.get(&0, 0)?,
            switch_map,
            subjects: Mirror::open("subjects", Table::hash)?,
            peers: Mirror::open("peers", Table::trie)?,
            rules: Mirror::open("policy_rules", Table::trie)?,
        })
    }

    pub fn generation(&self) -> u32 {
        self.switch.generation
    }

    /// Puts an update in force, and says whether some connection may have another verdict now. If a
    /// new generation cannot be written, the old one stays in force.
    pub fn write(&mut self, update: Update, is_audit: bool) -> Result<bool> {
        if update.generation != self.switch.generation {
            // An agent that was killed may have left half of one with the same number.
            self.delete_other_generations();
        }
        let mut has_changed = false;
        for edit in update.edits {
            match edit {
                // A class has rules before its first member, and until after its last.
                Edit::Rule(key, ruling) => drop(self.rules.set(key, ruling)?),
                Edit::Peer(key, class) => has_changed |= self.peers.set(key, class)?,
                Edit::Subject(key, subject) => has_changed |= self.subjects.set(key, subject)?,
            }
        }
        let switch = PolicySwitch { generation: update.generation, is_audit: is_audit.into() };
        if switch != self.switch {
            self.switch_map.set(0, switch, 0)?;
            (self.switch, has_changed) = (switch, true);
        }
        Ok(has_changed)
    }

    pub fn delete_other_generations(&mut self) {
        let generation = self.switch.generation;
        self.subjects.retain(|(_, key), _| key.generation == generation);
        self.peers.retain(|(key, _), _| key.group == generation);
        self.rules.retain(|(key, _), _| key.generation == generation);
    }

    /// Keeps a new pod from being taken for the last one that had its address. Says whether there was one.
    pub fn forget_peer(&mut self, address: IpAddr) -> Result<bool> {
        self.peers.set(group_key(self.switch.generation, address.into()), None)
    }
}

/// The switch, and the pods of the generation that it names.
pub fn subjects_in_force() -> Result<(PolicySwitch, Vec<Subject>)> {
    let switch = maps::open::<Array<MapData, PolicySwitch>>("policy")?.get(&0, 0)?;
    let all = Table::<(IpFamily, SubjectKey), Subject>::hash("subjects")?.entries()?.into_iter();
    let in_force = all.filter(|((_, key), _)| key.generation == switch.generation);
    Ok((switch, in_force.map(|(_, subject)| subject).collect()))
}
