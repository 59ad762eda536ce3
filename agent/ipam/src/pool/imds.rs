//! Notices from IMDS that somebody else has unassigned an address.
//!
//! Asking IMDS costs the account nothing, but it lags and sometimes omits a live address. So a missing
//! address only leads to one description from EC2, which decides.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net};

use super::{Pool, describe::LAG};
use crate::{
    Mac, Millis,
    ledger::{Block, Stage},
};

/// Each address and prefix that IMDS lists, with the MAC of its ENI.
pub type ImdsListing = BTreeSet<(Mac, IpNet)>;

/// Both sets have only blocks that the pool still holds.
#[derive(Debug, Default)]
pub(super) struct ImdsWatch {
    ever_listed: BTreeSet<Ipv4Net>,
    /// IMDS lacks these, and EC2 has been asked about them.
    unlisted: BTreeSet<Ipv4Net>,
}

impl Pool {
    /// A block that has vanished from IMDS goes to no pod until EC2 has confirmed it. One that IMDS has
    /// never listed is only asked about, since IMDS can lag by minutes.
    pub fn compare_with_imds(&mut self, listing: &ImdsListing, now: Millis) {
        let before = std::mem::take(&mut self.imds);
        let mut needs_describe = false;
        let enis = self.ledger.enis.values_mut();
        for eni in enis.filter(|eni| matches!(eni.stage, Stage::Attached(_))) {
            for (&block, state) in eni.blocks.iter_mut().filter(|(_, it)| **it != Block::Releasing)
            {
                let is_listed = listing.contains(&(eni.mac, block.into()));
                let was_listed = before.ever_listed.contains(&block);
                self.imds.ever_listed.extend((is_listed || was_listed).then_some(block));
                let is_fresh =
                    self.describe.fresh_blocks.get(&block).is_some_and(|at| now < at + LAG);
                if is_listed || is_fresh {
                    continue;
                }
                self.imds.unlisted.insert(block);
                if !before.unlisted.contains(&block) {
                    needs_describe = true;
                    if was_listed && *state == Block::Held {
                        (*state, self.changed) = (Block::Quarantined { until: now + LAG }, true);
                    }
                }
            }
        }
        if needs_describe {
            self.schedule_describe(now);
        }
    }
}
