//! Decides whose rules the node takes.
//!
//! Each namespace is measured by itself against its budget, and the result is kept. All rule sets of
//! a node share one class for each address, so one namespace's classes multiply the entries of the
//! others. The cost in the node's maps therefore does not show who is to blame, and the measures do.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    budget::{MAX_NAMESPACE_ITEMS, NAMESPACE_BUDGET, NODE_BUDGET, Resource, Usage},
    facts::{Facts, Purpose},
    objects::Name,
    plan::{Applied, Enforcement, Plan, SetKey},
    policy::{Direction, Identity},
    program::{CostEstimate, Sets},
    store::{PolicyStore, Revision},
};

/// After so many collections a decision is made again, since peers may have come or gone.
const REVIEW_EVERY: u64 = 60;
/// How many policies of a refused namespace are told so. The largest come first.
const BLAMED_POLICIES: usize = 16;

/// What the policies of one namespace add to the cluster-wide rules of its pods on this node.
struct Measure {
    sets: Sets,
    usage: Usage,
    /// The count was stopped at the budget of work.
    is_partial: bool,
    /// [`Facts::peer_changes`] and [`Admission::collections`] at the time.
    peer_changes: u64,
    taken_at: u64,
    /// It is within its budget, and is refused because the node lacks this.
    crowded_out_of: Option<Resource>,
}

#[derive(Default)]
pub struct Admission {
    measures: BTreeMap<Name, Measure>,
    /// The combinations of cluster-wide policies that do not fit, and what the node lacks for them.
    closed: BTreeMap<(Direction, Vec<Applied>), Resource>,
    collections: u64,
}

impl Measure {
    fn is_refused(&self) -> bool {
        self.crowded_out_of.is_some() || self.usage.excess(NAMESPACE_BUDGET).is_some()
    }

    /// The resource of which it takes the largest share of its budget, among those that can make the
    /// node lack `lacking`, and that share in millionths.
    fn share(&self, lacking: Resource) -> (Resource, u64) {
        let causes = match lacking {
            Resource::Classes | Resource::Entries => &[Resource::Entries, Resource::Classes][..],
            Resource::Work => &[Resource::Entries, Resource::Classes, Resource::Work],
        };
        let share = |&resource: &Resource| {
            let (used, budget) = (self.usage.of(resource), NAMESPACE_BUDGET.of(resource));
            (resource, used as u64 * 1_000_000 / budget as u64)
        };
        causes.iter().map(share).max_by_key(|(_, share)| *share).unwrap_or((lacking, 0))
    }

    fn refusal(&self) -> Option<String> {
        let figures = |resource| {
            let (used, budget) = (self.usage.of(resource), NAMESPACE_BUDGET.of(resource));
            let at_least = if self.is_partial { "at least " } else { "" };
            format!("{at_least}{used} {resource}, and a namespace's limit is {budget}")
        };
        if let Some(resource) = self.usage.excess(NAMESPACE_BUDGET) {
            return Some(format!("on this node they need {}", figures(resource)));
        }
        let lacking = self.crowded_out_of?;
        Some(format!(
            "the node's rules need more than {} {lacking}, and this namespace has the largest share: it needs {}",
            NODE_BUDGET.of(lacking),
            figures(self.share(lacking).0)
        ))
    }
}

impl Admission {
    /// The plan as it is to be enforced.
    pub fn apply(&self, plan: &Plan) -> Plan {
        self.apply_with(plan, |namespace| {
            self.measures.get(namespace).is_some_and(Measure::is_refused)
        })
    }

    fn apply_with(&self, plan: &Plan, is_refused: impl Fn(&str) -> bool) -> Plan {
        plan.map(|key| {
            if self.closure(key).is_some() {
                key.demoted(Enforcement::Closed)
            } else if key.namespace().is_some_and(&is_refused) {
                key.demoted(Enforcement::Refused)
            } else {
                Arc::clone(key)
            }
        })
    }

    fn closure(&self, key: &SetKey) -> Option<Resource> {
        let mut all = self.closed.iter();
        let found = all.find(|((direction, policies), _)| {
            *direction == key.direction && *policies == key.cluster_wide
        });
        found.map(|(_, lacking)| *lacking)
    }

