//! What each outcome of a call does to the ledger.

use ipnet::Ipv4Net;

use super::{Pool, describe::LATE_CALL};
use crate::{
    Action, Amount, Api, AttachOptions, Attachment, Cause, EniId, EniOption, EniView, Failure,
    MINUTE, Millis, NewEni, Outcome, Owner, Reply,
    ledger::{Block, Returned, Stage, size},
};

/// How long to insist on attaching or deleting an ENI that EC2 says is absent or in use.
const PATIENCE: Millis = 2 * MINUTE;

impl Pool {
    /// Reports the outcome of the action that [`Pool::plan`] gave last.
    pub fn complete(&mut self, action: &Action, outcome: Outcome, now: Millis) {
        let asked_at = self.busy_since.take().unwrap_or(now);
        self.ledger.in_flight = None;
        (self.changed, self.is_ownership_stale) = (true, true);
        let api = action.api();
        if *action == Action::DescribeSubnets {
            self.subnet_scan.tried(self.load.waiting_nodes, now, &mut self.rng);
        }
        match outcome {
            Ok(reply) => {
                self.backoffs.succeeded(api);
                self.refusals.forget(action);
                self.trouble.take_if(|(failed, _)| *failed == api);
                self.absorb_reply(action, reply, asked_at, now);
            }
            Err(failure) => {
                self.note_trouble(action, &failure, now);
                self.absorb_failure(action, &failure, now);
            }
        }
    }

    fn note_trouble(&mut self, action: &Action, failure: &Failure, now: Millis) {
        let api = action.api();
        // The next request is a smaller or a different one, so it need not wait.
        if matches!(failure, Failure::SubnetFull | Failure::NoFreePrefix) {
            self.trouble = None;
            return;
        }
        if matches!(failure, Failure::Rejected(_)) {
            self.refusals.note(action, now);
        }
        self.backoffs.failed(api, now, &mut self.rng);
        let blocks_growth = match action {
            Action::DescribeEnis => self.describe.must_describe,
            Action::Assign { .. } | Action::Create(_) | Action::Attach { .. } => true,
            _ => false,
        };
        if blocks_growth {
            self.trouble = Some((api, Cause::of(api, failure)));
        }
        if api == Api::DescribeNetworkInterfaces && *failure != Failure::Throttled {
            self.describe.unconfirmed_until = 0;
        }
    }

    fn absorb_reply(&mut self, action: &Action, reply: Reply, asked_at: Millis, now: Millis) {
        match (action, reply) {
            (_, Reply::Enis(views)) => self.absorb_enis(&views, asked_at, now),
            (_, Reply::Subnets(views)) => self.absorb_subnets(views),
            (_, Reply::Strays(views)) => self.absorb_strays(views, now),
            (Action::Assign { eni, amount }, Reply::Assigned(blocks)) => {
                self.confirm(eni, *amount, &blocks, now);
            }
            (Action::Create(new), Reply::Created(view)) => self.created(new, &view, now),
            (&Action::Attach { ref eni, device_index, options }, Reply::Attached(id)) => {
                self.note_option(eni, EniOption::Express(options.express));
                let attachment = Attachment { id, device_index, delete_on_termination: false };
                self.set_stage(eni, Stage::Attached(attachment));
                self.describe.fresh_enis.insert(eni.clone(), now);
                self.describe.taken_indexes.clear();
            }
            (Action::DeleteOnTermination { eni, .. }, _) => {
                if let Some(Stage::Attached(attachment)) =
                    self.ledger.enis.get_mut(eni).map(|eni| &mut eni.stage)
                {
                    attachment.delete_on_termination = true;
                }
            }
            (Action::Tag { eni, tags }, _) => {
                self.seen_tags.entry(eni.clone()).or_default().extend(tags.clone());
            }
            (Action::SetSecurityGroups { eni, groups }, _) => {
                if let Some(eni) = self.ledger.enis.get_mut(eni) {
                    eni.security_groups.clone_from(groups);
                }
                // The groups may have come from a stale description.
                self.recheck(now);
            }
            (Action::SetOption { eni, option }, _) => {
                self.note_option(eni, *option);
                self.describe.fresh_enis.insert(eni.clone(), now);
                self.recheck(now);
            }
            (Action::Unassign { eni, blocks }, _) => self.unassigned(eni, blocks, now),
            (Action::Detach { eni, .. }, _) => self.set_stage(eni, Stage::Detached { at: now }),
            (Action::Delete { eni }, _) => self.deleted(eni, now),
            // A reply of the wrong kind says nothing about what the call did.
            _ => self.absorb_failure(action, &Failure::Unreachable(String::new()), now),
        }
    }

