//! Names for the denials in the maps.

use std::collections::BTreeMap;

use anyhow::Result;
use podlane_abi::{DenialCause, Ruling};
use podlane_policy::{Cause, Direction, Listing};
use serde::Serialize;

use crate::{datapath::Denials, store};

/// All that the rules in force can deny a connection for.
#[derive(Default)]
pub struct Causes(BTreeMap<Ruling, Cause>);

/// How many connections a policy has denied, and how many it would have in an audit.
#[derive(Serialize)]
pub struct DenialCount {
    pub policy: String,
    pub direction: Direction,
    pub denied: u64,
    pub audited: u64,
}

impl Causes {
    pub fn of(listing: &Listing) -> Self {
        Self(listing.causes())
    }

    /// As the agent last stored them.
    pub fn read() -> Result<Self> {
        Ok(Self::of(&store::read_policy_rules()?))
    }

    pub fn has(&self, ruling: Ruling) -> bool {
        self.0.contains_key(&ruling)
    }

    pub fn name(&self, ruling: Ruling) -> String {
        self.0
            .get(&ruling)
            .map_or("a rule that is no longer in force".to_owned(), ToString::to_string)
    }

    /// A count for each cause, in the order of their names.
    pub fn counts(&self) -> Result<Vec<DenialCount>> {
        let counts = Denials::open()?.counts()?;
        let count = |(&ruling, Cause { policy, direction }): (&Ruling, &Cause)| {
            let [denied, audited] = [0, 1].map(|is_audit| {
                counts.get(&DenialCause { ruling, is_audit }).copied().unwrap_or(0)
            });
            DenialCount { policy: policy.clone(), direction: *direction, denied, audited }
        };
        let mut all: Vec<_> = self.0.iter().map(count).collect();
        all.sort_by(|a, b| (&a.policy, a.direction).cmp(&(&b.policy, b.direction)));
        Ok(all)
    }
}
