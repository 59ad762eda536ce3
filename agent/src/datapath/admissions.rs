//! The programs' queues of connections, and the accounts that they are charged to.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use aya::{
    Pod,
    maps::{Array, MapData, Queue},
};
use podlane_abi::{
    Account, Addr, Addr6, Address, Admission, IpFamily, Local, Usage, wide::StoredAs,
};

use super::{FlowTable, maps, table::Table};

type Accounts = Table<(IpFamily, Account), i32>;

/// Enters the connections that are in the flow tables already, unless that has been done. It comes
/// before the programs are attached.
pub fn index_once(max_flows: u32) -> Result<()> {
    maps::families().iter().try_for_each(|&family| match family {
        IpFamily::V4 => index::<Addr>(family, max_flows),
        IpFamily::V6 => index::<Addr6>(family, max_flows),
    })
}

fn index<A: Address>(family: IpFamily, max_flows: u32) -> Result<()>
where
    Admission<A>: Pod,
{
    let mut usage_map: Array<MapData, Usage> = maps::open_of(maps::USAGE, family)?;
    if usage_map.get(&0, 0)?.capacity != 0 {
        return Ok(());
    }
    let mut queue: Queue<MapData, Admission<A>> = maps::open_of(maps::ADMITTED, family)?;
    // An earlier attempt may have been cut short.
    while queue.pop(0).is_ok() {}
    let locals = Table::<IpAddr, Local>::hash(maps::LOCALS)?.entries()?;
    let mut usage = Usage { capacity: max_flows.try_into()?, ..Usage::default() };
    let mut counts = BTreeMap::<Account, i32>::new();
    for table in [FlowTable::current()?, FlowTable::previous()?] {
        table.for_each(|wide, flow| {
            let Some(key) = StoredAs::<A>::narrow(wide) else { return };
            let account = Account::of(key.tuple.src, locals.get(&wide.tuple.src).copied());
            if !flow.is_reply() && queue.push(Admission { key, account }, 0).is_ok() {
                usage.total += 1;
                usage.outside += i32::from(account.is_outside());
                *counts.entry(account).or_default() += 1;
            }
        })?;
    }
    let mut accounts = Accounts::hash(maps::ACCOUNTS)?;
    counts.into_iter().try_for_each(|(account, count)| accounts.put((family, account), count))?;
    Ok(usage_map.set(0, usage, 0)?)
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
