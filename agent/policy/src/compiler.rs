//! Turns changes in the cluster into changes in the maps.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use crate::{
    admission::Admission,
    budget::Usage,
    cause::Cause,
    facts::Facts,
    listing::Listing,
    needs::Needs,
    own_node::{DeniedPorts, OwnNodeDenials},
    plan::Plan,
    policy::Identity,
    program::Program,
    remote::RemoteEnds,
    tables::Edit,
};

#[derive(Default)]
pub struct Compiler {
    pub facts: Facts,
    /// The sets of the local pods as their policies are written.
    plan: Plan,
    needs: Needs,
    admission: Admission,
    /// The plan or the admission has changed since the last update.
    is_plan_new: bool,
    /// Absent while no rule applies to any pod, here or elsewhere.
    program: Option<Program>,
    remote_ends: RemoteEnds,
    own_node: OwnNodeDenials,
    refusals: BTreeSet<(Identity, String)>,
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
        Self { last_generation: in_force, ..Self::default() }
    }

    /// Makes the next update a whole generation, because the last was not written. `in_force` is as
    /// for [`Self::new`].
    pub fn start_over(&mut self, in_force: u32) {
        (self.program, self.is_plan_new) = (None, true);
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
            let before = self.plan.sets();
            self.plan.update(subjects, &self.facts);
            are_needs_stale |= self.plan.sets() != before;
            self.is_plan_new = true;
        }
        if are_needs_stale {
            self.needs = Needs::of(&self.plan, &self.facts);
        }
        self.needs.namespaces = self.facts.policies.depends_on_namespace_labels();
        self.needs.nodes = self.facts.policies.selects_nodes();
    }

    /// A change of peers or of a pod within the rule sets that there are costs a few edits. Any other
    /// costs a new generation.
    pub fn update(&mut self) -> Update {
        self.update_plan();
        if self.is_plan_new {
            self.admission.review(&self.plan, &self.facts);
        }
        if mem::take(&mut self.has_collected) {
            self.is_plan_new |= self.admission.age(&self.plan, &self.facts);
        }
        let addresses = mem::take(&mut self.facts.stale_addresses);
        let namespaces = mem::take(&mut self.facts.stale_namespaces);
        let had_remote_rules = !self.remote_ends.is_empty();
        let remote =
            self.remote_ends.update(&addresses, namespaces, self.next_generation(), &self.facts);
        if remote.has_new_notes
            || (had_remote_rules && self.remote_ends.is_empty() && !self.has_local_rules())
        {
            self.program = None;
        }
        self.update_program(addresses);
        let mut update =
            Update { edits: remote.edits, generation: 0, remote_causes: remote.causes };
        if let Some(program) = &mut self.program {
            update.edits.append(&mut program.tables.edits);
            update.generation = program.tables.generation;
        }
        update
    }

    fn update_program(&mut self, addresses: BTreeSet<IpAddr>) {
        let admitted = mem::take(&mut self.is_plan_new).then(|| self.admission.apply(&self.plan));
        // A generation's listing has the refusals, and is written only once.
        let kept = self.program.take().filter(|program| {
            admitted.as_ref().is_none_or(|admitted| {
                program.has_sets_of(admitted) && self.find_refusals() == self.refusals
            })
        });
        let kept = kept.and_then(|mut program| {
            program.update_peers(addresses, &self.facts).ok()?;
            if let Some(admitted) = &admitted {
                program.update_subjects(admitted, &self.facts);
            }
            Some(program)
        });
        self.program = kept.or_else(|| {
            let program = self.build();
            self.refusals = self.find_refusals();
            program
        });
    }

    fn next_generation(&self) -> u32 {
        self.last_generation.checked_add(1).unwrap_or(1)
    }

    fn has_local_rules(&self) -> bool {
        self.plan.pods.values().flatten().any(Option::is_some)
    }

    fn find_refusals(&self) -> BTreeSet<(Identity, String)> {
        self.admission.refusals(&self.plan, &self.facts)
    }

    fn build(&mut self) -> Option<Program> {
        if !self.has_local_rules() && self.remote_ends.is_empty() {
            return None;
        }
        self.last_generation = self.next_generation();
        loop {
            let admitted = self.admission.apply(&self.plan);
            match Program::build(self.last_generation, &admitted, &self.facts) {
                Ok(mut program) => {
                    program.add_notes(self.remote_ends.notes());
                    return Some(program);
                }
                Err(_) => self.admission.make_room(&self.plan, &self.facts),
            }
        }
    }

    /// Has the next update delete what has been out of use since the last call, and look again at
    /// decisions that have grown old. It is meant to be called every second.
    pub fn collect(&mut self) {
        if let Some(program) = &mut self.program {
            program.tables.collect();
        }
        self.remote_ends.collect();
        self.has_collected = true;
    }

    /// The policies in force on this node that are not enforced as they are written, and why.
    pub fn refusals(&self) -> BTreeSet<(Identity, String)> {
        self.refusals.clone()
    }

    /// What the policies of a namespace were last measured to need on this node.
    pub fn usage(&self, namespace: &str) -> Option<Usage> {
        self.admission.usage(namespace)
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
        self.program.as_ref().map(by_pod).unwrap_or_default()
    }

    pub fn listing(&self) -> Listing {
        self.program
            .as_ref()
            .map(|program| Listing::of(program.tables.generation, &program.sets, &self.refusals))
            .unwrap_or_default()
    }
}
