//! Turns changes in the cluster into changes in the maps.

use std::{collections::BTreeSet, mem};

use crate::{
    admission::Admission, budget::Usage, facts::Facts, listing::Listing, needs::Needs, plan::Plan,
    policy::Identity, program::Program, tables::Edit,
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
    /// Absent while no rule applies to any pod.
    program: Option<Program>,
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
        self.program.as_mut().map_or_else(Update::default, |program| Update {
            edits: mem::take(&mut program.tables.edits),
            generation: program.tables.generation,
        })
    }

    fn find_refusals(&self) -> BTreeSet<(Identity, String)> {
        self.admission.refusals(&self.plan, &self.facts)
    }

    fn build(&mut self) -> Option<Program> {
        self.plan.pods.values().flatten().flatten().next()?;
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        loop {
            let admitted = self.admission.apply(&self.plan);
            match Program::build(self.last_generation, &admitted, &self.facts) {
                Ok(program) => return Some(program),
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

    pub fn listing(&self) -> Listing {
        self.program
            .as_ref()
            .map(|program| Listing::of(program.tables.generation, &program.sets, &self.refusals))
            .unwrap_or_default()
    }
}
