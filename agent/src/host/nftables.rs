//! Reading and changing nftables' chains and rules.
//!
//! A message is decoded one attribute at a time, and a rule one expression at a time. The library
//! refuses a whole message for one name that is not UTF-8, and most callers need no expressions.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use netlink_packet_netfilter::{
    NetfilterProtoFamily as Family,
    nftables::{
        ChainAttribute, ChainMessage, ExpressionAttribute, Expressions as Expression, GenAttribute,
        GenMessage, Hook, HookNumber, InetHookNumber, ListAttribute, NfTablesMessage,
        RuleAttribute, RuleMessage, TableAttribute, TableMessage,
    },
    none::ControlMessage,
};
use podlane_abi::IpFamily;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NlaBuffer, NlasIterator, Parseable,
};

use super::{ChainEnd, netfilter};

const NFTABLES_SUBSYSTEM: u16 = 10;
/// netlink's header and netfilter's, which begins with the family.
const FAMILY_AT: usize = 16;
const ATTRIBUTES_AT: usize = 20;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
/// Stands for the name of a table or a chain that is not UTF-8.
const UNREADABLE: &str = "\u{fffd}";

/// The families whose chains can see packets that are routed.
const FAMILIES: [(Family, &str); 4] = [
    (Family::IPv4, "ip"),
    (Family::IPv6, "ip6"),
    (Family::Inet, "inet"),
    (Family::NetDev, "netdev"),
];

fn family_named(name: &str) -> Result<Family> {
    Ok(FAMILIES.iter().find(|(_, known)| *known == name).context("no such family")?.0)
}

pub struct NftRule {
    family: Family,
    table: String,
    pub chain: String,
    handle: u64,
    /// Its bytes, in which comments and the names of chains stand as text.
    pub text: String,
}

impl NftRule {
    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            RuleAttribute::Table(self.table.clone()),
            RuleAttribute::Chain(self.chain.clone()),
            RuleAttribute::Handle(self.handle),
        ];
        commit(self.family, NfTablesMessage::DeleteRule(RuleMessage { attributes }))
            .with_context(|| format!("cannot delete a rule of {}", self.chain))
    }
}

fn get_rules(table: &str, chain: Option<&str>) -> NfTablesMessage {
    let mut attributes = vec![RuleAttribute::Table(table.into())];
    attributes.extend(chain.map(|chain| RuleAttribute::Chain(chain.into())));
    NfTablesMessage::GetRule(RuleMessage { attributes })
}

/// The attributes of each rule of a table, as bytes.
pub fn list_table(family: IpFamily, table: &str) -> Result<Vec<Vec<u8>>> {
    let attributes = |message: &[u8]| Some(message[ATTRIBUTES_AT..].to_vec());
    list(netfilter::family(family), get_rules(table, None), attributes)
}

/// The rules of a table that is for one IP family, or of one of its chains.
pub fn rules(family: IpFamily, table: &str, chain: Option<&str>) -> Result<Vec<NftRule>> {
    let family = netfilter::family(family);
    list(family, get_rules(table, chain), |message| {
        let mut chain = UNREADABLE.to_owned();
        // The kernel sends the handle after the chain, and before the expressions.
        for attribute in decode(&message[ATTRIBUTES_AT..]) {
            match attribute {
                RuleAttribute::Chain(name) => chain = name,
                RuleAttribute::Handle(handle) => {
                    let text = String::from_utf8_lossy(message).into_owned();
                    return Some(NftRule { family, table: table.into(), chain, handle, text });
                }
                _ => {}
            }
        }
        None
    })
}

/// Calls `visit` with the chain, the expressions and the bytes of each rule of a table, or of one of its chains.
pub fn visit_rules(
    family: &str,
    table: &str,
    chain: Option<&str>,
    mut visit: impl FnMut(&str, &[Expression], &[u8]),
) -> Result<()> {
    let read = |message: &[u8]| {
        let (mut chain, mut expressions) = (Cow::from(UNREADABLE), Vec::new());
        for attribute in split(&message[ATTRIBUTES_AT..]) {
            if attribute.kind() == NFTA_RULE_EXPRESSIONS {
                expressions.extend(split(attribute.value()).map(|item| expression(&item)));
            } else if let Ok(RuleAttribute::Chain(name)) = RuleAttribute::parse(&attribute) {
                chain = name.into();
            }
        }
        visit(&chain, &expressions, message);
        None::<()>
    };
    list(family_named(family)?, get_rules(table, chain), read).map(drop)
}

