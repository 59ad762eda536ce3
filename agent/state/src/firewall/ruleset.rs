//! The little that podlane reads of a rule.

use std::{collections::HashMap, fmt, net::IpAddr, ops::Deref, sync::Arc};

use ipnet::IpNet;
use podlane_abi::IpFamily;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ruleset {
    /// The chains that forwarded packets can reach, apart from the known ones.
    Chains(Chains),
    /// The chains of a node that also has IPsec policies.
    WithIpsec(Chains),
    Unreadable(String),
}

impl Default for Ruleset {
    fn default() -> Self {
        Self::Chains(Chains::default())
    }
}

impl Ruleset {
    /// Those that could be read.
    pub fn chains(&self) -> Chains {
        match self {
            Self::Chains(chains) | Self::WithIpsec(chains) => chains.clone(),
            Self::Unreadable(_) => Chains::default(),
        }
    }
}

/// A list of chains that is cheap to copy and to compare with its copy. A firewall may have many thousands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chains(Arc<Indexed>);

#[derive(Debug, Default, PartialEq, Eq)]
struct Indexed {
    list: Vec<Chain>,
    /// The places of the chains that have a name. Several tables may have one.
    by_name: HashMap<String, Vec<usize>>,
}

impl Chains {
    pub fn position(&self, table: &Table, name: &str) -> Option<usize> {
        self.0.by_name.get(name)?.iter().copied().find(|&at| self[at].table == *table)
    }

    pub fn find(&self, table: &Table, name: &str) -> Option<&Chain> {
        self.position(table, name).map(|at| &self[at])
    }
}

impl From<Vec<Chain>> for Chains {
    fn from(list: Vec<Chain>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (at, chain) in list.iter().enumerate() {
            by_name.entry(chain.name.clone()).or_default().push(at);
        }
        Self(Arc::new(Indexed { list, by_name }))
    }
}

impl Deref for Chains {
    type Target = [Chain];

    fn deref(&self) -> &[Chain] {
        &self.0.list
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// `legacy iptables`, `legacy ip6tables`, or an nftables family.
    pub family: &'static str,
    pub name: String,
}

impl Table {
    pub fn legacy(family: IpFamily) -> &'static str {
        family.pick("legacy iptables", "legacy ip6tables")
    }

    pub fn nftables(family: IpFamily) -> &'static str {
        family.pick("ip", "ip6")
    }

    /// Whether its chains may see packets of this family.
    pub fn sees(&self, family: IpFamily) -> bool {
        let other = family.pick(IpFamily::V6, IpFamily::V4);
        ![Self::legacy(other), Self::nftables(other)].contains(&self.family)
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

impl Chain {
    /// One that only other chains lead to, without its rules.
    pub fn regular(table: Table, name: String) -> Self {
        Self { table, name, is_hooked: false, drops_by_default: false, rules: Vec::new() }
    }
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

impl Rule {
    pub fn names_address_or_link(&self) -> bool {
        use Condition::{Address, Link, LinkPrefix};
        self.conditions.iter().any(|it| matches!(it, Address(_) | Link(_) | LinkPrefix(_)))
    }
}

/// A rule as the kernel stores it. Its comment, and the names of its matches, sets and target, stand in
/// it as strings that end in a zero.
#[derive(Clone, Copy)]
pub struct RuleText<'a>(pub &'a [u8]);

impl<'a> RuleText<'a> {
    /// Some begin with the last byte of a length.
    pub fn strings(self) -> impl Iterator<Item = &'a str> {
        let strings = self.0.split(|&byte| byte == 0).filter_map(|it| str::from_utf8(it).ok());
        strings.map(|it| it.trim_start_matches(char::is_control)).filter(|it| !it.is_empty())
    }

    pub fn has_name(self, name: &str) -> bool {
        self.strings().any(|it| it == name)
    }

    pub fn has_comment(self, comment: &str) -> bool {
        self.strings().any(|it| it.strip_suffix(comment).is_some_and(|length| length.len() <= 1))
    }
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
    Protocol(u8),
    DestinationPort(u16),
    /// Its mark has these bits, and maybe others.
    Mark(u32),
    /// One of the node's own sockets has sent it.
    LocalSocket,
    /// Conntrack cannot place it.
    Invalid,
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
    /// A jump from which the packet does not come back.
    Goto(String),
    /// It may set these bits of the mark, and clear others.
    SetMark(u32),
    /// It keeps the packet from conntrack.
    Untrack,
    Marker(Marker),
    Other,
}

/// podlane's two rules around the owner's, in a chain of iptables' `nat` that may accept a packet.
///
/// The first sets a bit of the connection's mark, and the last clears it. The bit therefore stays only
/// on a connection that has left the chain early. If somebody flushes the chain, no connection has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    First,
    Last,
}

impl Marker {
    pub const BOTH: [Self; 2] = [Self::First, Self::Last];

    pub fn comment(self) -> &'static str {
        match self {
            Self::First => "podlane: may be exempt from NAT",
            Self::Last => "podlane: not exempt from NAT",
        }
    }
}
