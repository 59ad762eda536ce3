//! The rules of some pods in one direction, in the order in which they are tried.

use std::sync::Arc;

use podlane_abi::{Ruling, service};

use crate::{
    budget::{Exceeded, Meter},
    cause::Cause,
    objects::NamedPort,
    plan::{Enforcement, SetKey},
    policy::{Action, Direction, Kind, Policy, Ports, Rule, Tier},
    store::Revision,
    verdicts::{self, ALL_SERVICES, Effect, Span, Stretch, Verdict},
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
    pub origin: DenialAuthor,
    pub rule: Arc<Rule>,
}

/// Whom a step's denial is put down to.
pub enum DenialAuthor {
    Policy(Arc<Policy>),
    /// No policy has written this step.
    Implied(String),
}

/// A prefix of services, as [`verdicts::prefixes`] gives it, and its verdict.
pub type Entry = ((u32, u32), Ruling);

impl DenialAuthor {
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
        Self { tier, origin: DenialAuthor::Implied(origin), rule: Arc::new(Rule::DENY_ALL) }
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
    let isolating = match key.enforcement {
        Enforcement::AsWritten => {
            (!key.namespaced.is_empty()).then(|| names(key.namespaced.iter()))
        }
        Enforcement::Refused => Some("the refused policies of the pod's namespace".to_owned()),
        Enforcement::Closed => {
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
        origin: DenialAuthor::Policy(Arc::clone(&revision.policy)),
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
        covering(verdicts::flatten(&self.general_spans(), &self.effects))
    }

    pub fn general_spans(&self) -> Vec<Span> {
        self.general.concat()
    }

    /// What it can deny a connection for.
    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        self.denying_steps().map(|step| step.cause(self.key.direction))
    }

    /// The denials that keep a pod from its own node too. Mere isolation does not.
    pub fn cluster_wide_egress_denials(&self) -> impl Iterator<Item = Ruling> {
        let binds = |step: &&Step| {
            self.key.direction == Direction::Egress
                && matches!(step.tier, Tier::Admin | Tier::Baseline)
        };
        self.denying_steps().filter(binds).map(|step| step.cause(Direction::Egress).ruling())
    }

    fn denying_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| step.rule.action == Action::Deny)
    }

    /// The verdicts for every service, for a peer that matches just the steps at `places` and has the
    /// named `ports`. What those steps leave open is [`Ruling::UNDECIDED`].
    pub fn verdicts(
        &self,
        places: Vec<usize>,
        ports: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Verdict>, Exceeded> {
        let ports = if self.key.direction == Direction::Egress { ports } else { &self.key.ports };
        let mut spans = self.spans(places.into_iter(), ports, meter)?;
        spans.push(Span { services: ALL_SERVICES, rule: self.effects.len(), is_general: false });
        let effects = [&self.effects[..], &[Effect::Decides(Ruling::UNDECIDED)]].concat();
        let stretches = verdicts::flatten(&spans, &effects).into_iter();
        Ok(stretches.map(|stretch| (stretch.services, stretch.ruling)).collect())
    }

    /// The entries for a class that matches the steps at `places` and has the named `ports`, wherever
    /// its verdicts differ from the general ones.
    pub fn entries_for(
        &self,
        places: impl Iterator<Item = usize>,
        ports: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Entry>, Exceeded> {
        let spans = self.spans_with_general(places, ports, meter)?;
        Ok(differing(verdicts::flatten(&spans, &self.effects)))
    }

    /// The spans of the steps at `places`, and the general ones that overlap them.
    pub fn spans_with_general(
        &self,
        places: impl Iterator<Item = usize>,
        ports: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Span>, Exceeded> {
        let ports = if self.key.direction == Direction::Egress { ports } else { &self.key.ports };
        let mut spans = self.spans(places, ports, meter)?;
        spans.sort_unstable_by_key(|span| span.services.start);
        let general: Vec<_> =
            self.general.iter().flat_map(|tier| verdicts::overlapping(tier, &spans)).collect();
        meter.work(WORK_PER_SPAN * general.len())?;
        spans.extend(general);
        Ok(spans)
    }

    /// The services of the steps at `places`. `named` are the ports of the connection's destination.
    pub fn spans(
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

/// The entries for stretches that cover every service.
pub fn covering(stretches: Vec<Stretch>) -> Vec<Entry> {
    covering_entries(stretches.into_iter().map(|it| (it.services, it.ruling)).collect())
}

/// The entries for the stretches whose value is not the general one.
pub fn differing(stretches: Vec<Stretch>) -> Vec<Entry> {
    let differing = stretches.into_iter().filter(|stretch| stretch.ruling != stretch.general);
    entries(differing.map(|stretch| (stretch.services, stretch.ruling)))
}

/// The entries for verdicts that cover every service. The first verdict takes just one.
pub fn covering_entries(verdicts: Vec<Verdict>) -> Vec<Entry> {
    let usual = verdicts[0].1;
    let others = verdicts.into_iter().filter(|(_, ruling)| *ruling != usual);
    entries([(ALL_SERVICES, usual)].into_iter().chain(others))
}

pub fn entries(stretches: impl Iterator<Item = Verdict>) -> Vec<Entry> {
    let split =
        |(services, ruling)| verdicts::prefixes(services).map(move |prefix| (prefix, ruling));
    stretches.flat_map(split).collect()
}
