//! The rules of some pods in one direction, in the order in which they are tried.

use std::{ops::Range, sync::Arc};

use podlane_abi::{Ruling, service};

use crate::{
    budget::{Exceeded, Meter},
    cause::Cause,
    facts::NamedPort,
    plan::{SetKey, Standing},
    policy::{Action, Direction, Kind, Policy, Ports, Rule, Tier},
    store::Revision,
    verdicts::{self, ALL_SERVICES, Effect, Span},
};

/// How many of the policies that isolate a pod are named in a denial.
const NAMED_POLICIES: usize = 3;
/// The work of putting one rule in its place in a set.
const WORK_PER_STEP: usize = 4;
/// The work of flattening one span of services.
const WORK_PER_SPAN: usize = 8;

pub struct RuleSet {
    pub key: Arc<SetKey>,
    pub steps: Vec<Step>,
    effects: Vec<Effect>,
    /// For each tier, where each of its rules that match every peer is the first to match.
    general: Vec<Vec<Span>>,
}

pub struct Step {
    pub tier: Tier,
    pub origin: Origin,
    pub rule: Arc<Rule>,
}

/// Whom a step's denial is put down to.
pub enum Origin {
    Policy(Arc<Policy>),
    /// No policy has written this step.
    Implied(String),
}

/// A prefix of services, as [`verdicts::prefixes`] gives it, and its verdict.
pub type Entry = ((u32, u32), Ruling);

impl Origin {
    pub fn name(&self, rule: &Rule) -> String {
        match (self, &rule.name) {
            (Self::Policy(policy), Some(name)) => format!("{}, rule {name}", policy.identity),
            (Self::Policy(policy), None) => policy.identity.to_string(),
            (Self::Implied(text), _) => text.clone(),
        }
    }
}

impl Step {
    fn deny_all(tier: Tier, origin: String) -> Self {
        Self { tier, origin: Origin::Implied(origin), rule: Arc::new(Rule::DENY_ALL) }
    }

    pub fn cause(&self, direction: Direction) -> Cause {
        Cause { policy: self.origin.name(&self.rule), direction }
    }
}

fn names<'a>(mut policies: impl Iterator<Item = &'a Revision>) -> String {
    let named = policies.by_ref().take(NAMED_POLICIES).map(|policy| policy.identity.to_string());
    let named = named.collect::<Vec<_>>().join(", ");
    match policies.count() {
        0 => named,
        others => format!("{named} and {others} more"),
    }
}

fn steps(key: &SetKey) -> Vec<Step> {
    let isolating = match key.standing {
        Standing::AsWritten => (!key.namespaced.is_empty()).then(|| names(key.namespaced.iter())),
        Standing::Refused => Some("the refused policies of the pod's namespace".to_owned()),
        Standing::Closed => {
            let origin = format!("{}, whose rules do not fit", names(key.policies()));
            return vec![Step::deny_all(Tier::Admin, origin)];
        }
    };
    let mut rules: Vec<_> = key.rules().collect();
    // The policies come in the order of their names, which settles what is left.
    rules.sort_by_key(|(policy, rule)| {
        let is_eks = policy.identity.kind == Kind::EksClusterNetworkPolicy;
        (policy.spec.tier, policy.spec.priority, is_eks.then_some(rule.action))
    });
    let step = |(revision, rule): (&Revision, &Arc<Rule>)| Step {
        tier: revision.spec.tier,
        origin: Origin::Policy(Arc::clone(&revision.policy)),
        rule: Arc::clone(rule),
    };
    let mut steps: Vec<_> = rules.into_iter().map(step).collect();
    steps.extend(isolating.map(|names| Step::deny_all(Tier::NetworkPolicy, names)));
    steps.extend(key.is_strict.then(|| Step::deny_all(Tier::Strict, "policy.mode strict".into())));
    steps.sort_by_key(|step| step.tier);
    steps
}

