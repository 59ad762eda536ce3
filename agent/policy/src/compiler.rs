//! Turns changes in the cluster into changes in the maps.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter, mem,
    net::IpAddr,
};

use podlane_abi::{Note, audit_generation};

use crate::{
    budget::Usage,
    cause::Cause,
    facts::{Facts, Purpose},
    listing::Listing,
    local_rules::LocalRules,
    needs::Needs,
    own_node::{DeniedPorts, OwnNodeDenials},
    policy::Identity,
    remote::RemoteEnds,
    store::PolicyStore,
    tables::Edit,
};

pub struct Compiler {
    pub facts: Facts,
    needs: Needs,
    /// It has a program while any rule applies to any pod, here or elsewhere, or is audited.
    enforced: LocalRules,
    /// What the local pods' rules would be if the audited policies were enforced too.
    audited: LocalRules,
    remote_ends: RemoteEnds,
    own_node: OwnNodeDenials,
    last_generation: u32,
    has_collected: bool,
}

/// What must be written, in this order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Update {
    pub edits: Vec<Edit>,
    /// The generation that is to be in force afterwards, or 0 for none.
    pub generation: u32,
    /// What the rules of remote pods that are new in it can deny a connection for. They are too many,
    /// and change too often, to be in the [`Listing`].
    pub remote_causes: Vec<Cause>,
}

impl Compiler {
    /// `in_force` is the generation that the maps have now.
    pub fn new(in_force: u32) -> Self {
        Self {
            facts: Facts::default(),
            needs: Needs::default(),
            enforced: LocalRules::new(Purpose::Enforcement),
            audited: LocalRules::new(Purpose::Audit),
            remote_ends: RemoteEnds::default(),
            own_node: OwnNodeDenials::default(),
            last_generation: in_force,
            has_collected: false,
        }
    }

    /// Makes the next update a whole generation, because the last was not written. `in_force` is as
    /// for [`Self::new`].
    pub fn start_over(&mut self, in_force: u32) {
        self.enforced.start_over();
        self.audited.start_over();
        self.remote_ends = RemoteEnds::default();
        self.last_generation = self.last_generation.max(in_force);
    }

    /// What [`Self::update`] takes to be known in full.
    pub fn needs(&mut self) -> Needs {
        self.update_plan();
        self.needs.clone()
    }

    fn update_plan(&mut self) {
        let subjects = mem::take(&mut self.facts.stale_subjects);
        let mut are_needs_stale = mem::take(&mut self.facts.are_namespaces_stale);
        if !subjects.is_empty() {
            are_needs_stale |= self.enforced.replan(&subjects, &self.facts);
            are_needs_stale |= self.audited.replan(&subjects, &self.facts);
        }
        if are_needs_stale {
            self.needs = Needs::of([&self.enforced.plan, &self.audited.plan], &self.facts);
        }
        let stores = self.facts.stores(Purpose::Audit);
        self.needs.namespaces = stores.clone().any(PolicyStore::depends_on_namespace_labels);
        self.needs.nodes = stores.clone().any(PolicyStore::selects_nodes);
    }

    /// A change of peers or of a pod within the rule sets that there are costs a few edits. Any other
    /// costs a new generation.
    pub fn update(&mut self) -> Update {
        self.update_plan();
        let has_collected = mem::take(&mut self.has_collected);
        self.enforced.admit(has_collected, &self.facts);
        self.audited.admit(has_collected, &self.facts);
        let addresses = mem::take(&mut self.facts.stale_addresses);
        let namespaces = mem::take(&mut self.facts.stale_namespaces);
        let had_remote_rules = !self.remote_ends.is_empty();
        let remote =
            self.remote_ends.update(&addresses, namespaces, self.next_generation(), &self.facts);
        let has_new_audit = self.update_audit(&addresses);
        if remote.has_new_notes || has_new_audit || (had_remote_rules && !self.has_rules()) {
            self.enforced.program = None;
        }
        self.enforced.keep_up(&addresses, &self.facts);
        if self.enforced.program.is_none() {
            self.build();
        }
        let mut edits = remote.edits;
        for program in [&mut self.audited.program, &mut self.enforced.program].into_iter().flatten()
        {
            edits.append(&mut program.tables.edits);
        }
        let generation = self.enforced.program.as_ref().map_or(0, |it| it.tables.generation);
        Update { edits, generation, remote_causes: remote.causes }
    }

    /// Says whether the audit has another generation now, or has lost its own. It takes a new generation of
    /// the enforced rules to put that in force.
    fn update_audit(&mut self, addresses: &BTreeSet<IpAddr>) -> bool {
        let had_program = self.audited.program.is_some();
        self.audited.keep_up(addresses, &self.facts);
        let has_rules = self.audited.has_rules();
        let is_new = self.audited.program.is_none() && (had_program || has_rules);
        if is_new {
            let generation = has_rules.then(|| audit_generation(self.next_generation()));
            self.audited.build(generation, &self.facts);
            self.audited.program.iter_mut().for_each(|program| program.add_notes(iter::empty()));
        }
        is_new
    }

    fn next_generation(&self) -> u32 {
        self.last_generation.checked_add(1).unwrap_or(1)
    }

    fn has_rules(&self) -> bool {
        self.enforced.has_rules() || self.audited.has_rules() || !self.remote_ends.is_empty()
    }

    fn build(&mut self) {
        let generation = self.has_rules().then(|| self.next_generation());
        self.last_generation = generation.unwrap_or(self.last_generation);
        self.enforced.build(generation, &self.facts);
        let audit =
            self.audited.program.iter().map(|it| (Note::AuditGeneration, it.tables.generation));
        if let Some(program) = &mut self.enforced.program {
            program.add_notes(self.remote_ends.notes().chain(audit));
        }
    }

    /// Has the next update delete what has been out of use since the last call, and look again at
    /// decisions that have grown old. It is meant to be called every second.
    pub fn collect(&mut self) {
        for program in [&mut self.enforced.program, &mut self.audited.program].into_iter().flatten()
        {
            program.tables.collect();
        }
        self.remote_ends.collect();
        self.has_collected = true;
    }

    /// The policies in force on this node that are not enforced as they are written, and why.
    pub fn refusals(&self) -> BTreeSet<(Identity, String)> {
        &self.enforced.refusals | &self.audited.refusals
    }

    /// What the policies of a namespace were last measured to need on this node.
    pub fn usage(&self, namespace: &str) -> Option<Usage> {
        self.enforced.admission.usage(namespace)
    }

    /// All that the rules of remote pods can deny a connection for. Some may come twice.
    pub fn remote_causes(&self) -> impl Iterator<Item = Cause> {
        self.remote_ends.causes()
    }

    /// The namespaces whose pods on other nodes are closed here, because their rules do not fit. `None`
    /// stands for the cluster-wide policies.
    pub fn closed_remote_ends(&self) -> BTreeSet<Option<&str>> {
        self.remote_ends.closed()
    }

    /// The ports of the node's own addresses that each local pod may not reach, as of the last update.
    pub fn own_node_denials(&mut self, node: &[IpAddr]) -> BTreeMap<IpAddr, DeniedPorts> {
        let by_pod = |program| self.own_node.by_pod(program, node, &self.facts);
        self.enforced.program.as_ref().map(by_pod).unwrap_or_default()
    }

    pub fn listing(&self) -> Listing {
        self.enforced.listing().unwrap_or_default().with_audit(self.audited.listing())
    }
}
