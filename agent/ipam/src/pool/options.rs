//! Gives ENIs the options of the profile, or else those of the primary ENI.

use super::Pool;
use crate::{
    Action, AttachOptions, EnaExpress, Eni, EniOption, Millis, Owner, TrackingTimeouts,
    pool::PoolRole,
};

impl Pool {
    /// A restarted agent may learn them only after it has made its pools.
    pub fn set_features(&mut self, features: Option<crate::Features>) {
        self.instance.features = features;
    }

    fn primary(&self) -> Option<&Eni> {
        self.ledger.enis.get(&self.instance.primary.id)
    }

    fn express(&self) -> EnaExpress {
        let is_supported = self.instance.features.is_some_and(|it| it.ena_express);
        let chosen = self.policy.eni_options.express.filter(|_| is_supported);
        chosen.or(self.primary().map(|eni| eni.express)).unwrap_or_default()
    }

    /// Only Nitro takes timeouts.
    pub(super) fn tracking(&self) -> TrackingTimeouts {
        let of_primary = self.primary().map(|eni| eni.tracking).unwrap_or_default();
        if self.instance.limits.prefixes {
            self.policy.eni_options.tracking.over(of_primary)
        } else {
            of_primary
        }
    }

    /// Pods need the ENI more than its options, so it is attached without them once EC2 has rejected them.
    pub(super) fn attach_options(&self) -> AttachOptions {
        if self.rejects_attach_options {
            return AttachOptions::default();
        }
        let most = self
            .instance
            .features
            .and_then(|it| it.most_queues)
            .map(|it| it.min(self.instance.limits.vcpus).max(1));
        let queues = self
            .policy
            .eni_options
            .queues
            .zip(most)
            .map(|(wanted, most)| 1 << wanted.get().min(most).ilog2());
        AttachOptions { express: self.express(), queues }
    }

    /// An option that EC2 has refused is not asked for again until the policy changes.
    pub(super) fn follow_options(&self, now: Millis) -> Option<Action> {
        let (express, tracking) = (self.express(), self.policy.eni_options.tracking);
        let is_meant = |eni: &&Eni| {
            eni.owner == Owner::Podlane
                || (eni.owner == Owner::Primary && self.role == PoolRole::Main)
        };
        // A description may not show yet what an ENI has just been given.
        let settled = self
            .own_enis()
            .filter(is_meant)
            .filter(|eni| !self.describe.fresh_enis.contains_key(&eni.id));
        let changes = settled.flat_map(|eni| {
            let timeouts = tracking.over(eni.tracking);
            let options = [
                (eni.express != express).then_some(EniOption::Express(express)),
                (eni.tracking != timeouts && self.instance.limits.prefixes)
                    .then_some(EniOption::Tracking(timeouts)),
            ];
            options
                .into_iter()
                .flatten()
                .map(|option| Action::SetOption { eni: eni.id.clone(), option })
        });
        self.allowed(changes.into_iter().find(|it| !self.refused_options.contains(it))?, now)
    }
}
