//! Reads nftables, where `nft` and today's `iptables` keep their rules.

use std::collections::BTreeSet;

use anyhow::Result;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions as Expression, Immediate, Lookup, Meta, MetaKey,
    Operator, Payload, Register, Verdict, VerdictAttribute,
};
use podlane_abi::IpFamily;
use rtnetlink::packet_core::{DefaultNla, NLA_TYPE_MASK, Nla};

use super::{
    known,
    kube_proxy::{ServiceChainAudit, is_service_chain},
    reachable,
    ruleset::{Chain, Condition, Effect, Rule, RuleText, Table},
    xtables,
};
use crate::host::nftables;

pub fn read(families: &[IpFamily]) -> Result<Vec<Chain>> {
    let mut hooked = Vec::new();
    for chain in nftables::chains()? {
        let table = Table { family: chain.family, name: chain.table };
        let is_relevant = families.iter().any(|&family| table.sees(family));
        if chain.sees_forwarded && is_relevant && !known::is_table(&table.name) {
            hooked.push(Chain {
                table,
                name: chain.name,
                is_hooked: true,
                drops_by_default: chain.drops_by_default,
                rules: Vec::new(),
            });
        }
    }
    reachable(hooked, |chain| {
        let mut rules = Vec::new();
        let Table { family, name: table } = &chain.table;
        nftables::visit_rules(family, table, Some(&chain.name), |_, rule, bytes| {
            rules.extend(known::screen(chain, summarize(rule), RuleText(bytes)));
        })?;
        Ok(rules)
    })
}

/// The names of those of a table's chains for Services and backends that hold a foreign rule.
pub fn foreign_service_chains(table: &Table) -> Result<BTreeSet<String>> {
    let audit = |chain: Option<&str>| {
        let mut audit = ServiceChainAudit::default();
        nftables::visit_rules(table.family, &table.name, chain, |chain, rule, bytes| {
            if is_service_chain(chain) {
                audit.add(chain, &summarize(rule), RuleText(bytes));
            }
        })?;
        anyhow::Ok(audit.foreign)
    };
    // A whole table comes in many messages, and repeats rules if kube-proxy changes it meanwhile.
    let mut confirmed = BTreeSet::new();
    for suspect in audit(None)? {
        confirmed.extend(audit(Some(&suspect))?);
    }
    Ok(confirmed)
}

/// What the last expression has put into a register.
#[derive(Clone, Copy)]
enum Loaded {
    /// The start of the source or destination address, under this mask.
    Address(IpFamily, [u8; 16]),
    LinkName,
    Family,
    Protocol,
    DestinationPort,
    /// The packet's mark, with some bits cleared and then these flipped.
    Mark(u32),
    Number(u32),
    Other,
}

/// The value of the first of `attributes` that matches a pattern.
macro_rules! find {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}

fn summarize(expressions: &[Expression]) -> Rule {
    let (mut rule, mut loaded) = (Rule::default(), Loaded::Other);
    for expression in expressions {
        // A condition that comes after an effect does not limit it.
        if rule.effect == Effect::None {
            rule.conditions.extend(conditions(expression, loaded));
        }
        match (effect(expression, loaded), &rule.effect) {
            (None, _) => {}
            (Some(effect), Effect::None) => rule.effect = effect,
            // A rule that does two things is judged by neither.
            (Some(_), _) => rule.effect = Effect::Other,
        }
        loaded = load(expression, loaded).unwrap_or(Loaded::Other);
    }
    rule
}

