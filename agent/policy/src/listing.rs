//! The rules in force, in words.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use podlane_abi::{Ruling, protocol};
use serde::{Deserialize, Serialize};

use crate::{
    cause::Cause,
    objects::NamedPort,
    policy::{Action, Direction, Identity, Namespaces, Peer, PodSelector, Ports, Tier},
    rule_set::{RuleSet, Step},
    tables::set_number,
};

/// What stands in place of a policy's name in a rule that podlane adds by itself.
const EXEMPTION: &str = "exemption";

/// The rule sets of one generation. A rule that several sets have is held once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub generation: u32,
    rules: Vec<ListedRule>,
    sets: BTreeMap<u32, Vec<usize>>,
    /// For each ingress set, those of its pods' ports that its rules name.
    #[serde(default)]
    named_ports: BTreeMap<u32, Vec<NamedPort>>,
    #[serde(default)]
    refusals: Vec<ListedRefusal>,
    /// The sets that the audited policies would change, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Box<Self>>,
}

/// A policy that is not enforced as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedRefusal {
    pub policy: String,
    /// Absent for a policy of the whole cluster.
    pub namespace: Option<String>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListedRule {
    pub direction: Direction,
    pub tier: Tier,
    pub policy: String,
    pub action: Action,
    /// Absent if any will do.
    pub peers: Option<Vec<String>>,
    pub ports: Option<Vec<String>>,
}

impl ListedRule {
    /// Whether podlane has added it by itself.
    pub fn is_exemption(&self) -> bool {
        self.policy == EXEMPTION
    }
}

impl Listing {
    pub(crate) fn of(
        generation: u32,
        sets: &[RuleSet],
        refusals: &BTreeSet<(Identity, String)>,
    ) -> Self {
        let (mut listing, mut places) = (Self { generation, ..Self::default() }, BTreeMap::new());
        for (place, set) in sets.iter().enumerate() {
            let listed = set.steps.iter().map(|step| {
                *places.entry(Arc::as_ptr(&step.rule)).or_insert_with(|| {
                    listing.rules.push(describe(step, set.key.direction));
                    listing.rules.len() - 1
                })
            });
            listing.sets.insert(set_number(place), listed.collect());
            if set.key.direction == Direction::Ingress {
                listing.named_ports.insert(set_number(place), set.key.ports.clone());
            }
        }
        listing.refusals.extend(refusals.iter().map(|(policy, reason)| ListedRefusal {
            policy: policy.to_string(),
            namespace: policy.namespace.clone(),
            reason: reason.clone(),
        }));
        listing
    }

    pub(crate) fn with_audit(mut self, mut audit: Option<Self>) -> Self {
        self.refusals.extend(audit.iter_mut().flat_map(|audit| audit.refusals.drain(..)));
        Self { audit: audit.map(Box::new), ..self }
    }

    /// A set's rules, in the order in which they are tried.
    pub fn rules(&self, set: u32) -> impl Iterator<Item = &ListedRule> {
        self.sets.get(&set).into_iter().flatten().filter_map(|&place| self.rules.get(place))
    }

    /// A set's rules with the exemptions that the programs make, each where it takes effect. A port
    /// name that the set's pods lack is marked.
    pub fn enforced(&self, set: u32) -> Vec<ListedRule> {
        let mut rules: Vec<_> = self.rules(set).cloned().collect();
        let Some(direction) = rules.first().map(|rule| rule.direction) else { return rules };
        let exemption = |tier, peer: &str| ListedRule {
            direction,
            tier,
            policy: EXEMPTION.into(),
            action: Action::Accept,
            peers: Some(vec![peer.into()]),
            ports: None,
        };
        if let Some(own) = self.named_ports.get(&set) {
            let ports = rules.iter_mut().flat_map(|rule| rule.ports.iter_mut().flatten());
            ports.filter(|port| is_lacking(port, own)).for_each(|port| *port += " (no such port)");
        }
        let isolates = |rule: &ListedRule| {
            rule.action == Action::Deny && matches!(rule.tier, Tier::NetworkPolicy | Tier::Strict)
        };
        if direction == Direction::Ingress {
            rules.insert(0, exemption(Tier::Admin, "its node"));
        } else if let Some(place) = rules.iter().position(isolates) {
            rules.insert(place, exemption(rules[place].tier, "its node's primary address"));
        }
        rules.insert(0, exemption(Tier::Admin, "itself, unless through a Service"));
        rules
    }