/// An expression that cannot be decoded is `Unknown`.
fn expression(item: &NlaBuffer<&[u8]>) -> Expression {
    let attributes = match ListAttribute::<ExpressionAttribute>::parse(item) {
        Ok(ListAttribute::Element(attributes)) => attributes,
        _ => Vec::new(),
    };
    // Its name comes first, and is all that some have.
    let last = attributes.into_iter().rev().find_map(|attribute| match attribute {
        ExpressionAttribute::Data(expression) => Some(expression),
        ExpressionAttribute::Name(expression_type) => {
            Some(Expression::Other { expression_type, attributes: Vec::new() })
        }
        _ => None,
    });
    last.unwrap_or(Expression::Unknown(Vec::new()))
}

/// A number that changes with every change to the ruleset. `None` if the kernel has no nftables.
pub fn generation() -> Result<Option<u32>> {
    let request = NfTablesMessage::GetGen(GenMessage { attributes: vec![] });
    let mut generation = None;
    let request = netfilter::request(Family::IPv4, 0, request, NLM_F_ACK);
    let outcome = netfilter::exchange(&request, |message| {
        let attributes = message.get(ATTRIBUTES_AT..).unwrap_or_default();
        generation = decode(attributes).find_map(|attribute| match attribute {
            GenAttribute::Id(id) => Some(id),
            _ => None,
        });
        Ok(())
    });
    let errno = outcome
        .as_ref()
        .err()
        .and_then(|error| error.downcast_ref::<std::io::Error>()?.raw_os_error());
    if matches!(errno, Some(libc::EINVAL | libc::EPROTONOSUPPORT)) {
        return Ok(None);
    }
    outcome.map(|()| generation).context("cannot read nftables")
}

pub struct NewChain {
    pub name: String,
    pub base: Option<BaseChain>,
    pub rules: Vec<Vec<Expression>>,
}

impl NewChain {
    /// One that only other chains lead to.
    pub fn regular(name: &str, rules: Vec<Vec<Expression>>) -> Self {
        Self { name: name.into(), base: None, rules }
    }
}

/// Where the kernel hands packets to a chain.
pub struct BaseChain {
    /// `nat` or `filter`.
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
}

/// Makes a table hold just these chains, in one step.
pub fn replace_table(family: IpFamily, table: &str, chains: Vec<NewChain>) -> Result<()> {
    let named = || TableMessage { attributes: vec![TableAttribute::Name(table.into())] };
    let mut changes = vec![
        // Creating the table first lets its deletion succeed whether or not it was there.
        (NfTablesMessage::NewTable(named()), 0),
        (NfTablesMessage::DeleteTable(named()), 0),
        (NfTablesMessage::NewTable(named()), 0),
    ];
    let mut rules = Vec::new();
    for chain in chains {
        let mut attributes =
            vec![ChainAttribute::Table(table.into()), ChainAttribute::Name(chain.name.clone())];
        if let Some(BaseChain { kind, hook, priority }) = chain.base {
            let hook = vec![Hook::Number(hook.into()), Hook::Priority(priority.cast_unsigned())];
            attributes.extend([ChainAttribute::Hook(hook), ChainAttribute::Type(kind.into())]);
        }
        changes.push((NfTablesMessage::NewChain(ChainMessage { attributes }), NLM_F_CREATE));
        rules.extend(
            chain
                .rules
                .into_iter()
                .map(|rule| new_rule(table, &chain.name, ChainEnd::Bottom, rule)),
        );
    }
    changes.extend(rules);
    commit_all(netfilter::family(family), changes)
        .with_context(|| format!("cannot write the nftables table {table}, which needs the kernel's nft_chain_nat, nft_nat, nft_ct and nft_fib"))
}

pub fn add_rule(
    family: IpFamily,
    (table, chain): (&str, &str),
    end: ChainEnd,
    rule: Vec<Expression>,
) -> Result<()> {
    commit_all(netfilter::family(family), vec![new_rule(table, chain, end, rule)])
}

fn new_rule(
    table: &str,
    chain: &str,
    end: ChainEnd,
    rule: Vec<Expression>,
) -> (NfTablesMessage, u16) {
    let attributes = vec![
        RuleAttribute::Table(table.into()),
        RuleAttribute::Chain(chain.into()),
        RuleAttribute::Expressions(rule.into_iter().map(Into::into).collect()),
    ];
    let place = if end == ChainEnd::Bottom { NLM_F_APPEND } else { 0 };
    (NfTablesMessage::NewRule(RuleMessage { attributes }), NLM_F_CREATE | place)
}

