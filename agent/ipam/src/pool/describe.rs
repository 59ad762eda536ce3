//! Bringing the ledger in line with a description from EC2, which may be stale.
//!
//! Both kinds of staleness are resolved on the safe side. What a description leaves out is no
//! longer handed out, but no pod loses it. What it lists after podlane gave it back is given back
//! again, not used.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;

use super::{Pool, PoolRole};
use crate::{
    Eni, EniId, EniKind, EniView, MINUTE, Millis, Owner, SECOND,
    ledger::{Block, Stage},
    tags,
};

/// How long descriptions are expected to lag behind a change.
pub(crate) const LAG: Millis = 15 * SECOND;
/// How long after its time-out a call might still take effect.
pub(crate) const LATE_CALL: Millis = MINUTE;
/// How long what was given back is remembered.
const MEMORY: Millis = 15 * MINUTE;

impl Pool {
    /// `asked_at` is when the call was started.
    pub(super) fn absorb_enis(&mut self, views: &[EniView], asked_at: Millis, now: Millis) {
        self.seen_networks = views.iter().filter_map(EniView::network).collect();
        let (views, others): (Vec<_>, Vec<_>) = views.iter().partition(|view| self.is_own(view));
        for view in others {
            // An earlier description may have lacked the tags that show whose it is.
            if !self.ledger.has_pods(&view.id) {
                self.ledger.enis.remove(&view.id);
            }
        }
        self.describe.fresh_blocks.retain(|_, at| asked_at < *at + LAG);
        self.describe.fresh_enis.retain(|_, at| asked_at < *at + LAG);
        self.ledger.returned.retain(|_, returned| now < returned.at + MEMORY);
        self.ledger.deleted.retain(|_, at| now < *at + MEMORY);
        if self.describe.recheck_at.is_some_and(|at| at <= asked_at) {
            self.describe.recheck_at = None;
        }

        let is_listed = |id: &EniId| views.iter().any(|view| view.id == *id);
        let omitted: Vec<_> =
            self.ledger.enis.keys().filter(|id| !is_listed(id)).cloned().collect();
        for id in omitted {
            self.absorb_omission(&id, now);
        }
        for view in &views {
            if !self.ledger.deleted.contains_key(&view.id) {
                self.absorb_eni(view, asked_at, now);
            }
        }
        self.seen_tags = views.iter().map(|view| (view.id.clone(), view.tags.clone())).collect();
        self.locate_pods();
        self.update_reserved();
        self.describe.unconfirmed_until = 0;
        self.describe.must_describe = false;
    }

    pub(super) fn recheck(&mut self, now: Millis) {
        self.describe.recheck_at = Some(now + LAG);
    }

    /// Points each allocation at the ENI that has its address, where one has.
    pub(super) fn locate_pods(&mut self) {
        let attached =
            || self.ledger.enis.values().filter(|e| matches!(e.stage, Stage::Attached(_)));
        for (&address, allocation) in &mut self.ledger.allocations {
            if let Some(eni) = attached().find(|eni| eni.covers(address)) {
                allocation.eni = Some(eni.id.clone());
            }
        }
    }

    fn absorb_omission(&mut self, id: &EniId, now: Millis) {
        let in_use = self.ledger.eni(id).is_some_and(|eni| self.carries_pods(eni));
        let Some(eni) = self.ledger.enis.get_mut(id) else { return };
        match eni.stage {
            // The description may be older than the attach, or the ENI may have gone at once.
            Stage::Attached(_) if self.describe.fresh_enis.contains_key(id) => {
                self.describe.recheck_at.get_or_insert(now + LAG);
            }
            Stage::Attached(_) if !eni.missing => {
                eni.missing = true;
                for (block, state) in std::mem::take(&mut eni.blocks) {
                    if state == Block::Releasing {
                        self.note_returned(block, now);
                    }
                }
                self.recheck(now);
            }
            Stage::Attached(_) if in_use || eni.owner == Owner::Primary => {}
            Stage::Attached(_) if self.describe.recheck_at.is_some() => {}
            Stage::Attached(_) if eni.owner == Owner::Podlane => {
                eni.stage = Stage::Detached { at: now }
            }
            Stage::Attached(_) => drop(self.ledger.enis.remove(id)),
            Stage::Created { .. } | Stage::Detaching(_) | Stage::Detached { .. } => {}
        }
    }

