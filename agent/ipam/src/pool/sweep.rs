//! What an idle node does: one look at EC2 every five minutes or more, some of them for leaks.

use super::{Pool, PoolRole};
use crate::{Action, EniId, EniView, MINUTE, Millis, SECOND, tags};

/// The least time between two calls of an idle node.
const QUIET: Millis = 5 * MINUTE + SECOND;
/// Of this many rounds, about an hour's, one sweeps the cluster and one the instance. Two count the
/// subnets, and at least every other one describes the ENIs.
const ROUNDS: u32 = 10;
/// Another instance's ENI may be about to be attached until it is this old.
const GRACE_SECONDS: u64 = 5 * 60;
/// Every node finds the same leaks, so each takes only a few of other instances'.
const MOST_PER_SWEEP: usize = 5;

#[derive(Debug)]
pub(super) struct Maintenance {
    /// A sweep outside the rounds: after a start, or after losing track of an ENI.
    pub sweep_at: Option<Millis>,
    /// That sweep has covered the instance, and has yet to cover the cluster.
    owes_cluster_sweep: bool,
    pub round_at: Millis,
    latest_round_at: Millis,
    round: u32,
    pub strays: Vec<EniId>,
}

impl Maintenance {
    pub fn new(now: Millis, rng: &mut fastrand::Rng) -> Self {
        let mut maintenance = Self {
            sweep_at: Some(now + rng.u64(2 * SECOND..4 * SECOND)),
            owes_cluster_sweep: false,
            round_at: 0,
            latest_round_at: 0,
            round: rng.u32(..ROUNDS),
            strays: Vec::new(),
        };
        maintenance.postpone_round(now, rng);
        maintenance
    }

    fn postpone_round(&mut self, now: Millis, rng: &mut fastrand::Rng) {
        self.round_at = now + rng.u64(QUIET..QUIET + 2 * MINUTE);
        self.latest_round_at = self.round_at + QUIET;
    }

    pub fn has_work(&self) -> bool {
        self.sweep_at.is_some() || self.owes_cluster_sweep || !self.strays.is_empty()
    }

    /// Keeps the next round well away from a call made now, but not for ever on a busy node.
    pub fn keep_quiet(&mut self, now: Millis) {
        self.round_at = self.round_at.max(now + QUIET).min(self.latest_round_at);
    }
}

impl Pool {
    /// In an IPv6 cluster there is no main pool, so each network's looks for leaks.
    pub(super) fn sweeps(&self) -> bool {
        self.role == PoolRole::Main || (self.is_ipv6_alone() && !self.neighbours.has_main_pool)
    }

    pub(super) fn next_maintenance(&mut self, now: Millis) -> Option<Action> {
        if let Some(eni) = self.maintenance.strays.last().cloned() {
            return self.allowed(Action::Delete { eni }, now);
        }
        if self.maintenance.sweep_at.take_if(|at| *at <= now).is_some() && self.sweeps() {
            // A cluster that was only found is not in the tags of the instance's earlier ENIs.
            let is_named = self.policy.housekeeping.cluster_name.is_some();
            self.maintenance.owes_cluster_sweep = !is_named && self.swept_cluster().is_some();
            return Some(self.sweep(is_named));
        }
        if std::mem::take(&mut self.maintenance.owes_cluster_sweep) {
            return Some(self.sweep(true));
        }
        if now < self.maintenance.round_at {
            return None;
        }
        self.maintenance.postpone_round(now, &mut self.rng);
        self.maintenance.round = (self.maintenance.round + 1) % ROUNDS;
        Some(match self.maintenance.round {
            0 | 5 if !self.sweeps() => return None,
            0 => self.sweep(true),
            5 => self.sweep(false),
            // Other nodes may need the spare addresses that this one took while there were plenty.
            2 | 7 => Action::DescribeSubnets,
            _ => Action::DescribeEnis,
        })
    }

    pub(super) fn next_round_without_changes(&mut self, now: Millis) -> Option<Action> {
        (self.maintenance.round_at <= now).then(|| {
            self.maintenance.postpone_round(now, &mut self.rng);
            Action::DescribeEnis
        })
    }

    /// Keeps the sweep that has just been answered from deleting ENIs that another pool may own.
    pub fn spare_strays(&mut self, is_spared: impl Fn(&EniId) -> bool) {
        self.maintenance.strays.retain(|stray| !is_spared(stray));
    }

    fn swept_cluster(&self) -> Option<&String> {
        let housekeeping = &self.policy.housekeeping;
        housekeeping.cluster().filter(|_| housekeeping.sweep_cluster)
    }

    fn sweep(&self, whole_cluster: bool) -> Action {
        let (tag, value) = match self.swept_cluster() {
            Some(name) if whole_cluster => (tags::CLUSTER, name),
            _ => (tags::INSTANCE, &self.instance.id),
        };
        Action::FindStrays { tag: tag.to_owned(), value: value.clone() }
    }

    /// Judges each ENI by its own tags: EC2's filters treat `*` and `?` in a name as wildcards.
    pub(super) fn absorb_strays(&mut self, mut views: Vec<EniView>, now: Millis) {
        views.retain(|view| {
            view.attachment.is_none()
                && view.tags.get(tags::INSTANCE).is_some_and(|id| view.is_made_for(id))
                && !self.ledger.enis.contains_key(&view.id)
        });
        self.rng.shuffle(&mut views);
        let is_own = |view: &&EniView| view.tags.get(tags::INSTANCE) == Some(&self.instance.id);
        let is_abandoned = |view: &&EniView| {
            !is_own(view)
                && self
                    .swept_cluster()
                    .is_some_and(|name| view.tags.get(tags::CLUSTER) == Some(name))
                && view.created_at.is_some_and(|at| at + GRACE_SECONDS <= self.unix_seconds(now))
        };
        // One of our own may be the result of a create call whose repeat is still to come.
        let own = views.iter().filter(is_own).filter(|_| self.ledger.unanswered_create.is_none());
        let others = views.iter().filter(is_abandoned).take(MOST_PER_SWEEP);
        self.maintenance.strays = others.chain(own).map(|view| view.id.clone()).collect();
    }
}