impl RuleSet {
    pub fn new(key: &Arc<SetKey>, meter: &mut Meter) -> Result<Self, Exceeded> {
        let steps = steps(key);
        meter.work(WORK_PER_STEP * steps.len() + key.namespaced.len())?;
        let effect = |step: &Step| match step.rule.action {
            Action::Accept => Effect::Decides(Ruling::ALLOW),
            Action::Deny => Effect::Decides(step.cause(key.direction).ruling()),
            Action::Pass => Effect::SkipsTo(steps.partition_point(|other| other.tier <= step.tier)),
        };
        let effects = steps.iter().map(effect).collect();
        let mut set = Self { key: Arc::clone(key), steps, effects, general: Vec::new() };
        let general: Vec<_> =
            (0..set.steps.len()).filter(|&place| set.steps[place].rule.peers.is_none()).collect();
        for tier in general.chunk_by(|&a, &b| set.steps[a].tier == set.steps[b].tier) {
            let spans = set.spans(tier.iter().copied(), &key.ports, meter)?;
            set.general.push(verdicts::first_matches(&spans));
        }
        Ok(set)
    }

    /// The entries for the addresses that no rule names. They cover every service.
    pub fn general_entries(&self) -> Vec<Entry> {
        let stretches = verdicts::flatten(&self.general.concat(), &self.effects);
        let usual = stretches[0].ruling;
        let others = stretches.into_iter().filter(|stretch| stretch.ruling != usual);
        let all = [(ALL_SERVICES, usual)].into_iter();
        entries(all.chain(others.map(|stretch| (stretch.services, stretch.ruling))))
    }

    /// The entries for a class that matches the steps at `places` and has the named `ports`, wherever
    /// its verdicts differ from the general ones.
    pub fn entries_for(
        &self,
        places: impl Iterator<Item = usize>,
        ports: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Entry>, Exceeded> {
        let ports = if self.key.direction == Direction::Egress { ports } else { &self.key.ports };
        let mut spans = self.spans(places, ports, meter)?;
        spans.sort_unstable_by_key(|span| span.services.start);
        let general: Vec<_> =
            self.general.iter().flat_map(|tier| verdicts::overlapping(tier, &spans)).collect();
        meter.work(WORK_PER_SPAN * general.len())?;
        spans.extend(general);
        let stretches = verdicts::flatten(&spans, &self.effects).into_iter();
        let differing = stretches.filter(|stretch| stretch.ruling != stretch.general);
        Ok(entries(differing.map(|stretch| (stretch.services, stretch.ruling))))
    }

    /// The services of the steps at `places`. `named` are the ports of the connection's destination.
    fn spans(
        &self,
        places: impl Iterator<Item = usize>,
        named: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Span>, Exceeded> {
        let mut spans = Vec::new();
        for rule in places {
            let span = |services| Span { services, rule, is_general: false };
            let Some(listed) = &self.steps[rule].rule.ports else {
                meter.work(WORK_PER_SPAN)?;
                spans.push(span(ALL_SERVICES));
                continue;
            };
            let between =
                |protocol, first, last| span(service(protocol, first)..service(protocol, last) + 1);
            for ports in listed {
                let before = spans.len();
                match ports {
                    Ports::Range { protocol, numbers } => {
                        spans.push(between(*protocol, *numbers.start(), *numbers.end()));
                    }
                    Ports::Named { protocol, name } => {
                        meter.work(1 + named.len())?;
                        let meant = named.iter().filter(|port| {
                            *port.name == **name && protocol.is_none_or(|own| own == port.protocol)
                        });
                        spans.extend(meant.map(|it| between(it.protocol, it.number, it.number)));
                    }
                }
                meter.work(WORK_PER_SPAN * (spans.len() - before))?;
            }
        }
        Ok(spans)
    }
}

fn entries(stretches: impl Iterator<Item = (Range<u32>, Ruling)>) -> Vec<Entry> {
    let split =
        |(services, ruling)| verdicts::prefixes(services).map(move |prefix| (prefix, ruling));
    stretches.flat_map(split).collect()
}
