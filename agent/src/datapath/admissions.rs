//! The programs' queues of connections, and the accounts that they are charged to.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use aya::{
    Pod,
    maps::{Array, HashMap, MapData},
};
use podlane_abi::{
    Account, Addr, Addr6, Address, Admission, Admissions, BATCH_LENGTH, Batch, BatchKey, IpFamily,
    Local, MOST_QUEUES, Usage, wide::StoredAs,
};

use super::{FlowTable, maps, table::Table};

type Accounts = Table<(IpFamily, Account), i32>;

/// Enters the connections that are in the flow tables already, unless that has been done. It comes
/// before the programs are attached.
pub fn index_once(max_flows: u32, cpus: u32) -> Result<()> {
    let queues = cpus.min(MOST_QUEUES.try_into()?);
    let empty = Usage { capacity: max_flows.try_into()?, queues, ..Usage::default() };
    maps::families().iter().try_for_each(|&family| match family {
        IpFamily::V4 => index::<Addr>(family, empty),
        IpFamily::V6 => index::<Addr6>(family, empty),
    })
}

/// They all go into the first queue, from which every CPU takes once the table fills.
fn index<A: Address + Default>(family: IpFamily, empty: Usage) -> Result<()>
where
    Admissions<A>: Pod,
    Batch<A>: Pod,
{
    let mut map: Array<MapData, Admissions<A>> = maps::open_of(maps::ADMISSIONS, family)?;
    if map.get(&0, 0)?.usage.capacity != 0 {
        return Ok(());
    }
    let (locals, mut queued) = (Table::<IpAddr, Local>::hash(maps::LOCALS)?.entries()?, Vec::new());
    for table in [FlowTable::current()?, FlowTable::previous()?] {
        table.for_each(|wide, flow| {
            if let Some(key) = StoredAs::<A>::narrow(wide).filter(|_| !flow.is_reply()) {
                let account = Account::of(key.tuple.src, locals.get(&wide.tuple.src).copied());
                queued.push(Admission { key, account });
            }
        })?;
    }
    queued.truncate(empty.capacity.try_into()?);

    let (mut all, mut counts) = (Admissions::new(empty), BTreeMap::<Account, i32>::new());
    let mut batches: HashMap<MapData, BatchKey, Batch<A>> =
        maps::open_of(maps::ADMITTED_BATCHES, family)?;
    for stretch in queued.chunks(BATCH_LENGTH as usize) {
        let mut batch = all.blank;
        batch.0[..stretch.len()].copy_from_slice(stretch);
        batches.insert(BatchKey::at(0, all.queues[0].tail), batch, 0)?;
        all.queues[0].tail += stretch.len() as u64;
    }
    for Admission { account, .. } in queued {
        all.usage.total += 1;
        all.usage.outside += i32::from(account.is_outside());
        *counts.entry(account).or_default() += 1;
    }
    let mut accounts = Accounts::hash(maps::ACCOUNTS)?;
    counts.into_iter().try_for_each(|(account, count)| accounts.put((family, account), count))?;
    Ok(map.set(0, all, 0)?)
}

/// How many connections each account has. Those that have none are closed.
pub fn accounts() -> Result<BTreeMap<(IpFamily, Account), u32>> {
    let (mut map, mut counts) = (Accounts::hash(maps::ACCOUNTS)?, BTreeMap::new());
    for (account, count) in map.entries()? {
        match count.try_into() {
            Ok(count @ 1..) => drop(counts.insert(account, count)),
            _ => map.delete(account),
        }
    }
    Ok(counts)
}
