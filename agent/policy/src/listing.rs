//! The rules in force, in words.

use std::collections::BTreeMap;

use podlane_abi::{Ruling, protocol};
use serde::{Deserialize, Serialize};

use crate::{
    cause::Cause,
    policy::{Action, Direction, Namespaces, Peer, PodSelector, Ports, Tier},
    program::set_number,
    rule_set::{RuleSet, Step},
};

/// The rule sets of one generation. A rule that several sets have is held once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub generation: u32,
    rules: Vec<ListedRule>,
    sets: BTreeMap<u32, Vec<usize>>,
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

impl Listing {
    pub(crate) fn of(generation: u32, sets: &[RuleSet]) -> Self {
        let (mut listing, mut places) = (Self { generation, ..Self::default() }, BTreeMap::new());
        for (place, set) in sets.iter().enumerate() {
            let listed = set.steps.iter().map(|step| {
                *places.entry(describe(step, set.key.direction)).or_insert_with_key(
                    |rule: &ListedRule| {
                        listing.rules.push(rule.clone());
                        listing.rules.len() - 1
                    },
                )
            });
            listing.sets.insert(set_number(place), listed.collect());
        }
        listing
    }

    /// A set's rules, in the order in which they are tried.
    pub fn rules(&self, set: u32) -> impl Iterator<Item = &ListedRule> {
        self.sets.get(&set).into_iter().flatten().filter_map(|&place| self.rules.get(place))
    }

    /// Everything that a denial can be put down to.
    pub fn causes(&self) -> BTreeMap<Ruling, Cause> {
        let denying = self.rules.iter().filter(|rule| rule.action == Action::Deny);
        let causes =
            denying.map(|rule| Cause { policy: rule.policy.clone(), direction: rule.direction });
        causes.map(|cause| (cause.ruling(), cause)).collect()
    }
}

fn describe(Step { tier, origin, rule }: &Step, direction: Direction) -> ListedRule {
    ListedRule {
        direction,
        tier: *tier,
        policy: origin.clone(),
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
        Peer::Nodes(all) if all.is_empty() => "all nodes".to_owned(),
        Peer::Nodes(selector) => format!("nodes {selector}"),
        Peer::Block { range, except } if except.is_empty() => range.to_string(),
        Peer::Block { range, except } => {
            let holes: Vec<_> = except.iter().map(ToString::to_string).collect();
            format!("{range} except {}", holes.join(" and "))
        }
    }
}

fn ports(ports: &Ports) -> String {
    let word = |number: u8| match number {
        protocol::TCP => "tcp",
        protocol::UDP => "udp",
        _ => "sctp",
    };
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
