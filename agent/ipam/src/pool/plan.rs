//! Choosing the next EC2 call, and when to look again.

use super::{Pool, census::EniCount, shrink::DETACH_TIME};
use crate::{
    Action, Millis,
    ledger::{Block, Stage},
};

impl Pool {
    /// The EC2 call to start now, if any. Save the ledger before starting it, and report its
    /// outcome with [`Pool::complete`]; until then there is no other.
    pub fn plan(&mut self, now: Millis) -> Option<Action> {
        let census = self.census(now);
        let busy = census.used + census.cooling;
        self.ledger.history.note_busy(busy, now);
        if self.busy_since.is_some() {
            return None;
        }
        let mut action = self.next_action(now)?;
        self.withdraw(&mut action);
        self.busy_since = Some(now);
        self.maintenance.keep_quiet(now);
        if action.is_recorded() {
            self.ledger.in_flight = Some(action.clone());
            self.changed = true;
        }
        self.forget_rested(now);
        Some(action)
    }

    /// The next moment after `now` at which [`Pool::plan`] or [`Pool::allocate`] may answer
    /// differently without any event.
    pub fn next_wake(&self, now: Millis) -> Millis {
        let deletions = self.ledger.enis.values().filter_map(|eni| match eni.stage {
            Stage::Detached { at } => Some(at + DETACH_TIME),
            _ => None,
        });
        let timers = [
            Some(self.describe.unconfirmed_until),
            Some(self.describe.no_eni_slot_until),
            Some(self.ledger.blind_until),
            self.describe.recheck_at,
            self.maintenance.sweep_at,
            self.surplus_since.map(|since| since + self.linger()),
            self.ledger.history.next_expiry(),
        ];
        (timers.into_iter().flatten())
            .chain(self.ledger.rested_at.values().copied())
            .chain(self.backoffs.deadlines(self.load.pending() > 0))
            .chain(self.subnet_scan.deadlines())
            .chain(self.quarantines())
            .chain(deletions)
            .filter(|&at| at > now)
            .fold(self.maintenance.round_at.max(now + crate::SECOND), Millis::min)
    }

    fn quarantines(&self) -> impl Iterator<Item = Millis> + '_ {
        let enis = self.ledger.enis.values().filter(|eni| self.manages(eni));
        enis.flat_map(|eni| eni.blocks.values()).filter_map(|state| match state {
            Block::Quarantined { until } => Some(*until),
            _ => None,
        })
    }

    fn next_action(&mut self, now: Millis) -> Option<Action> {
        if self.describe.must_describe {
            return self.allowed(Action::DescribeEnis, now);
        }
        if !self.policy.housekeeping.provisions {
            return self.due_recheck(now).or_else(|| self.next_round_without_changes(now));
        }
        if self.subnet_scan.tried_at.is_none() {
            return Some(Action::DescribeSubnets);
        }
        let census = self.census(now);
        let goal = self.goal(&census, now);
        let for_pods = || (goal.needed > 0).then(|| self.grow(&census, goal, now)).flatten();
        let due = (self.finish_new_eni(now))
            .or_else(|| self.tie_to_instance(now))
            .or_else(|| self.due_recheck(now))
            .or_else(|| self.add_missing_tags(now))
            .or_else(|| self.follow_security_groups(now))
            .or_else(for_pods)
            .or_else(|| self.grow_for_ipv6(now))
            .or_else(|| self.finish_leaving(now))
            .or_else(|| self.shed_misfits(&census, now))
            .or_else(|| self.grow(&census, goal, now))
            .or_else(|| self.follow_options(now));
        let surplus = self.trim(&census, goal, now);
        let must_look = self.load.waiting > 0 && census.enis.iter().any(may_be_gone);
        // An old failure stands in nobody's way once there is nothing to ask for.
        let wants_more = (goal.short > 0 && self.supply(&census, now).0 > 0)
            || (self.is_ipv6_alone() && self.wants_slot(now));
        let satisfied = !wants_more && census.enis.iter().all(|e| e.is_attached() || !e.suits);
        if satisfied {
            self.trouble = None;
        }
        if must_look && self.describe.recheck_at.is_none() {
            self.recheck(now);
        }

        self.surplus_since = surplus.as_ref().map(|_| self.surplus_since.unwrap_or(now));
        let lingered = self.surplus_since.is_some_and(|since| since + self.linger() <= now);
        due.or_else(|| self.allowed(surplus?, now).filter(|_| lingered))
            .or_else(|| self.next_maintenance(now))
    }

    fn due_recheck(&self, now: Millis) -> Option<Action> {
        let is_due = self.quarantines().chain(self.describe.recheck_at).any(|at| at <= now);
        self.allowed(Action::DescribeEnis, now).filter(|_| is_due)
    }

    /// Takes out of the pool whatever `action` is about to give back.
    fn withdraw(&mut self, action: &mut Action) {
        self.just_withdrawn = false;
        match action {
            Action::Create(new) if new.token.is_empty() => {
                new.token = format!("podlane-{:x}-{:016x}", new.created_at, self.rng.u64(..));
            }
            Action::Unassign { eni, blocks } => {
                if let Some(eni) = self.ledger.enis.get_mut(eni) {
                    self.just_withdrawn =
                        blocks.iter().all(|block| eni.blocks.get(block) == Some(&Block::Held));
                    eni.blocks.extend(blocks.iter().map(|&block| (block, Block::Releasing)));
                }
            }
            Action::Detach { eni, .. } => {
                if let Some(eni) = self.ledger.enis.get_mut(eni)
                    && let Stage::Attached(attachment) = &eni.stage
                {
                    eni.stage = Stage::Detaching(attachment.clone());
                    self.just_withdrawn = true;
                }
            }
            _ => {}
        }
    }

    fn forget_rested(&mut self, now: Millis) {
        let enis = &self.ledger.enis;
        (self.ledger.rested_at)
            .retain(|&address, &mut at| now < at || enis.values().any(|eni| eni.covers(address)));
    }
}

/// Whether the ledger counts on addresses or holds a slot for an ENI that may no longer be there.
fn may_be_gone(eni: &EniCount<'_>) -> bool {
    let has_no_link = !eni.ready && eni.free > 0;
    eni.is_attached() && (has_no_link || (eni.eni.missing && eni.used == 0))
}