fn load(expression: &Expression, earlier: Loaded) -> Option<Loaded> {
    match (expression, earlier) {
        (Expression::Payload(payload), _) => load_header_field(payload),
        (Expression::Immediate(immediate), _) => {
            number(find!(immediate, Immediate::Data(DataAttribute::Value(value)) => value)?)
                .map(Loaded::Number)
        }
        (Expression::Bitwise(bitwise), Loaded::Mark(earlier)) => {
            let is_shift = bitwise.iter().any(|it| matches!(it, Bitwise::Op(1..)));
            let flipped = number(find!(bitwise, Bitwise::Xor(DataAttribute::Value(xor)) => xor)?)?;
            (!is_shift).then_some(Loaded::Mark(earlier | flipped))
        }
        (Expression::Bitwise(bitwise), Loaded::Address(family, _)) => {
            // Only a plain mask counts: no shift, and nothing to XOR with.
            let is_plain = bitwise.iter().all(|attribute| match attribute {
                Bitwise::Op(operation) => *operation == 0,
                Bitwise::Xor(DataAttribute::Value(xor)) => xor.iter().all(|&byte| byte == 0),
                _ => true,
            });
            let mask = find!(bitwise, Bitwise::Mask(DataAttribute::Value(mask)) => mask)?;
            is_plain.then(|| Loaded::Address(family, padded(mask)))
        }
        (Expression::Meta(meta), _) => match find!(meta, Meta::Key(key) => key)? {
            MetaKey::Iifname | MetaKey::Oifname => Some(Loaded::LinkName),
            MetaKey::Nfproto => Some(Loaded::Family),
            MetaKey::L4Proto => Some(Loaded::Protocol),
            MetaKey::Mark => Some(Loaded::Mark(0)),
            _ => None,
        },
        _ => None,
    }
}

fn load_header_field(payload: &[Payload]) -> Option<Loaded> {
    let header = find!(payload, Payload::Base(header) => header.cast_signed())?;
    let offset = find!(payload, Payload::Offset(offset) => *offset)?;
    let length = find!(payload, Payload::Len(length) => *length)?;
    let family = match (header, offset, length) {
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 12 | 16, 1..=4) => IpFamily::V4,
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 8 | 24, 1..=16) => IpFamily::V6,
        (libc::NFT_PAYLOAD_NETWORK_HEADER, 9, 1) => return Some(Loaded::Protocol),
        (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2) => return Some(Loaded::DestinationPort),
        _ => return None,
    };
    Some(Loaded::Address(family, (u128::MAX << (128 - 8 * length)).to_be_bytes()))
}

fn padded(bytes: &[u8]) -> [u8; 16] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

fn conditions(expression: &Expression, loaded: Loaded) -> Vec<Condition> {
    match expression {
        Expression::Cmp(comparison) => Vec::from_iter(condition(loaded, comparison)),
        // A rule ends where it asks for the owner of a packet that has no socket.
        Expression::Meta(meta)
            if [MetaKey::SocketUserId, MetaKey::SocketGroupId]
                .into_iter()
                .any(|key| meta.contains(&Meta::Key(key))) =>
        {
            vec![Condition::LocalSocket]
        }
        Expression::Other { expression_type, attributes } if expression_type == "match" => {
            extension(attributes).map_or(Vec::new(), |it| xtables::conditions(&it.0, &it.1))
        }
        _ => Vec::new(),
    }
}

fn condition(loaded: Loaded, comparison: &[Cmp]) -> Option<Condition> {
    const IPV4: u8 = 2;
    const IPV6: u8 = 10;
    let value = find!(comparison, Cmp::Data(DataAttribute::Value(value)) => value.as_slice())?;
    match loaded {
        _ if !comparison.contains(&Cmp::Op(Operator::Equal)) => None,
        Loaded::Address(family, mask) => Condition::address(family, &padded(value), &mask),
        Loaded::LinkName => Some(Condition::link(value)),
        Loaded::Family => match value {
            [IPV4] => Some(Condition::Family(IpFamily::V4)),
            [IPV6] => Some(Condition::Family(IpFamily::V6)),
            _ => None,
        },
        Loaded::Protocol => value.first().copied().map(Condition::Protocol),
        Loaded::DestinationPort => {
            value.try_into().ok().map(u16::from_be_bytes).map(Condition::DestinationPort)
        }
        Loaded::Mark(0) => number(value).map(Condition::Mark),
        Loaded::Mark(_) | Loaded::Number(_) | Loaded::Other => None,
    }
}