    pub(super) fn absorb_failure(&mut self, action: &Action, failure: &Failure, now: Millis) {
        use Failure::{NoFreePrefix, NotFound, SubnetFull, Unreachable};
        match (action, failure) {
            (Action::Assign { eni, amount }, SubnetFull | NoFreePrefix) => {
                if let Some(subnet) = self.ledger.enis.get(eni).map(|eni| eni.subnet_id.clone()) {
                    self.note_refused(&subnet, *amount, now);
                }
            }
            (Action::Create(new), _) => self.create_failed(new, failure, now),
            (Action::Delete { eni }, _) => self.delete_failed(eni, failure, now),
            (Action::Detach { eni, .. }, NotFound) => {
                self.set_stage(eni, Stage::Detached { at: now });
            }
            (Action::SetOption { .. }, Failure::Denied(_) | Failure::Rejected(_)) => {
                self.refused_options.push(action.clone());
            }
            _ if failure.is_before_ec2() => {
                if self.just_withdrawn {
                    self.restore(action);
                }
            }
            (Action::DescribeEnis | Action::DescribeSubnets | Action::FindStrays { .. }, _)
            | (Action::Detach { .. } | Action::DeleteOnTermination { .. }, Unreachable(_)) => {}
            (&Action::Attach { ref eni, device_index, options }, _) => {
                self.rejects_attach_options |=
                    matches!(failure, Failure::Rejected(_)) && options != AttachOptions::default();
                self.attach_failed(eni, device_index, failure, now);
            }
            (Action::Unassign { blocks, .. }, Unreachable(_)) => {
                let returned = Returned { at: now, unsafe_until: now + LATE_CALL };
                self.ledger.returned.extend(blocks.iter().map(|&block| (block, returned)));
            }
            // An assign call without an answer ends here too: it is never repeated blindly.
            _ => self.schedule_describe(now),
        }
    }

    /// Puts back what was withdrawn for a call that certainly changed nothing.
    fn restore(&mut self, action: &Action) {
        let (Action::Unassign { eni, .. } | Action::Detach { eni, .. }) = action else { return };
        let Some(eni) = self.ledger.enis.get_mut(eni) else { return };
        match (action, &eni.stage) {
            (Action::Unassign { blocks, .. }, _) => {
                eni.blocks.extend(blocks.iter().map(|&block| (block, Block::Held)));
            }
            (_, Stage::Detaching(attachment)) => eni.stage = Stage::Attached(attachment.clone()),
            _ => {}
        }
    }

    /// Says that the ENIs may differ from the ledger. They are described before the next change, and
    /// again once descriptions have caught up.
    pub fn schedule_describe(&mut self, now: Millis) {
        self.describe.must_describe = true;
        self.recheck(now);
    }

    fn note_option(&mut self, id: &EniId, option: EniOption) {
        match (self.ledger.enis.get_mut(id), option) {
            (Some(eni), EniOption::Express(express)) => eni.express = express,
            (Some(eni), EniOption::Tracking(tracking)) => eni.tracking = tracking,
            (None, _) => {}
        }
    }

    fn set_stage(&mut self, id: &EniId, stage: Stage) {
        if let Some(eni) = self.ledger.enis.get_mut(id) {
            eni.stage = stage;
        }
    }

    /// Takes in blocks that EC2 has just assigned.
    fn confirm(&mut self, id: &EniId, amount: Amount, blocks: &[Ipv4Net], now: Millis) {
        let overlaps = |a: &Ipv4Net| blocks.iter().any(|b| a.contains(b) || b.contains(a));
        // Whatever else the ledger has for these addresses was taken away behind our back.
        let mut quarantined_until = 0;
        for eni in self.ledger.enis.values_mut() {
            for (_, state) in eni.blocks.extract_if(.., |block, _| overlaps(block)) {
                if let Block::Quarantined { until } = state {
                    quarantined_until = quarantined_until.max(until);
                }
            }
        }
        let Some(eni) = self.ledger.enis.get_mut(id) else { return };
        // Some implementations of EC2's API list the ENI's own address in their reply too.
        for &block in blocks.iter().filter(|block| block.addr() != eni.address) {
            let unsafe_until =
                self.ledger.returned.remove(&block).map_or(0, |old| old.unsafe_until);
            let until = unsafe_until.max(quarantined_until);
            let state = if now < until { Block::Quarantined { until } } else { Block::Held };
            eni.blocks.insert(block, state);
            self.ledger.requested.insert(block);
            self.describe.fresh_blocks.insert(block, now);
        }
        let subnet = eni.subnet_id.clone();
        self.note_granted(&subnet, amount);
        self.locate_pods();
        self.trouble = None;
        if blocks.iter().copied().map(size).sum::<u32>() < amount.addresses() {
            self.schedule_describe(now);
        }
    }

