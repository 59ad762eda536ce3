//! The little that podlane reads of a rule, and the judgement of it.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use ipnet::IpNet;
use podlane_abi::IpFamily;

use super::known;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ruleset {
    /// The chains that forwarded packets can reach, apart from the known ones.
    Chains(Vec<Chain>),
    /// The chains of a node that also has IPsec policies.
    WithIpsec(Vec<Chain>),
    Unreadable(String),
}

impl Default for Ruleset {
    fn default() -> Self {
        Self::Chains(Vec::new())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// `legacy iptables`, `legacy ip6tables`, or an nftables family.
    pub family: &'static str,
    pub name: String,
}

impl Table {
    pub fn legacy(family: IpFamily) -> &'static str {
        family.pick("legacy iptables", "legacy ip6tables")
    }

    /// Whether its chains may see packets of this family.
    pub fn sees(&self, family: IpFamily) -> bool {
        let other = family.pick(IpFamily::V6, IpFamily::V4);
        ![Self::legacy(other), other.pick("ip", "ip6")].contains(&self.family)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    /// The kernel hands it the packets that it forwards.
    pub is_hooked: bool,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

impl fmt::Display for Chain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Table { family, name } = &self.table;
        write!(formatter, "the chain {:?} of the table {name:?} ({family})", self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// Some of the conditions that a packet must meet. The rule may have others.
    pub conditions: Vec<Condition>,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Its source, or its destination, is in this range.
    Address(IpNet),
    /// It comes from, or goes to, the link with this name.
    Link(String),
    /// The packet is on any link whose name begins with this.
    LinkPrefix(String),
    Family(IpFamily),
}

impl Condition {
    /// The address and its mask stand at the start of these bytes.
    pub fn address(family: IpFamily, address: &[u8], mask: &[u8]) -> Option<Self> {
        let read = |bytes: &[u8]| match family {
            IpFamily::V4 => bytes.first_chunk::<4>().map(|&octets| IpAddr::from(octets)),
            IpFamily::V6 => bytes.first_chunk::<16>().map(|&octets| IpAddr::from(octets)),
        };
        Some(Self::Address(IpNet::with_netmask(read(address)?, read(mask)?).ok()?.trunc()))
    }

    /// `pattern` holds the bytes that are compared. A whole name ends in a zero.
    pub fn link(pattern: &[u8]) -> Self {
        let name = pattern.split(|&byte| byte == 0).next().unwrap_or_default();
        let text = String::from_utf8_lossy(name).into_owned();
        if name.len() < pattern.len() { Self::Link(text) } else { Self::LinkPrefix(text) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Effect {
    /// It only counts.
    #[default]
    None,
    Return,
    Accept,
    Jump(String),
    Other,
}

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
    fn may_meet(&self, condition: &Condition) -> bool {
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
        let mut seen = BTreeSet::new();
        while let Some(chain) = pending.pop().map(|at| &chains[at]) {
            if chain.drops_by_default {
                return Some(format!("{chain} drops packets by default"));
            }
            let matching = chain
                .rules
                .iter()
                .filter(|rule| rule.conditions.iter().all(|c| traffic.may_meet(c)));
            for rule in matching {
                match &rule.effect {
                    Effect::None => {}
                    // In `nat`, accepting a packet spares it the translations that follow.
                    Effect::Accept | Effect::Return if chain.table.name != "nat" => {}
                    Effect::Return if !chain.is_hooked => {}
                    Effect::Jump(name) if known::is_chain(&chain.table.name, name) => {}
                    Effect::Jump(name) => {
                        let is_it =
                            |other: &Chain| other.table == chain.table && other.name == *name;
                        pending.extend(chains.iter().position(is_it).filter(|&at| seen.insert(at)));
                    }
                    Effect::Accept | Effect::Return | Effect::Other => {
                        return Some(format!("{chain} has a rule that may apply to pods"));
                    }
                }
            }
        }
        None
    }
}

/// Collects a table's `hooked` chains, and those that they lead to, up to the known ones.
pub fn reachable<E>(
    mut chains: Vec<Chain>,
    mut rules_of: impl FnMut(&Chain) -> Result<Vec<Rule>, E>,
) -> Result<Vec<Chain>, E> {
    let mut next = 0;
    while let Some(chain) = chains.get(next) {
        let (rules, table) = (rules_of(chain)?, chain.table.clone());
        for rule in &rules {
            if let Effect::Jump(name) = &rule.effect
                && !known::is_chain(&table.name, name)
                && !chains.iter().any(|chain| chain.table == table && chain.name == *name)
            {
                let (table, name) = (table.clone(), name.clone());
                chains.push(Chain {
                    table,
                    name,
                    is_hooked: false,
                    drops_by_default: false,
                    rules: vec![],
                });
            }
        }
        chains[next].rules = rules;
        next += 1;
    }
    Ok(chains)
}
