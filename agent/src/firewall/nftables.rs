//! Reads nftables, where `nft` and today's `iptables` keep their rules.

use anyhow::Result;
use podlane_abi::IpFamily;

use super::{
    known,
    ruleset::{self, Chain, Condition, Effect, Rule, Table},
};
use crate::host::{
    attributes::Attributes,
    nftables::{self, Expression},
};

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
    ruleset::reachable(hooked, |chain| {
        nftables::read_chain(chain.table.family, &chain.table.name, &chain.name, summarize)
    })
}

/// What the last expression has put into a register.
#[derive(Clone, Copy)]
enum Loaded {
    /// The start of the source or destination address, under this mask.
    Address(IpFamily, [u8; 16]),
    LinkName,
    Family,
    Other,
}

/// The attribute numbers are those of `linux/netfilter/nf_tables.h`.
fn summarize(expressions: &[Expression<'_>]) -> Rule {
    let (mut rule, mut loaded) = (Rule::default(), Loaded::Other);
    for Expression { name, attributes } in expressions {
        // A condition that comes after an effect does not limit it.
        if name == "cmp" && rule.effect == Effect::None {
            rule.conditions.extend(condition(loaded, attributes));
        }
        loaded = load(name, attributes, loaded);
        if rule.effect != Effect::Other {
            rule.effect = effect(name, attributes).unwrap_or(rule.effect);
        }
    }
    rule
}

fn load(name: &str, attributes: &Attributes<'_>, earlier: Loaded) -> Loaded {
    const NETWORK_HEADER: u32 = 1;
    const META_IIFNAME: u32 = 6;
    const META_OIFNAME: u32 = 7;
    const META_NFPROTO: u32 = 15;
    let number = |kind| attributes.number(kind);
    let start_of = |family, length: u32| {
        Loaded::Address(family, (u128::MAX << (128 - 8 * length)).to_be_bytes())
    };
    match (name, earlier) {
        ("payload", _) => match (number(2), number(3), number(4)) {
            (Some(NETWORK_HEADER), Some(12 | 16), Some(length @ 1..=4)) => {
                start_of(IpFamily::V4, length)
            }
            (Some(NETWORK_HEADER), Some(8 | 24), Some(length @ 1..=16)) => {
                start_of(IpFamily::V6, length)
            }
            _ => Loaded::Other,
        },
        // Only a plain mask counts: no shift, and nothing to XOR with.
        ("bitwise", Loaded::Address(family, _))
            if number(6).unwrap_or(0) == 0 && attributes.data(5).iter().all(|&byte| byte == 0) =>
        {
            Loaded::Address(family, padded(attributes.data(4)))
        }
        ("meta", _) => match number(2) {
            Some(META_IIFNAME | META_OIFNAME) => Loaded::LinkName,
            Some(META_NFPROTO) => Loaded::Family,
            _ => Loaded::Other,
        },
        _ => Loaded::Other,
    }
}

fn padded(bytes: &[u8]) -> [u8; 16] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn condition(loaded: Loaded, comparison: &Attributes<'_>) -> Option<Condition> {
    const EQUAL: u32 = 0;
    const IPV4: u8 = 2;
    const IPV6: u8 = 10;
    let value = comparison.data(3);
    match loaded {
        _ if comparison.number(2) != Some(EQUAL) => None,
        Loaded::Address(family, mask) => Condition::address(family, &padded(value), &mask),
        Loaded::LinkName => Some(Condition::link(value)),
        Loaded::Family => match value {
            [IPV4] => Some(Condition::Family(IpFamily::V4)),
            [IPV6] => Some(Condition::Family(IpFamily::V6)),
            _ => None,
        },
        Loaded::Other => None,
    }
}

/// `None` for an expression that only looks at the packet.
fn effect(name: &str, attributes: &Attributes<'_>) -> Option<Effect> {
    const VERDICT_REGISTER: u32 = 0;
    let loads = attributes.number(1).is_some();
    match name {
        "bitwise" | "byteorder" | "cmp" | "counter" | "fib" | "limit" | "match" | "range" => None,
        // With no destination register, these write to the packet or its connection.
        "ct" | "exthdr" | "meta" | "payload" if loads => None,
        "lookup" if attributes.number(3) != Some(VERDICT_REGISTER) => None,
        "immediate" if attributes.number(1) != Some(VERDICT_REGISTER) => None,
        "immediate" => verdict(&attributes.nested(2).nested(2)),
        "target" if known::is_target(&attributes.text(1), attributes.bytes(3)) => None,
        _ => Some(Effect::Other),
    }
}

fn verdict(verdict: &Attributes<'_>) -> Option<Effect> {
    match verdict.number(1).map(u32::cast_signed) {
        Some(libc::NF_ACCEPT) => Some(Effect::Accept),
        Some(libc::NFT_CONTINUE) => None,
        Some(libc::NFT_RETURN) => Some(Effect::Return),
        Some(libc::NFT_JUMP | libc::NFT_GOTO) => Some(Effect::Jump(verdict.text(2))),
        _ => Some(Effect::Other),
    }
}