    /// Measures the namespaces whose sets have changed.
    pub fn review(&mut self, plan: &Plan, facts: &Facts) {
        let mut wanted = BTreeMap::<Name, Sets>::new();
        for key in plan.sets().into_iter().filter(|key| self.closure(key).is_none()) {
            if let Some(namespace) = key.namespace().map(Name::from) {
                wanted.entry(namespace).or_default().insert(key);
            }
        }
        self.measures.retain(|namespace, measure| wanted.get(namespace) == Some(&measure.sets));
        let mut baselines = BTreeMap::new();
        for (namespace, sets) in wanted {
            if !self.measures.contains_key(&namespace) {
                let measure = self.measure(sets, facts, &mut baselines);
                self.measures.insert(namespace, measure);
            }
        }
    }

    /// `baselines` remembers what sets cost once their namespace is refused.
    fn measure(
        &self,
        sets: Sets,
        facts: &Facts,
        baselines: &mut BTreeMap<Sets, CostEstimate>,
    ) -> Measure {
        let refused = sets.iter().map(|key| key.demoted(Enforcement::Refused)).collect();
        let baseline = baselines
            .entry(refused)
            .or_insert_with_key(|sets| CostEstimate::of(sets, facts, NODE_BUDGET));
        let (mut usage, mut is_partial) = (Usage::default(), false);
        // Cluster-wide policies that do not fit by themselves are not the namespace's fault.
        if baseline.exceeded.is_none() {
            let work = baseline.usage.work + NAMESPACE_BUDGET.work;
            let estimate = CostEstimate::of(
                &sets,
                facts,
                Usage { entries: usize::MAX, classes: usize::MAX, work },
            );
            (usage, is_partial) =
                (estimate.usage.beyond(baseline.usage), estimate.exceeded.is_some());
        }
        let (peer_changes, taken_at) = (facts.peer_changes, self.collections);
        Measure { sets, usage, is_partial, peer_changes, taken_at, crowded_out_of: None }
    }

    /// Decides anew what must be left out for the node's rules to fit.
    pub fn make_room(&mut self, plan: &Plan, facts: &Facts) {
        self.close_what_cannot_fit(plan, facts);
        self.measures.retain(|_, measure| measure.peer_changes == facts.peer_changes);
        self.measures.values_mut().for_each(|measure| measure.crowded_out_of = None);
        self.review(plan, facts);
        let mut crowded_out = Vec::new();
        while let Some(lacking) = self.lack(plan, facts) {
            let admitted = self.measures.iter_mut().filter(|(_, measure)| !measure.is_refused());
            let (namespace, largest) = admitted
                .max_by_key(|(_, measure)| measure.share(lacking).1)
                .expect("the rules fit once every namespace is refused");
            largest.crowded_out_of = Some(lacking);
            crowded_out.push(namespace.clone());
        }
        // A namespace with a large share may have had no part in the lack.
        for namespace in crowded_out.iter().rev().skip(1) {
            self.crowd_out(namespace, None);
            self.crowd_out(namespace, self.lack(plan, facts));
        }
    }

    fn crowd_out(&mut self, namespace: &str, lacking: Option<Resource>) {
        if let Some(measure) = self.measures.get_mut(namespace) {
            measure.crowded_out_of = lacking;
        }
    }

    fn lack(&self, plan: &Plan, facts: &Facts) -> Option<Resource> {
        CostEstimate::of(&self.apply(plan).sets(), facts, NODE_BUDGET).exceeded
    }

    /// Closes the largest sets of cluster-wide rules until the others fit with every namespace refused.
    fn close_what_cannot_fit(&mut self, plan: &Plan, facts: &Facts) {
        self.closed.clear();
        loop {
            let sets = self.apply_with(plan, |_| true).sets();
            let CostEstimate { exceeded, sizes, .. } = CostEstimate::of(&sets, facts, NODE_BUDGET);
            let Some(lacking) = exceeded else { return };
            let size = |(place, key): &(usize, &Arc<SetKey>)| {
                sizes.get(place).unwrap_or(&0) + key.policies().map(|it| it.items).sum::<usize>()
            };
            let open =
                sets.iter().enumerate().filter(|(_, key)| key.enforcement != Enforcement::Closed);
            let (_, largest) = open.max_by_key(size).expect("closed sets take one entry each");
            self.closed.insert((largest.direction, largest.cluster_wide.clone()), lacking);
        }
    }

