//! What the programs have noted of the connections that policy denies.

use std::collections::BTreeMap;

use anyhow::Result;
use podlane_abi::{
    DenialCause, NameFinding, Ruling, Side,
    wide::{Denial, FlowKey},
};

use super::{maps, table::Table};
use crate::clock;

/// The map has room for 4,096 counts. With this many, a third of them go.
const MANY_COUNTS: usize = 3072;

pub struct Denials {
    recent: Table<FlowKey, Denial>,
    counts: Table<DenialCause, u64>,
}

/// Why no domain name has allowed the connection whose denial has this key.
pub fn finding_in(key: &FlowKey) -> NameFinding {
    NameFinding(key.reserved.to_le_bytes()[0])
}

impl Denials {
    pub fn open() -> Result<Self> {
        Ok(Self { recent: Table::hash(maps::DENIALS)?, counts: Table::hash(maps::DENIAL_COUNTS)? })
    }

    /// The connections that were denied in the last [`podlane_abi::Denial::LIFETIME`].
    pub fn recent(&self) -> Result<BTreeMap<FlowKey, Denial>> {
        self.recent_or(|_, _| false)
    }

    /// As [`Self::recent`], with the earlier ones that `still_stands` picks. It gets the key of the client's
    /// packets as they come from a pod.
    pub fn recent_or(
        &self,
        still_stands: impl Fn(&FlowKey, &Denial) -> bool,
    ) -> Result<BTreeMap<FlowKey, Denial>> {
        let (now, mut recent) = (clock::second(), BTreeMap::new());
        self.recent.for_each(|key, denial| {
            let is_recent = now <= denial.at + podlane_abi::Denial::LIFETIME;
            if is_recent || still_stands(&FlowKey { reserved: 0, ..key }, &denial) {
                recent.insert(key, denial);
            }
        })?;
        Ok(recent)
    }

    /// The last denial of a client's packets with this key, on whichever side they arrive.
    pub fn of(&self, key: &FlowKey) -> Option<Denial> {
        let with =
            |finding: &NameFinding| FlowKey { side: Side::POD, reserved: finding.0.into(), ..*key };
        NameFinding::ALL.iter().filter_map(|it| self.recent.get(with(it))).max_by_key(|it| it.at)
    }

    /// How many connections each cause has denied since it came into force.
    pub fn counts(&self) -> Result<BTreeMap<DenialCause, u64>> {
        self.counts.entries()
    }

    /// One pod can meet the policies of every namespace. Their smallest counts give way, so that those
    /// of the node's own pods always have room.
    pub fn make_room(&mut self, is_local: impl Fn(Ruling) -> bool) -> Result<()> {
        let counts = self.counts()?;
        if counts.len() >= MANY_COUNTS {
            let mut remote: Vec<_> =
                counts.into_iter().filter(|(it, _)| !is_local(it.ruling)).collect();
            remote.sort_unstable_by_key(|&(_, count)| count);
            remote.into_iter().take(MANY_COUNTS / 3).for_each(|(it, _)| self.counts.delete(it));
        }
        Ok(())
    }

    pub fn keep_counts(&mut self, is_in_force: impl Fn(Ruling) -> bool) -> Result<()> {
        let gone = self.counts()?.into_keys().filter(|cause| !is_in_force(cause.ruling));
        gone.for_each(|cause| self.counts.delete(cause));
        Ok(())
    }
}
