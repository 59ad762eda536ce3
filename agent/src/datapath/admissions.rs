//! The programs' queue of connections, and the accounts that they are charged to.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::{Array, MapData, Queue};
use podlane_abi::{Account, Addr, Admission, Local, Usage};

use super::{
    FlowTable, maps,
    mirror::{Hash, Store},
};

/// Enters the connections that are in the flow table already, unless that has been done. It comes
/// before the programs are attached.
pub fn index_once(max_flows: u32) -> Result<()> {
    let mut usage_map: Array<MapData, Usage> = maps::open("usage")?;
    if usage_map.get(&0, 0)?.capacity != 0 {
        return Ok(());
    }
    let mut queue: Queue<MapData, Admission> = maps::open("admitted")?;
    // An earlier attempt may have been cut short.
    while queue.pop(0).is_ok() {}
    let locals = maps::open::<Hash<Addr, Local>>("locals")?.entries()?;
    let mut usage = Usage { capacity: max_flows.try_into()?, ..Usage::default() };
    let mut counts = BTreeMap::<Account, i32>::new();
    for table in [Some(FlowTable::current()?), FlowTable::previous()?].into_iter().flatten() {
        table.for_each(|key, flow| {
            let account = Account::of(key.tuple.src, locals.get(&key.tuple.src).copied());
            if !flow.is_reply() && queue.push(Admission { key, account }, 0).is_ok() {
                usage.total += 1;
                usage.outside += i32::from(account.is_outside());
                *counts.entry(account).or_default() += 1;
            }
        })?;
    }
    let mut accounts: Hash<Account, i32> = maps::open("accounts")?;
    counts.into_iter().try_for_each(|(account, count)| accounts.put(account, count))?;
    Ok(usage_map.set(0, usage, 0)?)
}

/// How many connections each account has. Those that have none are closed.
pub fn accounts() -> Result<BTreeMap<Account, u32>> {
    let (mut map, mut counts) = (maps::open::<Hash<Account, i32>>("accounts")?, BTreeMap::new());
    for (account, count) in map.entries()? {
        match count.try_into() {
            Ok(count @ 1..) => drop(counts.insert(account, count)),
            _ => drop(map.delete(account)),
        }
    }
    Ok(counts)
}
