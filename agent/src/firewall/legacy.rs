//! Reads legacy iptables.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use anyhow::{Context, Result};
use podlane_abi::IpFamily;

use super::{
    known,
    kube_proxy::{ServiceChainAudit, is_service_chain},
    reachable,
    ruleset::{Chain, Condition, Effect, Rule, RuleText, Table},
    xtables,
};
use crate::host::iptables::{self, Blob, Entry};

/// The built-in chains that forwarded packets pass, by their hook.
const HOOKED: [(usize, &str); 3] = [(0, "PREROUTING"), (2, "FORWARD"), (4, "POSTROUTING")];

/// Verdicts of the standard target.
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

pub fn read(families: &[IpFamily]) -> Result<Vec<Chain>> {
    let mut chains = Vec::new();
    for &family in families {
        for name in iptables::table_names(family) {
            let blob = iptables::read(family, &name)
                .with_context(|| format!("cannot read the table {name}"))?;
            let table = Table { family: Table::legacy(family), name };
            chains.extend(parse(&table, &blob).context("a short rule")?);
        }
    }
    Ok(chains)
}

/// The names of those chains for Services and backends that hold a foreign rule.
pub fn foreign_service_chains(family: IpFamily) -> Result<BTreeSet<String>> {
    let Some(blob) = iptables::read_if_used(family, "nat")? else { return Ok(BTreeSet::new()) };
    let entries = blob.parse().context("a short rule")?;
    let (starts, mut audit) = (blob.chain_starts(&entries), ServiceChainAudit::default());
    for chain in entries.chunk_by(|_, next| next.heading().is_none()) {
        // The kernel ends such a chain with a rule that returns.
        if let [heading, rules @ .., _] = chain
            && let Some(name) = heading.heading().filter(|name| is_service_chain(name))
        {
            for entry in rules {
                audit.add(name, &rule(family, entry, &starts), RuleText(entry.bytes));
            }
        }
    }
    Ok(audit.foreign)
}

fn parse(table: &Table, blob: &Blob) -> Option<Vec<Chain>> {
    let entries = blob.parse()?;
    let starts = blob.chain_starts(&entries);
    let mut hooked = Vec::new();
    for (hook, name) in HOOKED {
        let Some((_, policy)) = blob.hooks[hook] else { continue };
        let policy = entries.iter().find(|entry| entry.offset == policy)?;
        let drops_by_default = policy.verdict() != Some(ACCEPT);
        let (table, name) = (table.clone(), name.to_owned());
        hooked.push(Chain { table, name, is_hooked: true, drops_by_default, rules: Vec::new() });
    }
    let is_end = |entry: &Entry<'_>| {
        entry.heading().is_some()
            || blob.hooks.iter().flatten().any(|&(_, policy)| policy == entry.offset)
    };
    let Ok(chains) = reachable(hooked, |chain| {
        let start = starts.iter().find(|&(_, &name)| name == chain.name).map(|(&start, _)| start);
        let from = entries.partition_point(|entry| Some(entry.offset) < start);
        let own = entries[from..].iter().take_while(|entry| !is_end(entry));
        let read =
            |entry| known::screen(chain, rule(blob.family, entry, &starts), RuleText(entry.bytes));
        Ok::<_, Infallible>(own.filter_map(read).collect())
    });
    Some(chains)
}

fn rule(family: IpFamily, entry: &Entry<'_>, starts: &BTreeMap<usize, &str>) -> Rule {
    // `IPT_F_GOTO` and `IP6T_F_GOTO`.
    let (flags_at, goto) = family.pick((82, 0x02), (131, 0x04));
    let jump = if entry.bytes[flags_at] & goto == 0 { Effect::Jump } else { Effect::Goto };
    let effect = match entry.verdict() {
        Some(ACCEPT) => Effect::Accept,
        Some(RETURN) => Effect::Return,
        Some(verdict) => match usize::try_from(verdict) {
            // A rule without a target goes on with the next.
            Ok(next) if next == entry.offset + entry.bytes.len() => Effect::None,
            Ok(start) => starts.get(&start).map_or(Effect::Other, |&name| jump(name.into())),
            Err(_) => Effect::Other,
        },
        None => xtables::effect(entry.target, entry.options),
    };
    Rule { conditions: conditions(family, entry), effect }
}

/// The entry begins with two addresses and their masks, and two links' names and their masks.
fn conditions(family: IpFamily, entry: &Entry<'_>) -> Vec<Condition> {
    let (size, inversions_at) = family.pick((4, 83), (16, 132));
    let is_plain = |&(_, inversion): &(usize, u8)| entry.bytes[inversions_at] & inversion == 0;
    let address = |at: usize| &entry.bytes[at..at + size];
    let addresses = [(0, 0x08), (size, 0x10)].into_iter().filter(is_plain);
    let addresses = addresses
        .filter_map(|(at, _)| Condition::address(family, address(at), address(at + 2 * size)));
    let links = [(4 * size, 0x01), (4 * size + 16, 0x02)].into_iter().filter(is_plain);
    let links = links.map(|(at, _)| {
        let compared = entry.bytes[at + 32..at + 48].iter().take_while(|&&mask| mask != 0).count();
        Condition::link(&entry.bytes[at..at + compared])
    });
    let matches = entry.matches().flat_map(|(name, options)| xtables::conditions(name, options));
    let is_no_condition = |condition: &Condition| match condition {
        Condition::Address(range) => range.prefix_len() == 0,
        Condition::LinkPrefix(prefix) => prefix.is_empty(),
        _ => false,
    };
    addresses.chain(links).filter(|it| !is_no_condition(it)).chain(matches).collect()
}
