//! The maps of network policy.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use aya::maps::{Array, MapData};
use podlane_abi::{
    IpFamily, Note, PolicySwitch, RemoteGeneration, RuleKey, Ruling, SubjectKey, dns_client_group,
    generation_of, judges_only_new_connections,
    wide::{ClientKey, Subject},
};
use podlane_policy::{Edit, Update};

use super::{
    maps,
    mirror::{Mirror, group_key},
    table::Table,
};
use crate::host::files::STATE;

/// This file exists from before the policy maps are made until they are first written.
fn blank_marker() -> PathBuf {
    Path::new(STATE).join("policy-maps-blank")
}

pub(super) fn mark_as_blank() -> io::Result<()> {
    fs::write(blank_marker(), [])
}

/// Whether the policy maps are new, and no agent has written them yet. They allow everything then.
pub fn are_policy_maps_blank() -> bool {
    blank_marker().exists()
}

pub struct PolicyMaps {
    switch: PolicySwitch,
    is_blank: bool,
    switch_map: Array<MapData, PolicySwitch>,
    subjects: Mirror<(IpFamily, SubjectKey), Subject>,
    peers: Mirror<(ClientKey, u32), u32>,
    rules: Mirror<(RuleKey, u32), Ruling>,
}

impl PolicyMaps {
    pub fn open() -> Result<Self> {
        let switch_map: Array<_, PolicySwitch> = maps::open(maps::POLICY)?;
        Ok(Self {
            switch: switch_map.get(&0, 0)?,
            switch_map,
            is_blank: are_policy_maps_blank(),
            subjects: Mirror::open(maps::SUBJECTS, Table::hash)?,
            peers: Mirror::open(maps::PEERS, Table::trie)?,
            rules: Mirror::open(maps::POLICY_RULES, Table::trie)?,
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
                // Pods of other nodes come and go all the time, and open connections need no new verdict for that.
                Edit::Peer(key, class) if judges_only_new_connections(key.0.group) => {
                    self.peers.set(key, class)?;
                }
                Edit::Peer(key, class) => has_changed |= self.peers.set(key, class)?,
                Edit::Subject(key, subject) => has_changed |= self.subjects.set(key, subject)?,
            }
        }
        let switch = PolicySwitch { generation: update.generation, is_audit: is_audit.into() };
        if switch != self.switch {
            self.switch_map.set(0, switch, 0)?;
            (self.switch, has_changed) = (switch, true);
        }
        if self.is_blank {
            self.is_blank = fs::remove_file(blank_marker()).is_err() && are_policy_maps_blank();
        }
        Ok(has_changed)
    }

    /// The value of one of the notes of the generation in force.
    fn note(&self, note: Note) -> Option<u32> {
        let key = (note.key(self.switch.generation), Note::BITS);
        self.rules.entries().get(&key).map(|number| number.0)
    }

    /// Spares the generation in force, and those that its notes name.
    pub fn delete_other_generations(&mut self) {
        let notes = [Note::RemoteGeneration, Note::TransitGeneration, Note::AuditGeneration];
        let mut kept = Vec::from(notes.map(|note| self.note(note)));
        kept.push(Some(self.switch.generation));
        self.subjects.retain(|(_, key), _| kept.contains(&Some(key.generation)));
        self.peers.retain(|(key, _), _| kept.contains(&Some(generation_of(key.group))));
        self.rules.retain(|(key, _), _| kept.contains(&Some(key.generation)));
    }

    /// Keeps a new pod from being taken for the last one that had its address. Says whether there was one.
    pub fn forget_peer(&mut self, address: IpAddr) -> Result<bool> {
        let local = self.note(Note::RemoteGeneration).map(|it| RemoteGeneration(it).local_group());
        let own = [Some(self.switch.generation), self.note(Note::AuditGeneration)];
        let clients = own.map(|generation| generation.map(dns_client_group));
        let groups = [own, clients, [local, self.note(Note::TransitGeneration)]];
        groups.into_iter().flatten().flatten().try_fold(false, |was_known, group| {
            Ok(self.peers.set(group_key(group, address.into()), None)? || was_known)
        })
    }
}

fn read_switch() -> Result<PolicySwitch> {
    Ok(maps::open::<Array<MapData, PolicySwitch>>(maps::POLICY)?.get(&0, 0)?)
}

/// The audit's generation that goes with one of the enforced rules.
fn audit_beside(generation: u32) -> Result<Option<u32>> {
    let rules = Table::<(RuleKey, u32), Ruling>::trie(maps::POLICY_RULES)?;
    Ok(rules.get((Note::AuditGeneration.key(generation), Note::BITS)).map(|number| number.0))
}

/// The generation of the enforced rules, and then that of the audit if there is one.
pub(super) fn generations_in_force() -> Result<Vec<u32>> {
    let own = read_switch()?.generation;
    Ok([own].into_iter().chain(audit_beside(own)?).collect())
}

/// The rule sets of the node's pods.
pub struct SubjectsInForce {
    pub switch: PolicySwitch,
    pub enforced: Vec<Subject>,
    /// Their sets in the audit's generation.
    pub audited: Vec<Subject>,
}

impl SubjectsInForce {
    pub fn read() -> Result<Self> {
        let switch = read_switch()?;
        let audit = audit_beside(switch.generation)?;
        let all = Table::<(IpFamily, SubjectKey), Subject>::hash(maps::SUBJECTS)?.entries()?;
        let of = |generation: Option<u32>| {
            let own = all.iter().filter(|((_, key), _)| Some(key.generation) == generation);
            own.map(|(_, &subject)| subject).collect()
        };
        Ok(Self { switch, enforced: of(Some(switch.generation)), audited: of(audit) })
    }
}
