//! The programs' counts of bytes.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::{
    Pod,
    maps::{MapData, PerCpuHashMap},
};
use podlane_abi::{Addr, Addr6, Address, ByteCounts, IpFamily, TrafficKey, wide::FlowKey};
use podlane_state::accounts::{CountedEnd, Counts};

use super::{
    FlowTable,
    maps::{self, Scalars, scalar},
    table::Table,
};
use crate::clock;

/// For how many seconds after an observer's last look the programs count each connection's bytes.
const LEASE: u32 = 10;

type CountMap<A> = PerCpuHashMap<MapData, TrafficKey<A>, ByteCounts>;

fn source<A: Address>(key: &TrafficKey<A>) -> CountedEnd {
    match key.veth {
        0 => CountedEnd::Frontend((key.address.into(), key.port).into(), key.protocol),
        veth => CountedEnd::Veth(veth),
    }
}

/// The bytes of each pod and frontend, in both families together.
pub fn traffic_counts() -> Result<Counts> {
    fn add<A: Address>(counts: &mut Counts, family: IpFamily) -> Result<()>
    where
        TrafficKey<A>: Pod,
    {
        let mut sums = BTreeMap::new();
        // A walk starts again if its entry is deleted, so an entry may come twice.
        for entry in &maps::open_of::<CountMap<A>>(maps::TRAFFIC, family)? {
            let (key, parts) = entry?;
            let sum = |of: fn(&ByteCounts) -> u64| parts.iter().map(of).fold(0, u64::wrapping_add);
            // A packet that was in the stack when the counting began is taken off a count that never had it.
            let bytes =
                [sum(|it| it.sent).cast_signed().max(0).cast_unsigned(), sum(|it| it.received)];
            sums.insert((source(&key), key.class.0), bytes);
        }
        for ((source, class), [sent, received]) in sums {
            let sum = counts.entry(source).or_default().entry(class).or_default();
            *sum = [sum[0] + sent, sum[1] + received];
        }
        Ok(())
    }
    let mut counts = Counts::new();
    for &family in maps::families() {
        family.pick::<fn(&mut _, _) -> _>(add::<Addr>, add::<Addr6>)(&mut counts, family)?;
    }
    Ok(counts)
}

pub fn forget_traffic(is_over: impl Fn(CountedEnd) -> bool) -> Result<()> {
    fn forget<A: Address>(family: IpFamily, is_over: &dyn Fn(CountedEnd) -> bool) -> Result<()>
    where
        TrafficKey<A>: Pod,
    {
        let mut map = maps::open_of::<CountMap<A>>(maps::TRAFFIC, family)?;
        let keys: Vec<_> = map.keys().collect::<Result<_, _>>()?;
        Ok(keys.iter().filter(|key| is_over(source(key))).try_for_each(|key| map.remove(key))?)
    }
    maps::families().iter().try_for_each(|&family| match family {
        IpFamily::V4 => forget::<Addr>(family, &is_over),
        IpFamily::V6 => forget::<Addr6>(family, &is_over),
    })
}

pub fn is_counting_off() -> Result<bool> {
    Ok(Scalars::open()?.get(scalar::IS_COUNTING_OFF)? != 0)
}

/// The bytes of pods' connections, by the key of each one's first packet.
pub struct ConnectionBytes(Table<FlowKey, ByteCounts>);

impl ConnectionBytes {
    /// The size of each family's map.
    pub const CAPACITY: usize = 65_536;

    /// Has the programs count these for some more seconds.
    pub fn observe() -> Result<Self> {
        Scalars::open()?.set(scalar::CONNECTION_BYTES_LEASE, clock::second() + LEASE)?;
        Table::hash(maps::CONNECTION_BYTES).map(Self)
    }

    /// Returns the counts, and frees those of connections that have left the flow table. `is_known` spares
    /// the look at that table.
    pub fn collect(
        &mut self,
        is_known: impl Fn(&FlowKey) -> bool,
    ) -> Result<BTreeMap<FlowKey, ByteCounts>> {
        let (counts, flows, now) = (self.0.entries()?, FlowTable::current()?, clock::second());
        let has_ended =
            |key: &FlowKey| !is_known(key) && flows.get(*key).is_none_or(|it| it.expires < now);
        counts.keys().copied().filter(has_ended).for_each(|key| self.0.delete(key));
        Ok(counts)
    }

    /// Frees all counts if nobody observes any more.
    pub(super) fn forget_unobserved() -> Result<()> {
        let (mut scalars, place) = (Scalars::open()?, scalar::CONNECTION_BYTES_LEASE);
        if (1..clock::second()).contains(&scalars.get(place)?) {
            scalars.set(place, 0)?;
            Table::<FlowKey, ByteCounts>::hash(maps::CONNECTION_BYTES)?.take_all()?;
        }
        Ok(())
    }
}
