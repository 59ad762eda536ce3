//! Giving addresses and ENIs back.

use ipnet::Ipv4Net;

use super::{
    Pool,
    census::{Census, EniCount},
    goal::{Goal, LOW_WATER},
};
use crate::{
    Action, Millis, Owner, SECOND, Target,
    capacity::PREFIX_SIZE,
    count,
    ledger::{Block, Stage, size},
};

/// EC2 needs about this long after a detach before it will delete the ENI.
pub(super) const DETACH_TIME: Millis = 2500;
/// An ENI goes only if the others take this many pods more than the lead, or it would flap.
const ENI_HYSTERESIS: u32 = 3;

impl Pool {
    /// The next step for whatever has been withdrawn from the pool, but is still EC2's to take.
    pub(super) fn finish_leaving(&self, now: Millis) -> Option<Action> {
        self.ledger.enis.values().find_map(|eni| {
            let id = eni.id.clone();
            let action = match &eni.stage {
                Stage::Detaching(attachment) => {
                    Action::Detach { eni: id, attachment: attachment.id.clone() }
                }
                Stage::Detached { at } if at + DETACH_TIME <= now => Action::Delete { eni: id },
                Stage::Attached(_) => {
                    let releasing = eni.blocks.iter().filter(|&(_, &b)| b == Block::Releasing);
                    Action::Unassign { eni: id, blocks: one_kind(releasing.map(|(&b, _)| b))? }
                }
                Stage::Created { .. } | Stage::Detached { .. } => return None,
            };
            self.allowed(action, now)
        })
    }

    /// Gives back what the policy no longer allows, whatever the pool's size.
    pub(super) fn shed_misfits(&self, census: &Census<'_>, now: Millis) -> Option<Action> {
        let limit = self.policy.mode().eni_limit(&self.instance.limits);
        let too_many_enis = count(census.enis.iter().filter(|eni| eni.is_attached())) > limit
            || self.must_free_slot(now);
        let too_many_addresses =
            census.held.saturating_sub(self.policy.max_ips.unwrap_or(u32::MAX));
        self.releasable(census).find_map(|eni| {
            if (!eni.suits || too_many_enis) && self.may_detach(eni, now) {
                return self.allowed(detach(eni)?, now);
            }
            let subnet = &eni.eni.subnet_id;
            let is_fallback = self.uses_prefixes()
                && (self.fragmented(subnet).is_some()
                    || self.refusals.concern_prefixes(now)
                    || self.free_in(subnet) <= PREFIX_SIZE
                    || self.policy.max_ips.is_some());
            let may_swap = self.load.pending() == 0 && !is_fallback && self.trouble.is_none();
            let idle = eni.blocks.iter().filter(|block| block.is_idle()).map(|block| block.range);
            let mut excess = too_many_addresses;
            let misfits = idle.filter(|&block| {
                let in_excess = excess > 0;
                excess = excess.saturating_sub(size(block));
                in_excess || !eni.suits || (may_swap && !self.is_wanted_kind(block))
            });
            self.allowed(
                Action::Unassign { eni: eni.eni.id.clone(), blocks: one_kind(misfits)? },
                now,
            )
        })
    }

    /// What would bring the pool down to its target: a whole ENI if possible.
    pub(super) fn trim(&self, census: &Census<'_>, goal: Goal, now: Millis) -> Option<Action> {
        let awaits_pods = self.is_ipv6_alone() && self.load.pending() > 0;
        let is_last_reserved =
            self.is_reserved() && count(census.enis.iter().filter(|eni| eni.suits)) == 1;
        if goal.short > 0 || awaits_pods {
            return None;
        }
        let spare_eni = (self.releasable(census)).find(|eni| {
            eni.suits
                && !is_last_reserved
                && self.may_detach(eni, now)
                && self.can_spare(eni, census, goal)
        });
        if let Some(eni) = spare_eni {
            return detach(eni);
        }
        if matches!(self.target(), Target::WarmEnis(_)) {
            return None;
        }
        self.releasable(census).filter(|eni| eni.suits).find_map(|eni| {
            let mut idle: Vec<_> =
                eni.blocks.iter().filter(|b| b.is_idle()).map(|b| b.range).collect();
            idle.sort_by_key(|&block| (self.is_wanted_kind(block), std::cmp::Reverse(block)));
            let mut blocks = one_kind(idle.into_iter().filter(|&b| size(b) <= goal.surplus))?;
            blocks.truncate((goal.surplus / size(blocks[0])) as usize);
            Some(Action::Unassign { eni: eni.eni.id.clone(), blocks })
        })
    }

    /// How long a surplus must last before it goes back.
    pub(super) fn linger(&self) -> Millis {
        let cooldown = self.policy.housekeeping.cooldown;
        match self.target() {
            _ if self.load.draining => 0,
            Target::Adaptive => cooldown.clamp(SECOND, 20 * SECOND),
            _ => cooldown.clamp(SECOND, 5 * SECOND),
        }
    }

    /// The ENIs that podlane may take from, the one that pods would go to last first.
    fn releasable<'a>(&self, census: &'a Census<'a>) -> impl Iterator<Item = &'a EniCount<'a>> {
        census.enis.iter().rev().filter(|eni| eni.is_attached() && self.manages(eni.eni))
    }

    /// A draining node may be terminated at any moment, and EC2 deletes only attached ENIs with it.
    fn may_detach(&self, eni: &EniCount<'_>, now: Millis) -> bool {
        // A new ledger may not have heard of all that cools on it yet.
        let is_known = !eni.eni.inherited || now >= self.ledger.blind_until;
        is_known
            && eni.eni.owner == Owner::Podlane
            && eni.is_idle()
            && !eni.eni.missing
            && !self.load.draining
    }

    fn can_spare(&self, eni: &EniCount<'_>, census: &Census<'_>, goal: Goal) -> bool {
        if self.target() != Target::Adaptive {
            return eni.free <= goal.surplus;
        }
        // An ENI is worth more than the last few spare addresses on it.
        let free_elsewhere = census.free - eni.free;
        let dispensable = eni.free <= goal.surplus
            || (goal.surplus > 0
                && free_elsewhere >= self.load.pending() + LOW_WATER
                && free_elsewhere + census.used >= self.policy.minimum_ips);
        let slot_size = self.policy.mode().slot_size(&self.instance.limits);
        let fits_elsewhere = free_elsewhere + (census.open_slots - eni.open_slots) * slot_size;
        let margin = ENI_HYSTERESIS.min(self.instance.limits.slots_per_eni() / 3);
        dispensable && (goal.eni_lead == 0 || fits_elsewhere >= goal.eni_lead + margin)
    }
}

fn detach(eni: &EniCount<'_>) -> Option<Action> {
    Some(Action::Detach { eni: eni.eni.id.clone(), attachment: eni.eni.attachment()?.id.clone() })
}

/// The blocks that are of the same kind as the first, or `None` if there are none.
fn one_kind(blocks: impl Iterator<Item = Ipv4Net>) -> Option<Vec<Ipv4Net>> {
    let mut blocks = blocks.peekable();
    let length = blocks.peek()?.prefix_len();
    Some(blocks.filter(|block| block.prefix_len() == length).collect())
}
