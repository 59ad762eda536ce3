//! The cluster-wide egress rules of remote pods, for the connections that this node translates.
//!
//! A backend can be any address, so these sets make a [`Program`] of their own. That keeps them out of
//! the node's generations, which a local ADD may have to build anew.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    net::IpAddr,
    sync::Arc,
};

use podlane_abi::TransitGeneration;

use super::{peer_edit, placements::Placements};
use crate::{
    budget::{NODE_BUDGET, Usage},
    cause::Cause,
    facts::Facts,
    plan::SetKey,
    policy::Action,
    program::{Program, Sets},
    rule_set::RuleSet,
    tables::Edit,
};

/// Beyond it, every set denies everything.
const BUDGET: Usage = Usage { entries: 50_000, ..NODE_BUDGET };

pub struct Transit {
    pub generation: TransitGeneration,
    /// The rules have not fitted.
    pub is_closed: bool,
    program: Program,
    /// The number of each set that the program was built for.
    numbers: BTreeMap<Arc<SetKey>, u32>,
    clients: HashMap<IpAddr, u32>,
}

/// A client has a set that the program lacks, or the program has outgrown its budget.
pub struct Outdated;

impl Transit {
    /// The set that a client needs here, if any of its rules denies.
    pub fn set_of(remote: &Placements, client: IpAddr) -> Option<&Arc<SetKey>> {
        let denies = |key: &&Arc<SetKey>| key.rules().any(|(_, rule)| rule.action == Action::Deny);
        remote.cluster_egress(client).filter(denies)
    }

    /// It has the sets of all clients, and `spare` ones, so that pods which come and go do not each
    /// cost a generation. Returns `None` if there is no set.
    pub fn build(
        generation: TransitGeneration,
        spare: Sets,
        remote: &Placements,
        facts: &Facts,
    ) -> Option<Self> {
        let mut keys = spare;
        keys.extend(remote.addresses().filter_map(|client| Self::set_of(remote, client)).cloned());
        let closed = Arc::new(keys.first()?.closed());
        let build = |sets: &Sets| Program::of_sets(generation.0, sets, BUDGET, facts);
        let whole = build(&keys);
        let is_closed = whole.is_err();
        let program =
            whole.or_else(|_| build(&[closed].into())).expect("a closed set takes one entry");
        let number = |(key, number)| (key, if is_closed { 1 } else { number });
        let numbers = keys.into_iter().zip(1..).map(number).collect();
        let mut transit = Self { generation, is_closed, program, numbers, clients: HashMap::new() };
        transit.place(remote.addresses(), remote).ok()?;
        Some(transit)
    }

    pub fn sets(&self) -> Sets {
        self.numbers.keys().cloned().collect()
    }

    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        self.program.sets.iter().flat_map(RuleSet::causes)
    }

    /// Looks again at some addresses as backends, and at others as clients.
    pub fn update(
        &mut self,
        backends: &BTreeSet<IpAddr>,
        clients: &[IpAddr],
        remote: &Placements,
        facts: &Facts,
    ) -> Result<(), Outdated> {
        self.program.update_peers(backends, facts).map_err(|_| Outdated)?;
        self.place(clients.iter().copied(), remote)
    }

    fn place(
        &mut self,
        clients: impl Iterator<Item = IpAddr>,
        remote: &Placements,
    ) -> Result<(), Outdated> {
        for client in clients {
            let key = Self::set_of(remote, client);
            let new = key.map(|key| self.numbers.get(key).copied().ok_or(Outdated)).transpose()?;
            let old = match new {
                Some(number) => self.clients.insert(client, number),
                None => self.clients.remove(&client),
            };
            if old != new {
                let edit = peer_edit(self.generation.client_group(), client, new.unwrap_or(0));
                self.program.tables.edits.push(edit);
            }
        }
        Ok(())
    }

    pub fn collect(&mut self) {
        self.program.tables.collect();
    }

    pub fn take_edits(&mut self) -> Vec<Edit> {
        mem::take(&mut self.program.tables.edits)
    }
}
