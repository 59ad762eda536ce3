//! Reads legacy iptables. The layouts are those of `linux/netfilter_ipv4/ip_tables.h`.

use std::{collections::BTreeMap, convert::Infallible, ffi::CStr};

use anyhow::{Context, Result};

use super::{
    known,
    ruleset::{self, Chain, Condition, Effect, Rule, Table},
};
use crate::host::iptables::{self, Blob};

/// The built-in chains that forwarded packets pass, by their hook.
const HOOKED: [(usize, &str); 3] = [(0, "PREROUTING"), (2, "FORWARD"), (4, "POSTROUTING")];

/// The verdicts of the standard target. Any that is not negative is the offset to jump to.
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

pub fn read() -> Result<Vec<Chain>> {
    let mut chains = Vec::new();
    for name in iptables::table_names() {
        let blob =
            iptables::read(&name).with_context(|| format!("cannot read the table {name}"))?;
        chains.extend(
            parse(&Table { family: "legacy iptables", name }, &blob).context("a short rule")?,
        );
    }
    Ok(chains)
}

/// An `ipt_entry`, with its target.
struct Entry<'a> {
    offset: usize,
    bytes: &'a [u8],
    target: &'a str,
    options: &'a [u8],
}

fn text(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

fn entries(blob: &[u8]) -> Option<Vec<Entry<'_>>> {
    let (mut entries, mut offset) = (Vec::new(), 0);
    while offset < blob.len() {
        let field = |at: usize| {
            Some(usize::from(u16::from_ne_bytes(*blob.get(offset + at..)?.first_chunk()?)))
        };
        let bytes = blob.get(offset..offset + field(90)?).filter(|bytes| bytes.len() >= 112)?;
        let target = bytes.get(field(88)?..)?;
        entries.push(Entry {
            offset,
            bytes,
            target: text(target.get(2..)?)?,
            options: target.get(32..)?,
        });
        offset += bytes.len();
    }
    Some(entries)
}

fn parse(table: &Table, blob: &Blob) -> Option<Vec<Chain>> {
    let entries = entries(&blob.entries)?;
    // An entry with the target `ERROR` holds the name of the chain that begins after it.
    let heads = entries.iter().filter(|entry| entry.target == "ERROR");
    let mut starts: BTreeMap<_, _> = heads
        .filter_map(|head| Some((head.offset + head.bytes.len(), text(head.options)?)))
        .collect();
    let mut hooked = Vec::new();
    for (hook, name) in HOOKED {
        let Some((start, policy)) = blob.hooks[hook] else { continue };
        starts.insert(start, name);
        let policy = entries.iter().find(|entry| entry.offset == policy)?;
        let drops_by_default = policy.verdict() != Some(ACCEPT);
        let (table, name) = (table.clone(), name.to_owned());
        hooked.push(Chain { table, name, is_hooked: true, drops_by_default, rules: Vec::new() });
    }
    let is_end = |entry: &Entry<'_>| {
        entry.target == "ERROR"
            || blob.hooks.iter().flatten().any(|&(_, policy)| policy == entry.offset)
    };
    let Ok(chains) = ruleset::reachable(hooked, |chain| {
        let start = starts.iter().find(|&(_, &name)| name == chain.name).map(|(&start, _)| start);
        let from = entries.partition_point(|entry| Some(entry.offset) < start);
        let own = entries[from..].iter().take_while(|entry| !is_end(entry));
        Ok::<_, Infallible>(own.map(|entry| entry.rule(&starts)).collect())
    });
    Some(chains)
}

impl Entry<'_> {
    fn verdict(&self) -> Option<i32> {
        self.options
            .first_chunk()
            .copied()
            .map(i32::from_ne_bytes)
            .filter(|_| self.target.is_empty())
    }

    fn rule(&self, starts: &BTreeMap<usize, &str>) -> Rule {
        let effect = match self.verdict() {
            Some(ACCEPT) => Effect::Accept,
            Some(RETURN) => Effect::Return,
            Some(verdict) => match usize::try_from(verdict) {
                // A rule without a target goes on with the next.
                Ok(next) if next == self.offset + self.bytes.len() => Effect::None,
                Ok(start) => {
                    starts.get(&start).map_or(Effect::Other, |&name| Effect::Jump(name.into()))
                }
                Err(_) => Effect::Other,
            },
            None if known::is_target(self.target, self.options) => Effect::None,
            None => Effect::Other,
        };
        Rule { conditions: self.conditions(), effect }
    }

    /// The entry begins with two addresses and their masks, and two links' names and their masks.
    fn conditions(&self) -> Vec<Condition> {
        let is_plain = |inversion: u8| self.bytes[83] & inversion == 0;
        let word = |at: usize| std::array::from_fn(|index| self.bytes[at + index]);
        let addresses =
            [(0, 0x08), (4, 0x10)].into_iter().filter(|&(_, inversion)| is_plain(inversion));
        let addresses = addresses.filter_map(|(at, _)| Condition::address(word(at), word(at + 8)));
        let links =
            [(16, 0x01), (32, 0x02)].into_iter().filter(|&(_, inversion)| is_plain(inversion));
        let links = links.map(|(at, _)| {
            let compared =
                self.bytes[at + 32..at + 48].iter().take_while(|&&mask| mask != 0).count();
            Condition::link(&self.bytes[at..at + compared])
        });
        addresses.chain(links).collect()
    }
}
