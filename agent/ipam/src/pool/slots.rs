//! The ENI slots of the default network card, which the main pool and the networks' pools share.
//!
//! Each pool keeps only its own ENIs in its ledger, and is told of the others'. A slot goes to whoever asks first. A
//! pool gives up an ENI that has no pod when another pool's pods wait for the slot.

use std::collections::BTreeSet;

use super::{Pool, PoolRole};
use crate::{Action, Eni, EniId, Millis, Owner, count, ledger::Stage};

/// What some pools have of the node, or want.
#[derive(Debug, Clone, Default)]
pub(super) struct Share {
    pub enis: BTreeSet<EniId>,
    pub device_indexes: BTreeSet<u32>,
    /// Slots for ENIs that are being created, or that a profile reserves.
    promised_slots: u32,
    /// Slots that are being freed, or would be for another pool.
    pub spare_slots: u32,
    pub wants_slot: bool,
    is_freeing_slot: bool,
    pub pods: u32,
    pub has_main_pool: bool,
}

impl Share {
    fn join(mut self, other: &Self) -> Self {
        self.enis.extend(other.enis.iter().cloned());
        self.device_indexes.extend(&other.device_indexes);
        self.promised_slots += other.promised_slots;
        self.spare_slots += other.spare_slots;
        self.wants_slot |= other.wants_slot;
        self.is_freeing_slot |= other.is_freeing_slot;
        self.pods += other.pods;
        self.has_main_pool |= other.has_main_pool;
        self
    }

    pub fn slots(&self) -> u32 {
        count(&self.enis) + self.promised_slots
    }
}

/// Tells each pool of the default network card what the others have.
pub fn share_slots(pools: &mut [&mut Pool], now: Millis) {
    if pools.len() < 2 {
        return;
    }
    let shares: Vec<_> = pools.iter().map(|pool| pool.share(now)).collect();
    for (place, pool) in pools.iter_mut().enumerate() {
        let others = shares.iter().enumerate().filter(|(other, _)| *other != place);
        pool.neighbours = others.fold(Share::default(), |all, (_, share)| all.join(share));
    }
}

fn is_leaving(eni: &Eni) -> bool {
    matches!(eni.stage, Stage::Detaching(_) | Stage::Detached { .. })
}

impl Pool {
    fn share(&self, now: Millis) -> Share {
        let secondary = || self.ledger.enis().filter(|eni| eni.owner != Owner::Primary);
        let attaching = match self.ledger.in_flight {
            Some(Action::Attach { device_index, .. }) => Some(device_index),
            _ => None,
        };
        Share {
            enis: secondary().map(|eni| eni.id.clone()).collect(),
            device_indexes: secondary().filter_map(Eni::device_index).chain(attaching).collect(),
            promised_slots: (self.is_creating()
                || (self.is_reserved() && secondary().next().is_none()))
            .into(),
            spare_slots: self.spare_slots(),
            wants_slot: self.wants_slot(now),
            is_freeing_slot: secondary().any(is_leaving),
            pods: self.pods(),
            has_main_pool: self.role == PoolRole::Main,
        }
    }

    pub(super) fn spare_slots(&self) -> u32 {
        let own = || self.ledger.enis().filter(|eni| eni.owner == Owner::Podlane);
        let staying = || own().filter(|eni| !is_leaving(eni));
        let empty = count(staying().filter(|eni| !self.carries_pods(eni)));
        let kept = u32::from(self.is_reserved() && empty == count(staying()));
        let may_give = self.load.pending() == 0 && !self.load.draining;
        count(own().filter(|eni| is_leaving(eni)))
            + if may_give { empty.saturating_sub(kept) } else { 0 }
    }

    /// Whether only a further ENI will do, for its pods or for its reservation.
    pub(super) fn wants_slot(&self, now: Millis) -> bool {
        let needed = self.load.pending().max(self.is_reserved().into());
        if needed == 0
            || self.is_creating()
            || self.describe.must_describe
            || self.free_in_subnets() <= 1
        {
            return false;
        }
        let census = self.census(now);
        if self.is_ipv6_alone() || self.load.pending() == 0 {
            return census.enis.iter().all(|eni| !eni.suits);
        }
        let slot_size = self.policy.mode().slot_size(&self.instance.limits);
        needed > census.free + census.cooling + census.open_slots * slot_size
    }

    /// Whether it must give up an ENI that has no pod, for another pool.
    pub(super) fn must_free_slot(&self, now: Millis) -> bool {
        self.neighbours.wants_slot
            && !self.neighbours.is_freeing_slot
            && !self.ledger.enis().any(is_leaving)
            && self.spare_slots() > 0
            && self.vacant_eni_slots(now) == 0
    }
}