/// `None` for an expression that only looks at the packet.
fn effect(expression: &Expression, loaded: Loaded) -> Option<Effect> {
    let only_looks = match expression {
        Expression::Meta(meta)
            if meta.contains(&Meta::Key(MetaKey::Mark))
                && meta.iter().any(|it| matches!(it, Meta::SourceRegister(_)))
                && let Loaded::Mark(bits) | Loaded::Number(bits) = loaded =>
        {
            return Some(Effect::SetMark(bits));
        }
        // With no destination register, these two write to the packet.
        Expression::Meta(meta) => meta.iter().any(|it| matches!(it, Meta::DestinationRegister(_))),
        Expression::Payload(payload) => {
            payload.iter().any(|it| matches!(it, Payload::DestinationRegister(_)))
        }
        Expression::Lookup(lookup) => {
            !lookup.contains(&Lookup::DestinationRegister(Register::Verdict))
        }
        Expression::Immediate(immediate)
            if immediate.contains(&Immediate::DestinationRegister(Register::Verdict)) =>
        {
            let data = find!(immediate, Immediate::Data(DataAttribute::Verdict(data)) => data);
            return data.map_or(Some(Effect::Other), |data| verdict(data));
        }
        Expression::Bitwise(_) | Expression::Cmp(_) | Expression::Immediate(_) => true,
        Expression::Other { expression_type, attributes } => {
            return untyped_effect(expression_type, attributes);
        }
        _ => false,
    };
    (!only_looks).then_some(Effect::Other)
}

fn verdict(verdict: &[VerdictAttribute]) -> Option<Effect> {
    let chain = find!(verdict, VerdictAttribute::Chain(chain) => chain);
    match (find!(verdict, VerdictAttribute::Code(code) => *code), chain) {
        (Some(Verdict::Other(code)), _) if code.cast_signed() == libc::NF_ACCEPT => {
            Some(Effect::Accept)
        }
        (Some(Verdict::Continue), _) => None,
        (Some(Verdict::Return), _) => Some(Effect::Return),
        (Some(Verdict::Jump), Some(chain)) => Some(Effect::Jump(chain.clone())),
        (Some(Verdict::Goto), Some(chain)) => Some(Effect::Goto(chain.clone())),
        _ => Some(Effect::Other),
    }
}

/// Judges an expression for which the library has no type. The attributes' numbers are those of
/// `linux/netfilter/nf_tables.h` and `nf_tables_compat.h`.
fn untyped_effect(name: &str, attributes: &[DefaultNla]) -> Option<Effect> {
    const NFTA_CT_DREG: u16 = 1;
    const NFTA_EXTHDR_DREG: u16 = 1;
    match name {
        "byteorder" | "counter" | "fib" | "limit" | "match" | "range" => None,
        // With no destination register, these two write to the packet or its connection.
        "ct" if value(attributes, NFTA_CT_DREG).is_some() => None,
        "exthdr" if value(attributes, NFTA_EXTHDR_DREG).is_some() => None,
        "notrack" => Some(Effect::Untrack),
        "target" => {
            Some(extension(attributes).map_or(Effect::Other, |it| xtables::effect(&it.0, &it.1)))
                .filter(|effect| *effect != Effect::None)
        }
        _ => Some(Effect::Other),
    }
}

/// The name and the options of one of iptables' matches or targets.
fn extension(attributes: &[DefaultNla]) -> Option<(String, Vec<u8>)> {
    const NAME: u16 = 1;
    const INFO: u16 = 3;
    let name = String::from_utf8_lossy(&value(attributes, NAME)?).trim_end_matches('\0').to_owned();
    Some((name, value(attributes, INFO)?))
}

fn value(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let attribute = attributes.iter().find(|it| it.kind() & NLA_TYPE_MASK == kind)?;
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    Some(bytes)
}
