//! The owner's rules that keep a connection from being translated.
//!
//! aws-node's SNAT and kube-proxy's DNAT are rules of iptables, so an earlier rule can stop them. podlane's
//! are elsewhere, and have to be told.

use std::{collections::BTreeSet, net::IpAddr};

use podlane_abi::{IpFamily, wide::FrontendKey};

use super::ruleset::{Chain, Condition, Effect, Rule, Ruleset, Table};

/// Where iptables keeps its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Iptables {
    Legacy,
    Nft,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    /// Those whose `nat POSTROUTING` may accept a packet before its end.
    pub accepting: BTreeSet<Iptables>,
    /// Those that have podlane's marker there.
    pub marked: BTreeSet<Iptables>,
    /// Some forwarded packets may be kept from conntrack, and so from SNAT.
    pub has_untracked_forwarding: bool,
    /// The single ports of the node's own addresses that are kept from conntrack.
    pub untracked_ports: BTreeSet<FrontendKey>,
}

impl Exemptions {
    pub fn of(ruleset: &Ruleset, is_nodes: impl Fn(IpAddr) -> bool) -> Self {
        let (chains, mut found) = (ruleset.chains(), Self::default());
        for (iptables, family) in
            [(Iptables::Legacy, Table::legacy(IpFamily::V4)), (Iptables::Nft, "ip")]
        {
            let is_it = |chain: &&Chain| {
                (chain.table.family, &*chain.table.name, &*chain.name)
                    == (family, "nat", "POSTROUTING")
            };
            let Some(postrouting) = chains.iter().find(is_it) else { continue };
            if postrouting.rules.iter().any(|rule| rule.effect == Effect::SnatMarker) {
                found.marked.insert(iptables);
            }
            if may_accept(chains, postrouting) {
                found.accepting.insert(iptables);
            }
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

    /// Whether a pod's packet may rightly come out of the stack without the SNAT that its range needs.
    pub fn may_skip_snat(&self) -> bool {
        self.has_untracked_forwarding || !self.accepting.is_empty()
    }
}

/// Whether a packet can leave a built-in chain, untranslated, before its last rule.
fn may_accept(chains: &[Chain], built_in: &Chain) -> bool {
    let (mut pending, mut seen) = (vec![built_in], BTreeSet::new());
    while let Some(chain) = pending.pop() {
        for rule in &chain.rules {
            match &rule.effect {
                Effect::Accept => return true,
                Effect::Return | Effect::Goto(_) if chain.is_hooked => return true,
                Effect::Jump(name) | Effect::Goto(name) if seen.insert(name) => {
                    pending.extend(chains.iter().find(|it| it.is_named(&chain.table, name)));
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
