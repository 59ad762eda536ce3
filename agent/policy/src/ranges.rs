//! Works out which rules' blocks of addresses hold each range, in one pass over the ranges.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use crate::{
    budget::{Exceeded, Meter},
    pool::Pool,
};

/// A number for all the peers of one rule together. Rules of NetworkPolicy's tier that have equal
/// ports and are in the same sets have one number, since it does not matter which of them matches.
pub type PeerId = u32;

/// The work of sorting one range that a block names, and of visiting it.
const WORK_PER_RANGE: usize = 8;

/// The ranges that blocks name. Each adds one to the blocks of a peer that hold its addresses, or,
/// as an exception, takes one away.
#[derive(Default)]
pub struct Blocks(Vec<(IpNet, PeerId, i32)>);

/// The ranges whose peers differ from those of the addresses around them, in ascending order.
#[derive(Default)]
pub struct Ranges(pub Vec<Range>);

pub struct Range {
    pub addresses: IpNet,
    /// Those of its addresses that lie in no smaller range, in ascending order.
    pub peers: Arc<[PeerId]>,
    /// The place of the smallest range around it.
    outer: Option<usize>,
}

/// How many blocks of each peer hold the addresses that are being visited. None has 0.
#[derive(Default)]
struct Holders(BTreeMap<PeerId, i32>);

impl Holders {
    /// Enters a range, or leaves it if `sign` is negative. Says whether a peer has come or gone.
    fn apply(&mut self, changes: &[(IpNet, PeerId, i32)], sign: i32) -> bool {
        let mut has_changed = false;
        for of_peer in changes.chunk_by(|a, b| a.1 == b.1) {
            let peer = of_peer[0].1;
            let old = self.0.remove(&peer).unwrap_or(0);
            let new = old + sign * of_peer.iter().map(|change| change.2).sum::<i32>();
            self.0.extend((new != 0).then_some((peer, new)));
            has_changed |= (old == 0) != (new == 0);
        }
        has_changed
    }
}

impl Blocks {
    pub fn add(&mut self, peer: PeerId, range: IpNet, except: &[IpNet]) {
        if except.iter().any(|hole| hole.contains(&range)) {
            return;
        }
        let mut holes: Vec<_> = except.iter().filter(|hole| range.contains(*hole)).collect();
        holes.sort_unstable();
        holes.dedup_by(|inner, outer| outer.contains(*inner));
        self.0.push((range, peer, 1));
        self.0.extend(holes.into_iter().map(|&hole| (hole, peer, -1)));
    }

    /// In ascending order, a range comes right before the ranges inside it.
    pub fn into_ranges(mut self, meter: &mut Meter) -> Result<Ranges, Exceeded> {
        meter.work(WORK_PER_RANGE * self.0.len())?;
        self.0.sort_unstable();
        let (mut ranges, mut holders) = (Vec::new(), Holders::default());
        let mut pool = Pool::<[PeerId]>::default();
        let mut entered = Vec::<(&[(IpNet, PeerId, i32)], Option<usize>)>::new();
        for changes in self.0.chunk_by(|a, b| a.0 == b.0) {
            let addresses = changes[0].0;
            while let Some((left, _)) = entered.pop_if(|(last, _)| !last[0].0.contains(&addresses))
            {
                holders.apply(left, -1);
            }
            let mut place = entered.last().and_then(|(_, place)| *place);
            if holders.apply(changes, 1) {
                meter.work(holders.0.len())?;
                meter.entries(1)?;
                let peers = pool.share(holders.0.keys().copied().collect::<Vec<_>>());
                let outer = place.replace(ranges.len());
                ranges.push(Range { addresses, peers, outer });
            }
            entered.push((changes, place));
        }
        Ok(Ranges(ranges))
    }
}

impl Ranges {
    /// The place of the smallest range that holds an address.
    pub fn around(&self, address: IpAddr) -> Option<usize> {
        let before = self.0.partition_point(|range| range.addresses.addr() <= address);
        let mut outwards =
            std::iter::successors(before.checked_sub(1), |&place| self.0[place].outer);
        outwards.find(|&place| self.0[place].addresses.contains(&address))
    }
}