    fn absorb_eni(&mut self, view: &EniView, asked_at: Millis, now: Millis) {
        let Some(mut attachment) = view.attachment.clone() else { return };
        let mut eni = self.eni_from(view, Stage::Attached(attachment.clone()));
        let known = self.ledger.enis.remove(&view.id);
        match known.as_ref().map(|known| &known.stage) {
            Some(Stage::Attached(old)) if self.describe.fresh_enis.contains_key(&view.id) => {
                attachment.delete_on_termination |= old.delete_on_termination;
                eni.stage = Stage::Attached(attachment);
            }
            Some(Stage::Detached { at }) if asked_at < at + LAG => {
                eni.stage = Stage::Detached { at: *at }
            }
            Some(Stage::Detaching(_) | Stage::Detached { .. }) => {
                eni.stage = Stage::Detaching(attachment);
            }
            Some(Stage::Created { .. }) => {
                self.describe.fresh_enis.insert(view.id.clone(), now);
            }
            Some(Stage::Attached(_)) | None => {}
        }
        eni.inherited = known.as_ref().is_none_or(|known| known.inherited);
        let known = known.map(|known| known.blocks).unwrap_or_default();
        if self.role == PoolRole::Main || eni.owner != Owner::Primary {
            eni.blocks = self.merge_blocks(&known, &view.blocks, asked_at);
        }
        let omitted = known.iter().filter(|(block, _)| !eni.blocks.contains_key(block));
        for (&block, &state) in omitted {
            if state == Block::Releasing {
                self.note_returned(block, now);
            } else {
                self.recheck(now);
            }
        }
        self.ledger.enis.insert(view.id.clone(), eni);
    }

    fn merge_blocks(
        &self,
        known: &BTreeMap<Ipv4Net, Block>,
        listed: &[Ipv4Net],
        asked_at: Millis,
    ) -> BTreeMap<Ipv4Net, Block> {
        let overlap = |a: &Ipv4Net, b: &Ipv4Net| a.contains(b) || b.contains(a);
        let fresh = &self.describe.fresh_blocks;
        let mut merged: BTreeMap<_, _> = known
            .iter()
            .filter(|(block, _)| fresh.contains_key(block))
            .map(|(&b, &s)| (b, s))
            .collect();
        for &block in listed {
            let state = match known.get(&block) {
                Some(Block::Quarantined { until }) if *until <= asked_at => Block::Held,
                Some(&state) => state,
                // EC2 has since given us these addresses in another block or on another ENI.
                None if (merged.keys().copied())
                    .chain(self.ledger.enis.values().flat_map(Eni::blocks))
                    .any(|other| overlap(&other, &block)) =>
                {
                    continue;
                }
                None => self.standing_of_new(block, asked_at),
            };
            merged.insert(block, state);
        }
        merged
    }

    /// The standing of a block that only a description vouches for.
    fn standing_of_new(&self, block: Ipv4Net, now: Millis) -> Block {
        let span = block.network()..=block.broadcast();
        let busy = self.ledger.allocations.range(span.clone()).next().is_some()
            || self.ledger.rested_at.range(span).any(|(_, &at)| now < at);
        if self.ledger.returned.contains_key(&block) {
            if busy { Block::Quarantined { until: now + LATE_CALL } } else { Block::Releasing }
        } else if now < self.ledger.blind_until {
            Block::Quarantined { until: self.ledger.blind_until }
        } else {
            Block::Held
        }
    }

    /// The ledger's entry for an ENI, without its blocks.
    pub(super) fn eni_from(&self, view: &EniView, stage: Stage) -> Eni {
        let owner = match view.tags.get(tags::INSTANCE) {
            _ if view.id == self.instance.primary.id => Owner::Primary,
            _ if view.is_disposable_by(&self.instance.id) => Owner::Podlane,
            _ if view.kind == EniKind::Efa && !view.is_hands_off() => Owner::Efa,
            _ if view.kind != EniKind::Plain || view.is_hands_off() => Owner::Foreign,
            Some(_) => Owner::Foreign,
            // Tags can lag behind the ENI that they were created with.
            None => match self.ledger.enis.get(&view.id) {
                Some(known) if known.owner == Owner::Podlane => Owner::Podlane,
                _ => Owner::Untagged,
            },
        };
        Eni {
            id: view.id.clone(),
            mac: view.mac,
            address: view.address,
            subnet_id: view.subnet_id.clone(),
            subnet: view.subnet,
            owner,
            security_groups: view.security_groups.clone(),
            tracking: view.tracking,
            express: view.express,
            ipv6_prefix: view
                .ipv6_prefixes
                .first()
                .copied()
                .filter(|_| self.network().is_some() && owner != Owner::Primary),
            stage,
            missing: false,
            inherited: false,
            blocks: BTreeMap::new(),
        }
    }
}