    /// What is not enforced as it is written, of the cluster-wide policies and those of one namespace.
    pub fn refusals(&self, namespace: &str) -> impl Iterator<Item = &ListedRefusal> {
        let all = self.refusals.iter();
        all.filter(move |refusal| refusal.namespace.as_ref().is_none_or(|own| own == namespace))
    }

    /// Everything that a denial can be put down to.
    pub fn causes(&self) -> BTreeMap<Ruling, Cause> {
        let all = self.rules.iter().chain(self.audit.iter().flat_map(|audit| &audit.rules));
        let denying = all.filter(|rule| rule.action == Action::Deny);
        let causes =
            denying.map(|rule| Cause { policy: rule.policy.clone(), direction: rule.direction });
        causes.map(|cause| (cause.ruling(), cause)).collect()
    }
}

fn describe(Step { tier, origin, rule }: &Step, direction: Direction) -> ListedRule {
    ListedRule {
        direction,
        tier: *tier,
        policy: origin.name(rule),
        action: rule.action,
        peers: rule.peers.as_ref().map(|peers| peers.iter().map(peer).collect()),
        ports: rule.ports.as_ref().map(|listed| listed.iter().map(ports).collect()),
    }
}

fn peer(peer: &Peer) -> String {
    match peer {
        Peer::Pods(PodSelector { namespaces, pods }) => {
            let pods = if pods.is_empty() { "all pods".to_owned() } else { format!("pods {pods}") };
            match namespaces {
                Namespaces::Named(name) => format!("{pods} in {name}"),
                Namespaces::Matching(all) if all.is_empty() => format!("{pods} in any namespace"),
                Namespaces::Matching(selector) => format!("{pods} in namespaces {selector}"),
            }
        }
        Peer::Domain(name) => name.to_string(),
        Peer::Nodes(all) if all.is_empty() => "all nodes".to_owned(),
        Peer::Nodes(selector) => format!("nodes {selector}"),
        Peer::Block { range, except } if except.is_empty() => range.to_string(),
        Peer::Block { range, except } => {
            let holes: Vec<_> = except.iter().map(ToString::to_string).collect();
            format!("{range} except {}", holes.join(" and "))
        }
    }
}

fn word(protocol: u8) -> &'static str {
    match protocol {
        protocol::TCP => "tcp",
        protocol::UDP => "udp",
        _ => "sctp",
    }
}

/// Whether `listed`, as [`ports`] gives it, is a name that none of `own` has. Every name has a letter.
fn is_lacking(listed: &str, own: &[NamedPort]) -> bool {
    let (name, protocol) = listed.split_once('/').map_or((listed, None), |(a, b)| (a, Some(b)));
    let is_meant = |port: &NamedPort| {
        *port.name == *name && protocol.is_none_or(|protocol| protocol == word(port.protocol))
    };
    !["tcp", "udp", "sctp"].contains(&listed)
        && name.contains(char::is_alphabetic)
        && !own.iter().any(is_meant)
}

fn ports(ports: &Ports) -> String {
    match ports {
        Ports::Range { protocol, numbers } => match numbers.clone().into_inner() {
            (0, u16::MAX) => word(*protocol).to_owned(),
            (first, last) if first == last => format!("{first}/{}", word(*protocol)),
            (first, last) => format!("{first}-{last}/{}", word(*protocol)),
        },
        Ports::Named { protocol: Some(protocol), name } => format!("{name}/{}", word(*protocol)),
        Ports::Named { protocol: None, name } => name.clone(),
    }
}
