//! Names for the denials in the maps.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use anyhow::Result;
use podlane_abi::{DenialCause, Ruling};
use podlane_messages::drops::DenialCount;
use podlane_policy::{Cause, Direction, Listing};

use crate::store;

/// All that the rules in force can deny a connection for.
#[derive(Default)]
pub struct Causes {
    local: BTreeMap<Ruling, Cause>,
    /// Those of the local ones that the audit of single policies can give.
    audited: BTreeSet<Ruling>,
    /// Those of other nodes' pods are many, so they are read only for a ruling that `local` lacks.
    remote: OnceLock<BTreeMap<Ruling, Cause>>,
}

impl Causes {
    pub fn of(listing: &Listing) -> Self {
        let audited = listing.audit.iter().flat_map(|audit| audit.causes().into_keys()).collect();
        Self { local: listing.causes(), audited, remote: OnceLock::new() }
    }

    /// As the agent last stored them.
    pub fn read() -> Result<Self> {
        Ok(Self::of(&store::read_policy_rules()?))
    }

    /// Has the causes of other nodes' pods read again when they are next needed.
    pub fn forget_remote(&mut self) {
        self.remote.take();
    }

    fn find(&self, ruling: Ruling) -> Option<&Cause> {
        let read = || store::read_remote_causes().into_iter().map(|it| (it.ruling(), it)).collect();
        self.local.get(&ruling).or_else(|| self.remote.get_or_init(read).get(&ruling))
    }

    pub fn has(&self, ruling: Ruling) -> bool {
        self.find(ruling).is_some()
    }

    /// Whether a rule of one of this node's pods gives the ruling.
    pub fn is_local(&self, ruling: Ruling) -> bool {
        self.local.contains_key(&ruling)
    }

    /// Whether an audited policy that is still in force has made this finding. The programs delete it once
    /// they allow its connection, so for an open connection it holds however old it is.
    pub fn is_standing_audit(&self, cause: DenialCause) -> bool {
        cause.is_audit != 0 && self.audited.contains(&cause.ruling)
    }

    pub fn direction(&self, ruling: Ruling) -> Option<Direction> {
        self.find(ruling).map(|cause| cause.direction)
    }

    pub fn name(&self, ruling: Ruling) -> String {
        self.find(ruling)
            .map_or("a rule that is no longer in force".to_owned(), ToString::to_string)
    }

    /// A count for each cause of this node's pods, and for each other that has denied something, in the
    /// order of their names.
    pub fn by_policy(&self, counts: &BTreeMap<DenialCause, u64>) -> Vec<DenialCount> {
        let counted = counts.keys().filter_map(|it| Some((&it.ruling, self.find(it.ruling)?)));
        let causes: BTreeMap<_, _> = self.local.iter().chain(counted).collect();
        let count = |(&ruling, Cause { policy, direction }): (&Ruling, &Cause)| {
            let [denied, audited] = [0, 1].map(|is_audit| {
                counts.get(&DenialCause { ruling, is_audit }).copied().unwrap_or(0)
            });
            DenialCount { policy: policy.clone(), direction: *direction, denied, audited }
        };
        let mut all: Vec<_> = causes.into_iter().map(count).collect();
        all.sort_by(|a, b| (&a.policy, a.direction).cmp(&(&b.policy, b.direction)));
        all
    }
}
