//! The rules of some pods in one direction, in the order in which they are tried.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use podlane_abi::{Ruling, service};

use crate::{
    cause::Cause,
    classes::{Classifier, PeerId, Signature},
    facts::NamedPort,
    plan::SetKey,
    policy::{Action, Direction, Kind, Policy, Ports, Rule, Tier},
    verdicts::{self, ALL_SERVICES, Effect, Span},
};

/// How many of the policies that isolate a pod are named in a denial.
const NAMED_POLICIES: usize = 3;

pub struct RuleSet {
    pub key: SetKey,
    pub steps: Vec<Step>,
    effects: Vec<Effect>,
    /// The steps that match every peer.
    general: Vec<usize>,
    /// Those of them that name a port, which each destination has a number of its own for.
    general_with_names: Vec<usize>,
    by_peer: BTreeMap<PeerId, Vec<usize>>,
}

pub struct Step {
    pub tier: Tier,
    /// Whom a denial is put down to.
    pub origin: String,
    pub rule: Rule,
}

/// A prefix of services, as [`verdicts::prefixes`] gives it, and its verdict.
pub type Entry = ((u32, u32), Ruling);

impl Step {
    fn deny_all(tier: Tier, origin: String) -> Self {
        Self { tier, origin, rule: Rule::DENY_ALL }
    }

    pub fn cause(&self, direction: Direction) -> Cause {
        Cause { policy: self.origin.clone(), direction }
    }
}

fn names<'a>(policies: impl Iterator<Item = &'a Arc<Policy>>) -> Option<String> {
    let mut names: Vec<_> = policies.map(|policy| policy.identity.to_string()).collect();
    let others = names.split_off(names.len().min(NAMED_POLICIES)).len();
    let rest = if others == 0 { String::new() } else { format!(" and {others} more") };
    (!names.is_empty()).then(|| names.join(", ") + &rest)
}

fn steps(key: &SetKey, policies: &[Arc<Policy>]) -> Vec<Step> {
    let mut rules: Vec<_> = (policies.iter())
        .flat_map(|policy| {
            policy.spec.rules(key.direction).into_iter().flatten().map(move |rule| (policy, rule))
        })
        .collect();
    // The policies come in the order of their names, which settles what is left.
    rules.sort_by_key(|(policy, rule)| {
        let is_eks = policy.identity.kind == Kind::EksClusterNetworkPolicy;
        (policy.spec.tier, policy.spec.priority, is_eks.then_some(rule.action))
    });
    let step = |(Policy { identity, spec, .. }, rule): (&Policy, &Rule)| {
        let origin = match &rule.name {
            Some(name) => format!("{identity}, rule {name}"),
            None => identity.to_string(),
        };
        Step { tier: spec.tier, origin, rule: rule.clone() }
    };
    let mut steps: Vec<_> = rules.into_iter().map(|(policy, rule)| step((policy, rule))).collect();
    let isolating = names(policies.iter().filter(|policy| policy.spec.tier == Tier::NetworkPolicy));
    steps.extend(isolating.map(|names| Step::deny_all(Tier::NetworkPolicy, names)));
    steps.extend(key.is_strict.then(|| Step::deny_all(Tier::Strict, "policy.mode strict".into())));
    steps.sort_by_key(|step| step.tier);
    steps
}

impl RuleSet {
    pub fn new(key: &SetKey, policies: &[Arc<Policy>], classifier: &mut Classifier) -> Self {
        Self::of_steps(key, steps(key, policies), classifier)
    }

    /// Stands in for a set that does not fit into the maps.
    pub fn closed(key: &SetKey, policies: &[Arc<Policy>]) -> Self {
        let origin =
            format!("{}, whose rules do not fit", names(policies.iter()).unwrap_or_default());
        Self::of_steps(key, vec![Step::deny_all(Tier::Admin, origin)], &mut Classifier::default())
    }

