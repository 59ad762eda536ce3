//! Whether the firewall has a rule that the fast path would skip.

use std::mem;

use ipnet::IpNet;
use podlane_abi::IpFamily;

use super::{
    known,
    ruleset::{Condition, Effect, Ruleset},
};

/// What is known about every packet that takes the fast path.
pub struct FastTraffic<'a> {
    pub family: IpFamily,
    /// It passes only these links, and those whose names begin with `veth_prefix`.
    pub links: Vec<&'a str>,
    pub veth_prefix: &'a str,
    /// None of its addresses is in one of these.
    pub stack_ranges: &'a [IpNet],
}

impl FastTraffic<'_> {
    /// `rules_marks` are the bits of the mark that the firewall's own rules set. A rule that sets one on
    /// this traffic is an objection by itself, so the rules that test it need not be.
    fn may_meet(&self, condition: &Condition, rules_marks: u32) -> bool {
        match condition {
            // In this family's header, those bytes are not an address.
            Condition::Address(range) if !self.family.has(range.addr()) => true,
            Condition::Address(range) => {
                !self.stack_ranges.iter().any(|outer| outer.contains(range))
            }
            Condition::Link(name) => {
                name.starts_with(self.veth_prefix) || self.links.contains(&name.as_str())
            }
            Condition::LinkPrefix(prefix) => {
                prefix.starts_with(self.veth_prefix)
                    || self
                        .links
                        .iter()
                        .chain([&self.veth_prefix])
                        .any(|name| name.starts_with(prefix))
            }
            Condition::Family(family) => *family == self.family,
            Condition::Mark(bits) => bits & rules_marks == 0,
            Condition::LocalSocket => false,
            Condition::Protocol(_) | Condition::DestinationPort(_) | Condition::Invalid => true,
        }
    }
}

impl Ruleset {
    /// Why `traffic` must not skip these rules, if it must not.
    pub fn objection(&self, traffic: &FastTraffic<'_>) -> Option<String> {
        let chains = match self {
            Self::Chains(chains) => chains,
            Self::WithIpsec(_) => return Some("the node has IPsec policies".to_owned()),
            Self::Unreadable(error) => {
                return Some(format!("the firewall cannot be read: {error}"));
            }
        };
        let mut pending: Vec<_> = (0..chains.len())
            .rev()
            .filter(|&at| chains[at].is_hooked && chains[at].table.sees(traffic.family))
            .collect();
        let of_family = chains.iter().filter(|chain| chain.table.sees(traffic.family));
        let rules_marks = of_family.flat_map(|chain| &chain.rules).fold(0, |bits, rule| {
            if let Effect::SetMark(set) = rule.effect { bits | set } else { bits }
        });
        let mut is_seen = vec![false; chains.len()];
        while let Some(chain) = pending.pop().map(|at| &chains[at]) {
            if chain.drops_by_default {
                return Some(format!("{chain} drops packets by default"));
            }
            let matching = chain
                .rules
                .iter()
                .filter(|rule| rule.conditions.iter().all(|c| traffic.may_meet(c, rules_marks)));
            for rule in matching {
                match &rule.effect {
                    Effect::None | Effect::Marker(_) => {}
                    // In `nat`, accepting a packet spares it the translations that follow.
                    Effect::Accept | Effect::Return if chain.table.name != "nat" => {}
                    Effect::Return if !chain.is_hooked => {}
                    Effect::Jump(name) if known::is_chain(&chain.table.name, name) => {}
                    Effect::Jump(name) | Effect::Goto(name)
                        if !(chain.is_hooked && chain.table.name == "nat")
                            || matches!(rule.effect, Effect::Jump(_)) =>
                    {
                        let next = chains.position(&chain.table, name);
                        pending.extend(next.filter(|&at| !mem::replace(&mut is_seen[at], true)));
                    }
                    _ => {
                        return Some(format!("{chain} has a rule that may apply to pods"));
                    }
                }
            }
        }
        None
    }
}
