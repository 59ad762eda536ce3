//! The rules of the node's own pods, from their plan to the generation that has them.

use std::{collections::BTreeSet, mem, net::IpAddr};

use crate::{
    admission::Admission,
    facts::{Facts, Purpose},
    listing::Listing,
    plan::Plan,
    policy::Identity,
    program::Program,
};

pub struct LocalRules {
    /// The sets of the local pods as their policies are written.
    pub plan: Plan,
    pub admission: Admission,
    /// Absent if there is nothing to write, or a new generation is due.
    pub program: Option<Program>,
    /// The policies that the program does not have as they are written, and why.
    pub refusals: BTreeSet<(Identity, String)>,
    /// The plan or the admission has changed since the last update.
    is_plan_new: bool,
}

impl LocalRules {
    pub fn new(purpose: Purpose) -> Self {
        Self {
            plan: Plan::new(purpose),
            admission: Admission::default(),
            program: None,
            refusals: BTreeSet::new(),
            is_plan_new: false,
        }
    }

    pub fn start_over(&mut self) {
        (self.program, self.is_plan_new) = (None, true);
    }

    pub fn has_rules(&self) -> bool {
        self.plan.pods.values().flatten().any(Option::is_some)
    }

    /// Works out again the sets of some local pods. Says whether the node has other sets now.
    pub fn replan(&mut self, subjects: &BTreeSet<IpAddr>, facts: &Facts) -> bool {
        let before = self.plan.sets();
        self.plan.update(subjects, facts);
        self.is_plan_new = true;
        self.plan.sets() != before
    }

    /// Decides whose rules fit. After a collection, it also looks again at decisions that have grown old.
    pub fn admit(&mut self, has_collected: bool, facts: &Facts) {
        if self.is_plan_new {
            self.admission.review(&self.plan, facts);
        }
        if has_collected {
            self.is_plan_new |= self.admission.age(&self.plan, facts);
        }
    }

    /// Brings the program up to date with the plan and some addresses, or drops it if that takes a new
    /// generation.
    pub fn keep_up(&mut self, addresses: &BTreeSet<IpAddr>, facts: &Facts) {
        let admitted = mem::take(&mut self.is_plan_new).then(|| self.admission.apply(&self.plan));
        // A generation's listing has the refusals, and is written only once.
        let kept = self.program.take().filter(|program| {
            admitted.as_ref().is_none_or(|admitted| {
                program.has_sets_of(admitted) && self.find_refusals(facts) == self.refusals
            })
        });
        self.program = kept.and_then(|mut program| {
            program.update_peers(addresses, facts).ok()?;
            if let Some(admitted) = &admitted {
                program.update_subjects(admitted, facts);
            }
            Some(program)
        });
    }

    /// Makes a whole generation, or none. It leaves out as much as it must for the rest to fit.
    pub fn build(&mut self, generation: Option<u32>, facts: &Facts) {
        self.program = generation.map(|generation| {
            loop {
                match Program::build(generation, &self.admission.apply(&self.plan), facts) {
                    Ok(program) => break program,
                    Err(_) => self.admission.make_room(&self.plan, facts),
                }
            }
        });
        self.refusals = self.find_refusals(facts);
    }

    fn find_refusals(&self, facts: &Facts) -> BTreeSet<(Identity, String)> {
        let all = self.admission.refusals(&self.plan, facts);
        if self.plan.purpose == Purpose::Enforcement {
            return all;
        }
        let sets = self.plan.sets();
        let policies = sets.iter().flat_map(|key| key.policies());
        let enforced: BTreeSet<_> =
            policies.filter(|it| !it.is_audited).map(|it| &it.identity).collect();
        let own = all.into_iter().filter(|(policy, _)| !enforced.contains(policy));
        own.map(|(policy, cause)| (policy, format!("in its audit, {cause}"))).collect()
    }

    pub fn listing(&self) -> Option<Listing> {
        let program = self.program.as_ref()?;
        Some(Listing::of(program.tables.generation, &program.sets, &self.refusals))
    }
}
