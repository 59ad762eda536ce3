//! The owner's rules that keep a connection from being translated.
//!
//! aws-node's SNAT and portmap's DNAT are rules of iptables, so an earlier rule can stop them. podlane's
//! are elsewhere, and have to be told.

use std::{collections::BTreeSet, net::IpAddr};

use podlane_abi::{IpFamily, wide::FrontendKey};

use super::ruleset::{Chains, Condition, Effect, Marker, Rule, Ruleset, Table};

/// Where iptables keeps its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Iptables {
    Legacy,
    Nft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NatHook {
    /// A rule that accepts a packet here keeps it from host ports.
    Prerouting,
    /// One here exempts it from SNAT.
    Postrouting,
}

/// A built-in chain of iptables' `nat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NatChain {
    pub iptables: Iptables,
    pub family: IpFamily,
    pub hook: NatHook,
}

impl NatChain {
    /// Those in which aws-node or portmap would translate. aws-node has no SNAT in IPv6.
    pub fn all() -> impl Iterator<Item = Self> {
        let (v4, v6) = (IpFamily::V4, IpFamily::V6);
        let places =
            [(v4, NatHook::Prerouting), (v6, NatHook::Prerouting), (v4, NatHook::Postrouting)];
        let in_each = move |iptables| places.map(|(family, hook)| Self { iptables, family, hook });
        [Iptables::Legacy, Iptables::Nft].into_iter().flat_map(in_each)
    }

    pub fn name(self) -> &'static str {
        if self.hook == NatHook::Prerouting { "PREROUTING" } else { "POSTROUTING" }
    }

    fn table(self) -> Table {
        let family = match self.iptables {
            Iptables::Legacy => Table::legacy(self.family),
            Iptables::Nft => Table::nftables(self.family),
        };
        Table { family, name: "nat".into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    /// The chains that may accept a packet before their end.
    pub accepting: BTreeSet<NatChain>,
    /// The chains that have a [`Marker`].
    pub marked: BTreeSet<NatChain>,
    /// The chains that have both, and accept no packet before the first.
    pub enclosed: BTreeSet<NatChain>,
    /// Some forwarded packets may be kept from conntrack, and so from SNAT.
    pub has_untracked_forwarding: bool,
    /// The single ports of the node's own addresses that are kept from conntrack.
    pub untracked_ports: BTreeSet<FrontendKey>,
}

impl Exemptions {
    pub fn of(ruleset: &Ruleset, is_nodes: impl Fn(IpAddr) -> bool) -> Self {
        let (chains, mut found) = (ruleset.chains(), Self::default());
        for place in NatChain::all() {
            let table = place.table();
            let Some(chain) = chains.find(&table, place.name()) else {
                continue;
            };
            let [first, last] = Marker::BOTH.map(|marker| {
                chain.rules.iter().position(|it| it.effect == Effect::Marker(marker))
            });
            let accepts_before = |end| may_accept(&chains, &table, &chain.rules[..end]);
            found.accepting.extend(accepts_before(chain.rules.len()).then_some(place));
            found.marked.extend(first.or(last).map(|_| place));
            found.enclosed.extend(last.and(first).filter(|&it| !accepts_before(it)).map(|_| place));
        }
        let rules = chains.iter().flat_map(|chain| &chain.rules);
        for rule in rules.filter(|rule| rule.effect == Effect::Untrack) {
            let (address, port) = destination(rule);
            match address.filter(|&address| is_nodes(address)) {
                Some(address) => (found.untracked_ports)
                    .extend(port.map(|(port, protocol)| FrontendKey::new(address, port, protocol))),
                None => found.has_untracked_forwarding = true,
            }
        }
        found
    }

    /// Whether some chain lacks the markers that it needs, or has ones that it does not need.
    pub fn has_misplaced_markers(&self) -> bool {
        !self.accepting.is_subset(&self.enclosed) || !self.marked.is_subset(&self.accepting)
    }

    /// Whether a pod's packet may rightly come out of the stack without the SNAT that its range needs.
    pub fn may_skip_snat(&self) -> bool {
        self.has_untracked_forwarding
            || self.accepting.iter().any(|it| it.hook == NatHook::Postrouting)
    }
}

/// Whether one of a built-in chain's `rules` can let a packet leave that chain untranslated.
fn may_accept(chains: &Chains, table: &Table, rules: &[Rule]) -> bool {
    let (mut pending, mut seen) = (vec![(rules, true)], BTreeSet::new());
    while let Some((rules, are_built_in)) = pending.pop() {
        for rule in rules {
            match &rule.effect {
                Effect::Accept => return true,
                Effect::Return | Effect::Goto(_) if are_built_in => return true,
                Effect::Jump(name) | Effect::Goto(name) if seen.insert(name) => {
                    let next = chains.find(table, name);
                    pending.extend(next.map(|chain| (&chain.rules[..], false)));
                }
                _ => {}
            }
        }
    }
    false
}

/// The one address that a rule names, and its one port with that port's protocol.
fn destination(rule: &Rule) -> (Option<IpAddr>, Option<(u16, u8)>) {
    let (mut address, mut ip_protocol, mut port) = (None, None, None);
    for condition in &rule.conditions {
        match *condition {
            Condition::Address(range) if range.prefix_len() == range.max_prefix_len() => {
                address = Some(range.addr());
            }
            Condition::Protocol(number) => ip_protocol = Some(number),
            Condition::DestinationPort(number) => port = Some(number),
            _ => {}
        }
    }
    (address, port.zip(ip_protocol))
}
