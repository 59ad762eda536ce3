//! Changes a table of legacy iptables.

use std::{collections::BTreeSet, fs::File};

use anyhow::{Context, Result};
use podlane_abi::IpFamily;

use super::{BUILT_IN, Blob, COUNTERS, Entry, NEXT_OFFSET, TARGET, TARGET_OFFSET, socket};
use crate::host::ChainEnd;

/// Every iptables command on the node takes this lock.
const LOCK: &str = "/proc/1/root/run/xtables.lock";

/// Deletes the rules that `is_unwanted_rule` picks by their chain and their text, in which comments
/// and the chain that they jump to stand. It also deletes those of the chains that `is_unwanted_chain`
/// picks that no other chain leads to.
pub fn delete(
    family: IpFamily,
    table: &str,
    is_unwanted_rule: impl Fn(&str, &str) -> bool,
    is_unwanted_chain: impl Fn(&str) -> bool,
) -> Result<()> {
    let Some((blob, _lock)) = read_locked(family, table)? else { return Ok(()) };
    let entries = blob.parse().context("a short rule")?;
    let starts = blob.chain_starts(&entries);
    let chain_of = |entry: &Entry<'_>| {
        let enclosing = || starts.range(..=entry.offset).next_back().map(|(_, &name)| name);
        entry.heading().or_else(enclosing).unwrap_or_default().to_owned()
    };
    let jump = |entry: &Entry<'_>| starts.get(&usize::try_from(entry.verdict()?).ok()?).copied();

    let mut kept: Vec<_> = entries.iter().collect();
    kept.retain(|entry| {
        let text =
            format!("{} {}", String::from_utf8_lossy(entry.bytes), jump(entry).unwrap_or_default());
        entry.heading().is_some() || !is_unwanted_rule(&chain_of(entry), &text)
    });
    let staying = kept.iter().filter(|entry| !is_unwanted_chain(&chain_of(entry)));
    let in_use: BTreeSet<_> = staying.filter_map(|entry| jump(entry)).collect();
    kept.retain(|entry| {
        let chain = chain_of(entry);
        !is_unwanted_chain(&chain) || in_use.contains(chain.as_str())
    });
    if kept.len() == entries.len() {
        return Ok(());
    }
    Ok(socket::replace(table, &compact(&blob, &kept)?, entries.len(), &counters(&blob, &kept))?)
}

/// A match or a target.
pub struct Extension {
    pub name: &'static str,
    pub revision: u8,
    /// Their length is a multiple of 8.
    pub options: Vec<u8>,
}

impl Extension {
    fn bytes(&self) -> Result<Vec<u8>> {
        let size = u16::try_from(TARGET + self.options.len())?;
        let mut bytes = [&size.to_ne_bytes(), self.name.as_bytes()].concat();
        bytes.resize(TARGET - 1, 0);
        bytes.push(self.revision);
        bytes.extend(&self.options);
        Ok(bytes)
    }
}

/// Adds a rule with one match to a built-in chain, unless a rule of that chain has `sign` in its text.
pub fn add_once(
    family: IpFamily,
    (table, chain): (&str, &str),
    end: ChainEnd,
    [only_match, target]: &[Extension; 2],
    sign: &str,
) -> Result<()> {
    let (blob, _lock) = read_locked(family, table)?.context("the table has gone")?;
    let entries = blob.parse().context("a short rule")?;
    let hook = BUILT_IN.iter().position(|&name| name == chain).context("no such chain")?;
    let (start, policy) = blob.hooks[hook].context("the table lacks the chain")?;
    let mut own = entries.iter().filter(|entry| (start..policy).contains(&entry.offset));
    if own.any(|entry| String::from_utf8_lossy(entry.bytes).contains(sign)) {
        return Ok(());
    }
    let (conditions, own_size) = blob.sizes();
    let (only_match, target) = (only_match.bytes()?, target.bytes()?);
    let mut bytes = [&vec![0; own_size][..], &only_match, &target].concat();
    for (field, value) in [(TARGET_OFFSET, own_size + only_match.len()), (NEXT_OFFSET, bytes.len())]
    {
        bytes[conditions + field..][..2].copy_from_slice(&u16::try_from(value)?.to_ne_bytes());
    }
    // It takes another entry's place, so whatever has led there leads to the new rule.
    let offset = if end == ChainEnd::Top { start } else { policy };
    let new = Entry { offset, bytes: &bytes, matches: &[], target: "new", options: &[] };
    let mut all: Vec<_> = entries.iter().collect();
    all.insert(all.partition_point(|entry| entry.offset < offset), &new);
    let mut changed = compact(&blob, &all)?;
    changed.hooks[hook] = Some((start, policy + bytes.len()));
    Ok(socket::replace(table, &changed, entries.len(), &counters(&blob, &all))?)
}

/// `None` if nothing has used the table. No iptables command runs while the file is open.
fn read_locked(family: IpFamily, table: &str) -> Result<Option<(Blob, File)>> {
    if !socket::is_used(family, table) {
        return Ok(None);
    }
    let lock = File::options().create(true).append(true).open(LOCK)?;
    lock.try_lock().context("another program is changing the rules")?;
    Ok(Some((socket::read(family, table)?, lock)))
}

fn counters(blob: &Blob, entries: &[&Entry<'_>]) -> Vec<[u8; COUNTERS]> {
    let at = blob.sizes().1 - COUNTERS;
    entries.iter().map(|entry| std::array::from_fn(|index| entry.bytes[at + index])).collect()
}

/// The table with only `kept`. An offset that led to a deleted rule leads to the next one.
fn compact(old: &Blob, kept: &[&Entry<'_>]) -> Result<Blob> {
    let mut offsets = vec![0];
    for entry in kept {
        offsets.push(offsets[offsets.len() - 1] + entry.bytes.len());
    }
    let moved = |offset: usize| offsets[kept.partition_point(|entry| entry.offset < offset)];
    let mut entries = Vec::new();
    for entry in kept {
        entries.extend(entry.bytes);
        if let Some(Ok(destination)) = entry.verdict().map(usize::try_from) {
            let at = entries.len() - entry.options.len();
            entries[at..at + 4].copy_from_slice(&i32::try_from(moved(destination))?.to_ne_bytes());
        }
    }
    Ok(Blob {
        family: old.family,
        hooks: old.hooks.map(|hook| hook.map(|(start, policy)| (moved(start), moved(policy)))),
        entries,
    })
}
