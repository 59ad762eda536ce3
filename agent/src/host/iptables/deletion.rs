//! Takes rules and chains out of a table of legacy iptables.

use std::{collections::BTreeSet, fs::File};

use anyhow::{Context, Result};
use podlane_abi::IpFamily;

use super::{Blob, COUNTERS, Entry, socket};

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
    if !socket::table_names(family).iter().any(|name| name == table) {
        return Ok(());
    }
    let lock = File::options().create(true).append(true).open(LOCK)?;
    lock.try_lock().context("another program is changing the rules")?;
    let blob = socket::read(family, table)?;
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
    let at = blob.sizes().1 - COUNTERS;
    let counters: Vec<_> =
        kept.iter().map(|entry| std::array::from_fn(|index| entry.bytes[at + index])).collect();
    Ok(socket::replace(table, &compact(&blob, &kept)?, entries.len(), &counters)?)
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