pub struct NftChain {
    pub table: String,
    pub name: String,
    pub family: &'static str,
    /// The kernel hands it the packets that it forwards.
    pub sees_forwarded: bool,
    pub drops_by_default: bool,
}

impl NftChain {
    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            ChainAttribute::Table(self.table.clone()),
            ChainAttribute::Name(self.name.clone()),
        ];
        commit(
            family_named(self.family)?,
            NfTablesMessage::DeleteChain(ChainMessage { attributes }),
        )
        .with_context(|| format!("cannot delete the chain {}", self.name))
    }
}

/// The chains that may see IP packets.
pub fn chains() -> Result<Vec<NftChain>> {
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: vec![] });
    list(Family::Unspec, request, |message| {
        let own = Family::from(message[FAMILY_AT]);
        let &(_, family) = FAMILIES.iter().find(|&&(family, _)| family == own)?;
        let mut chain = NftChain {
            table: UNREADABLE.into(),
            name: UNREADABLE.into(),
            family,
            sees_forwarded: false,
            drops_by_default: false,
        };
        let mut is_local_hook = false;
        for attribute in decode(&message[ATTRIBUTES_AT..]) {
            match attribute {
                ChainAttribute::Table(table) => chain.table = table,
                ChainAttribute::Name(name) => chain.name = name,
                ChainAttribute::Hook(hook) => {
                    is_local_hook = own != Family::NetDev && hook.iter().any(is_local);
                    chain.sees_forwarded = !is_local_hook;
                }
                ChainAttribute::Policy(policy) => {
                    // Only a chain that has a hook has a policy, which follows the hook. A hook
                    // cannot be decoded if it names a link whose name is not UTF-8.
                    chain.sees_forwarded = !is_local_hook;
                    chain.drops_by_default = policy.cast_signed() == libc::NF_DROP;
                }
                _ => {}
            }
        }
        Some(chain)
    })
}

/// Whether this is a hook that only the node's own packets pass.
fn is_local(hook: &Hook) -> bool {
    use InetHookNumber::{LocalIn, LocalOut};
    matches!(hook, Hook::Number(HookNumber::Inet(LocalIn | LocalOut)))
}

pub fn delete_table(family: IpFamily, name: &str) -> Result<()> {
    let attributes = vec![TableAttribute::Name(name.into())];
    commit(netfilter::family(family), NfTablesMessage::DeleteTable(TableMessage { attributes }))
        .with_context(|| format!("cannot delete the table {name}"))
}

fn split(bytes: &[u8]) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(bytes).map_while(Result::ok)
}

/// The attributes in `bytes`, without those that cannot be decoded.
fn decode<'a, T: Parseable<NlaBuffer<&'a [u8]>>>(bytes: &'a [u8]) -> impl Iterator<Item = T> {
    split(bytes).filter_map(|attribute| T::parse(&attribute).ok())
}

/// What `read` makes of each message of a dump. Every message has both of its headers.
fn list<T>(
    family: Family,
    request: NfTablesMessage,
    mut read: impl FnMut(&[u8]) -> Option<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let visit = |message: &[u8]| {
        ensure!(message.len() >= ATTRIBUTES_AT, "a short message");
        items.extend(read(message));
        Ok(())
    };
    netfilter::exchange(&netfilter::request(family, 0, request, NLM_F_DUMP), visit)
        .context("cannot read nftables")?;
    Ok(items)
}

/// That the thing to be deleted is not there is no error.
fn commit(family: Family, deletion: NfTablesMessage) -> Result<()> {
    netfilter::unless_missing(commit_all(family, vec![(deletion, 0)]))
}

/// Makes changes, each with its flags, in one transaction.
fn commit_all(family: Family, changes: Vec<(NfTablesMessage, u16)>) -> Result<()> {
    let bracket = |end| netfilter::request(Family::Unspec, NFTABLES_SUBSYSTEM, end, 0);
    let (mut batch, last) = (bracket(ControlMessage::BatchBegin), changes.len());
    for (number, (change, flags)) in (1..).zip(changes) {
        let flags = if number == last { flags | NLM_F_ACK } else { flags };
        batch.extend(netfilter::request(family, 0, change, flags));
    }
    batch.extend(bracket(ControlMessage::BatchEnd));
    netfilter::Session::open()?.exchange(&batch, |_| Ok(()))
}