    fn of_steps(key: &SetKey, steps: Vec<Step>, classifier: &mut Classifier) -> Self {
        let effect = |step: &Step| match step.rule.action {
            Action::Accept => Effect::Decides(Ruling::ALLOW),
            Action::Deny => Effect::Decides(step.cause(key.direction).ruling()),
            Action::Pass => Effect::SkipsTo(steps.partition_point(|other| other.tier <= step.tier)),
        };
        let (mut general, mut general_with_names) = (Vec::new(), Vec::new());
        let mut by_peer = BTreeMap::<_, Vec<_>>::new();
        for (place, Step { rule, .. }) in steps.iter().enumerate() {
            for peer in classifier.learn(rule, key.direction) {
                by_peer.entry(peer).or_default().push(place);
            }
            if rule.peers.is_none() {
                general.push(place);
                let has_names =
                    key.direction == Direction::Egress && rule.port_names().next().is_some();
                general_with_names.extend(has_names.then_some(place));
            }
        }
        let effects = steps.iter().map(effect).collect();
        Self { key: key.clone(), steps, effects, general, general_with_names, by_peer }
    }

    /// The entries for the addresses that no rule names. They cover every service.
    pub fn general_entries(&self) -> Vec<Entry> {
        let stretches = verdicts::flatten(&self.general_spans(), &self.effects);
        let usual = stretches[0].ruling;
        let others = stretches.into_iter().filter(|stretch| stretch.ruling != usual);
        let all = [(ALL_SERVICES, usual)].into_iter();
        entries(all.chain(others.map(|stretch| (stretch.services, stretch.ruling))))
    }

    /// The entries for a class, wherever its verdicts differ from the general ones.
    pub fn entries_for(&self, class: &Signature) -> Vec<Entry> {
        let listing = class.peers.iter().filter_map(|peer| self.by_peer.get(peer)).flatten();
        let naming = self.general_with_names.iter().filter(|_| !class.ports.is_empty());
        let specific: BTreeSet<_> = listing.chain(naming).copied().collect();
        if specific.is_empty() {
            return Vec::new();
        }
        let ports =
            if self.key.direction == Direction::Egress { &class.ports } else { &self.key.ports };
        let mut spans = self.general_spans();
        spans.extend(specific.into_iter().flat_map(|place| self.spans(place, ports, false)));
        let stretches = verdicts::flatten(&spans, &self.effects).into_iter();
        let differing = stretches.filter(|stretch| stretch.ruling != stretch.general);
        entries(differing.map(|stretch| (stretch.services, stretch.ruling)))
    }

    fn general_spans(&self) -> Vec<Span> {
        self.general.iter().flat_map(|&place| self.spans(place, &self.key.ports, true)).collect()
    }

    /// `named` are the ports of the connection's destination.
    fn spans(&self, rule: usize, named: &[NamedPort], is_general: bool) -> Vec<Span> {
        let span = |services| Span { services, rule, is_general };
        let Some(listed) = &self.steps[rule].rule.ports else { return vec![span(ALL_SERVICES)] };
        let between =
            |protocol, first, last| span(service(protocol, first)..service(protocol, last) + 1);
        let mut spans = Vec::new();
        for ports in listed {
            match ports {
                Ports::Range { protocol, numbers } => {
                    spans.push(between(*protocol, *numbers.start(), *numbers.end()));
                }
                Ports::Named { protocol, name } => {
                    let is_meant = |port: &&NamedPort| {
                        *port.name == **name
                            && protocol.is_none_or(|protocol| protocol == port.protocol)
                    };
                    spans.extend(
                        named
                            .iter()
                            .filter(is_meant)
                            .map(|port| between(port.protocol, port.number, port.number)),
                    );
                }
            }
        }
        spans
    }
}

fn entries(stretches: impl Iterator<Item = (Range<u32>, Ruling)>) -> Vec<Entry> {
    let split =
        |(services, ruling)| verdicts::prefixes(services).map(move |prefix| (prefix, ruling));
    stretches.flat_map(split).collect()
}