    fn created(&mut self, new: &NewEni, view: &EniView, now: Millis) {
        self.ledger.unanswered_create = None;
        let mut eni = self.eni_from(view, Stage::Created { at: now });
        eni.owner = Owner::Podlane;
        eni.security_groups.clone_from(&new.security_groups);
        self.ledger.enis.entry(view.id.clone()).or_insert(eni);
        self.note_taken(&new.subnet, 1);
        self.confirm(&view.id, new.amount, &view.blocks, now);
    }

    fn create_failed(&mut self, new: &NewEni, failure: &Failure, now: Millis) {
        match failure {
            Failure::Unreachable(_) => self.ledger.unanswered_create = Some(new.clone()),
            // These say nothing about an earlier attempt with the same token.
            _ if failure.is_before_ec2() => {}
            _ => {
                if self.ledger.unanswered_create.take().is_some() {
                    self.maintenance.sweep_at = Some(now + LATE_CALL);
                }
                if matches!(failure, Failure::SubnetFull | Failure::NoFreePrefix) {
                    self.note_refused(&new.subnet, new.amount, now);
                }
            }
        }
    }

    fn attach_failed(&mut self, id: &EniId, device_index: u32, failure: &Failure, now: Millis) {
        let stage = self.ledger.enis.get(id).map(|eni| &eni.stage);
        let mut give_up = matches!(stage, Some(Stage::Created { at }) if at + PATIENCE <= now);
        match failure {
            Failure::Unreachable(_) => {
                give_up = false;
                self.schedule_describe(now);
            }
            Failure::NotFound => {}
            Failure::IndexTaken => {
                self.describe.taken_indexes.insert(device_index);
                self.schedule_describe(now);
            }
            Failure::NoEniSlot | Failure::EniFull => {
                give_up = true;
                self.describe.no_eni_slot_until = now + MINUTE;
                self.schedule_describe(now);
            }
            _ => self.schedule_describe(now),
        }
        if give_up {
            self.set_stage(id, Stage::Detached { at: now });
        }
    }

    pub(super) fn note_returned(&mut self, block: Ipv4Net, now: Millis) {
        let unsafe_until = self.ledger.returned.get(&block).map_or(0, |old| old.unsafe_until);
        self.ledger.returned.insert(block, Returned { at: now, unsafe_until });
        self.describe.fresh_blocks.remove(&block);
    }

    fn unassigned(&mut self, id: &EniId, blocks: &[Ipv4Net], now: Millis) {
        let Some(eni) = self.ledger.enis.get_mut(id) else { return };
        eni.blocks.retain(|block, _| !blocks.contains(block));
        let subnet = eni.subnet_id.clone();
        for &block in blocks {
            self.note_returned(block, now);
            self.note_taken(&subnet, -i64::from(size(block)));
        }
    }

    fn deleted(&mut self, id: &EniId, now: Millis) {
        self.maintenance.strays.retain(|stray| stray != id);
        self.ledger.deleted.insert(id.clone(), now);
        if let Some(eni) = self.ledger.enis.remove(id) {
            let addresses = 1 + eni.blocks().map(size).sum::<u32>();
            self.note_taken(&eni.subnet_id, -i64::from(addresses));
        }
    }

    fn delete_failed(&mut self, id: &EniId, failure: &Failure, now: Millis) {
        let stage = self.ledger.enis.get(id).map(|eni| &eni.stage);
        match (stage, failure) {
            (_, Failure::NotFound) => self.deleted(id, now),
            // The next sweep finds a stray again if it is still one.
            (None, _) => self.maintenance.strays.retain(|stray| stray != id),
            // Somebody has attached it elsewhere.
            (Some(Stage::Detached { at }), Failure::InUse) if at + PATIENCE <= now => {
                self.ledger.enis.remove(id);
                self.recheck(now);
            }
            (Some(_), Failure::InUse) if self.describe.recheck_at.is_none() => self.recheck(now),
            _ => {}
        }
    }
}
