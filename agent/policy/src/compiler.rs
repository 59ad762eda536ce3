//! Turns changes in the cluster into changes in the maps.

use std::{collections::BTreeSet, mem};

use crate::{
    facts::Facts,
    listing::Listing,
    plan::{Needs, Plan},
    policy::{Identity, Policy},
    program::{Edit, MAX_ENTRIES, Overflow, Program},
};

/// Closed rule sets get another try at every so many collections, since peers may have gone.
const RETRY_CLOSED_EVERY: u64 = 60;

pub struct Compiler {
    pub facts: Facts,
    plan: Plan,
    /// Absent while no rule applies to any pod.
    program: Option<Program>,
    last_generation: u32,
    collections: u64,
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
        Self {
            facts: Facts::default(),
            plan: Plan::default(),
            program: None,
            last_generation: in_force,
            collections: 0,
        }
    }

    /// Makes the next update a whole generation, because the last was not written. `in_force` is as
    /// for [`Self::new`].
    pub fn start_over(&mut self, in_force: u32) {
        self.program = None;
        self.last_generation = self.last_generation.max(in_force);
    }

    /// What [`Self::update`] takes to be known in full.
    pub fn needs(&mut self) -> Needs {
        if mem::take(&mut self.facts.is_plan_stale) {
            self.plan = Plan::of(&self.facts);
        }
        self.plan.needs.clone()
    }

    /// A change of peers or of a pod within the rule sets that there are costs a few edits. Any other
    /// costs a new generation.
    pub fn update(&mut self) -> Update {
        self.needs();
        let addresses = mem::take(&mut self.facts.stale_addresses).into_iter();
        let are_namespaces_stale = mem::take(&mut self.facts.are_namespaces_stale);
        let kept = self.program.take().filter(|program| program.has_sets_of(&self.plan));
        let updated = kept.and_then(|mut program| {
            if are_namespaces_stale {
                program.forget_namespaces();
            }
            program.update(&self.plan, &self.facts, addresses).ok().map(|()| program)
        });
        self.program = updated.or_else(|| (!self.plan.sets.is_empty()).then(|| self.build()));
        self.program.as_mut().map_or_else(Update::default, |program| Update {
            edits: mem::take(&mut program.edits),
            generation: program.generation,
        })
    }

    /// Closes the largest rule set until the others fit.
    fn build(&mut self) -> Program {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        let mut closed = BTreeSet::new();
        loop {
            match Program::build(self.last_generation, &self.plan, &self.facts, &closed) {
                Ok(program) => return program,
                Err(Overflow(largest)) => closed.insert(largest),
            };
        }
    }

    /// Has the next update delete what has been out of use since the last call.
    pub fn collect(&mut self) {
        if let Some(program) = self.program.as_mut().filter(|program| program.has_empty_classes()) {
            program.collect();
        }
        self.collections += 1;
        if self.collections.is_multiple_of(RETRY_CLOSED_EVERY) {
            self.program.take_if(|program| !program.closed.is_empty());
        }
    }

    /// The policies in force on this node. Each says whether its pods' rules did not fit.
    pub fn policies(&self) -> impl Iterator<Item = (&Policy, bool)> {
        self.plan.sets.iter().flat_map(|(key, policies)| {
            let is_closed =
                self.program.as_ref().is_some_and(|program| program.closed.contains(key));
            policies.iter().map(move |policy| (&**policy, is_closed))
        })
    }

    /// The policies in force on this node that are not enforced as they are written, and why.
    pub fn refusals(&self) -> BTreeSet<(Identity, String)> {
        let too_large = format!(
            "some pods that it selects stay isolated, because the node's rules need more than {MAX_ENTRIES} entries"
        );
        let causes = self.policies().flat_map(|(policy, is_closed)| {
            let causes =
                policy.flaw.clone().into_iter().chain(is_closed.then(|| too_large.clone()));
            causes.map(|cause| (policy.identity.clone(), cause))
        });
        causes.collect()
    }

    pub fn listing(&self) -> Listing {
        self.program
            .as_ref()
            .map(|program| Listing::of(program.generation, &program.sets))
            .unwrap_or_default()
    }
}
