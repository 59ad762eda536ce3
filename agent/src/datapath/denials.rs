//! What the programs have noted of the connections that policy denies.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::IterableMap;
use podlane_abi::{Denial, DenialCause, FlowKey, Ruling, Side};

use super::{
    maps,
    mirror::{Hash, Store},
    sys,
};
use crate::clock;

pub struct Denials {
    recent: Hash<FlowKey, Denial>,
    counts: Hash<DenialCause, u64>,
}

impl Denials {
    pub fn open() -> Result<Self> {
        Ok(Self { recent: maps::open("denials")?, counts: maps::open("denial_counts")? })
    }

    /// The connections that were denied in the last [`Denial::LIFETIME`].
    pub fn recent(&self) -> Result<BTreeMap<FlowKey, Denial>> {
        let (now, mut recent) = (clock::second(), BTreeMap::new());
        sys::for_each_entry(self.recent.map(), |key, denial: Denial| {
            recent.extend((now <= denial.at + Denial::LIFETIME).then_some((key, denial)));
        })?;
        Ok(recent)
    }

    /// The last denial of packets with this key, on whichever side they arrive.
    pub fn of(&self, key: &FlowKey) -> Option<Denial> {
        self.recent.get(&FlowKey { side: Side::POD, ..*key }, 0).ok()
    }

    /// How many connections each cause has denied since it came into force.
    pub fn counts(&self) -> Result<BTreeMap<DenialCause, u64>> {
        Ok(self.counts.entries()?)
    }

    pub fn keep_counts(&mut self, is_in_force: impl Fn(Ruling) -> bool) -> Result<()> {
        let mut gone = self.counts()?.into_keys().filter(|cause| !is_in_force(cause.ruling));
        Ok(gone.try_for_each(|cause| self.counts.delete(cause))?)
    }
}
