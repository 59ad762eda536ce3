//! What the programs have noted of the connections that policy denies.

use std::collections::BTreeMap;

use anyhow::Result;
use podlane_abi::{
    DenialCause, Ruling, Side,
    wide::{Denial, FlowKey},
};

use super::table::Table;
use crate::clock;

pub struct Denials {
    recent: Table<FlowKey, Denial>,
    counts: Table<DenialCause, u64>,
}

impl Denials {
    pub fn open() -> Result<Self> {
        Ok(Self { recent: Table::hash("denials")?, counts: Table::hash("denial_counts")? })
    }

    /// The connections that were denied in the last [`podlane_abi::Denial::LIFETIME`].
    pub fn recent(&self) -> Result<BTreeMap<FlowKey, Denial>> {
        let (now, mut recent) = (clock::second(), BTreeMap::new());
        self.recent.for_each(|key, denial| {
            recent.extend(
                (now <= denial.at + podlane_abi::Denial::LIFETIME).then_some((key, denial)),
            );
        })?;
        Ok(recent)
    }

    /// The last denial of packets with this key, on whichever side they arrive.
    pub fn of(&self, key: &FlowKey) -> Option<Denial> {
        self.recent.get(FlowKey { side: Side::POD, ..*key })
    }

    /// How many connections each cause has denied since it came into force.
    pub fn counts(&self) -> Result<BTreeMap<DenialCause, u64>> {
        self.counts.entries()
    }

    pub fn keep_counts(&mut self, is_in_force: impl Fn(Ruling) -> bool) -> Result<()> {
        let gone = self.counts()?.into_keys().filter(|cause| !is_in_force(cause.ruling));
        gone.for_each(|cause| self.counts.delete(cause));
        Ok(())
    }
}