    /// Counts a collection, and makes again the decisions that are due. Says whether there were any.
    /// It measures at most one namespace, so that no ADD waits for all of them.
    pub fn age(&mut self, plan: &Plan, facts: &Facts) -> bool {
        self.collections += 1;
        let is_crowded = !self.closed.is_empty()
            || self.measures.values().any(|measure| measure.crowded_out_of.is_some());
        if is_crowded {
            let is_due = self.collections.is_multiple_of(REVIEW_EVERY);
            if is_due {
                self.make_room(plan, facts);
            }
            return is_due;
        }
        let due = self.measures.iter().filter(|(_, measure)| {
            measure.peer_changes != facts.peer_changes
                && self.collections >= measure.taken_at + REVIEW_EVERY
        });
        let first = due.min_by_key(|(_, measure)| (!measure.is_refused(), measure.taken_at));
        let Some(namespace) = first.map(|(namespace, _)| namespace.clone()) else { return false };
        self.measures.remove(&namespace);
        self.review(plan, facts);
        true
    }

    /// The policies of the node's pods that are not enforced as they are written, and why.
    pub fn refusals(&self, plan: &Plan, facts: &Facts) -> BTreeSet<(Identity, String)> {
        let (sets, mut refusals) = (plan.sets(), BTreeSet::new());
        let policies = sets.iter().flat_map(|key| key.policies());
        for policy in policies.filter(|policy| policy.flaw.is_some()).collect::<BTreeSet<_>>() {
            refusals.extend(policy.flaw.clone().map(|flaw| (policy.identity.clone(), flaw)));
        }
        for (key, lacking) in sets.iter().filter_map(|key| Some((key, self.closure(key)?))) {
            let cause = format!(
                "some pods that it selects stay isolated, because the node's cluster-wide rules need more than {} {lacking}",
                NODE_BUDGET.of(lacking)
            );
            let policies = key.cluster_wide.iter();
            refusals.extend(policies.map(|it| (it.revision.identity.clone(), cause.clone())));
        }
        let store = if plan.purpose == Purpose::Audit { &facts.audited } else { &facts.policies };
        let local: BTreeSet<_> = facts.pods.locals.values().map(|it| &*it.pod.namespace).collect();
        for (blamed, cause) in
            local.into_iter().filter_map(|namespace| self.blame(namespace, store))
        {
            let cause = format!(
                "its namespace's policies are refused, and their pods stay isolated: {cause}"
            );
            refusals.extend(blamed.into_iter().map(|policy| (policy.clone(), cause.clone())));
        }
        refusals
    }

    /// If a namespace is refused, the policies that are told so, and why.
    fn blame<'a>(
        &'a self,
        namespace: &str,
        store: &'a PolicyStore,
    ) -> Option<(Vec<&'a Identity>, String)> {
        let stored = store.by_namespace.get(namespace)?;
        if !stored.dropped.is_empty() {
            let cause = match stored.items() {
                items if items > MAX_NAMESPACE_ITEMS => format!(
                    "they list {items} items, and a namespace's limit is {MAX_NAMESPACE_ITEMS}"
                ),
                _ => format!(
                    "this one came while they listed more than {MAX_NAMESPACE_ITEMS} items, and counts again once it is changed or listed anew"
                ),
            };
            let dropped = stored.dropped.values().map(|(identity, _)| identity);
            return Some((dropped.take(BLAMED_POLICIES).collect(), cause));
        }
        let measure = self.measures.get(namespace)?;
        let cause = measure.refusal()?;
        let policies: BTreeSet<&Revision> =
            measure.sets.iter().flat_map(|key| &key.namespaced).collect();
        let mut policies = Vec::from_iter(policies);
        policies.sort_by_key(|policy| Reverse(policy.items));
        Some((
            policies.into_iter().take(BLAMED_POLICIES).map(|policy| &policy.identity).collect(),
            cause,
        ))
    }

    /// What the policies of a namespace were last measured to need on this node.
    pub fn usage(&self, namespace: &str) -> Option<Usage> {
        self.measures.get(namespace).map(|measure| measure.usage)
    }
}
