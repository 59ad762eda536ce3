//! Keeps the tags and security groups of attached ENIs as they should be.

use std::collections::{BTreeMap, BTreeSet};

use super::Pool;
use crate::{Action, Eni, Millis, Network, Owner, Placement, SecurityGroupId, ledger::Stage, tags};

impl Pool {
    pub(super) fn own_enis(&self) -> impl Iterator<Item = &Eni> {
        self.ledger.enis.values().filter(|eni| {
            matches!(eni.stage, Stage::Attached(_))
                && !eni.missing
                && matches!(eni.owner, Owner::Primary | Owner::Podlane | Owner::Efa)
        })
    }

    /// This comes before any growth, because under a policy that is scoped to the cluster, the
    /// primary ENI takes no address until it has the cluster's tag.
    pub(super) fn add_missing_tags(&self, now: Millis) -> Option<Action> {
        let housekeeping = Some(&self.policy.housekeeping).filter(|it| it.tags_existing_enis())?;
        let tags = housekeeping.tags_for(&self.instance.id);
        let lacks_some = |eni: &&Eni| {
            // A new ENI was created with its tags, although descriptions may not show them yet.
            let seen = self
                .seen_tags
                .get(&eni.id)
                .filter(|_| !self.describe.fresh_enis.contains_key(&eni.id));
            seen.is_some_and(|seen| tags.iter().any(|(key, value)| seen.get(key) != Some(value)))
        };
        let own =
            self.own_enis().filter(|eni| eni.owner != Owner::Primary || self.network().is_none());
        let eni = own.filter(lacks_some).min_by_key(|eni| eni.device_index())?;
        self.allowed(Action::Tag { eni: eni.id.clone(), tags }, now)
    }

    /// The groups of a new ENI. `None` until the primary ENI has been described.
    pub(super) fn security_groups(&self) -> Option<&Vec<SecurityGroupId>> {
        let primary = self.ledger.enis.get(&self.instance.primary.id)?;
        Some(match &self.policy.placement {
            Placement::Custom { security_groups: groups, .. }
            | Placement::Network { network: Network { security_groups: groups, .. }, .. }
                if !groups.is_empty() =>
            {
                groups
            }
            _ => &primary.security_groups,
        })
    }

    pub(super) fn tags_of_new_eni(&self) -> BTreeMap<String, String> {
        let mut all = self.policy.housekeeping.tags_for(&self.instance.id);
        if let Some(network) = self.network() {
            all.extend([
                (tags::NETWORK.into(), network.name.into()),
                (tags::NO_MANAGE.into(), "true".into()),
            ]);
        }
        all
    }

    /// Pods must lose a group when the node does, unless the settings give them groups of their own.
    pub(super) fn follow_security_groups(&self, now: Millis) -> Option<Action> {
        match &self.policy.placement {
            Placement::Node { .. } => {}
            Placement::Custom { security_groups, .. } if security_groups.is_empty() => {}
            Placement::Network { network, .. }
                if network.security_groups.is_empty() && network.mistake().is_none() => {}
            Placement::Custom { .. } | Placement::AwaitingEniConfig | Placement::Network { .. } => {
                return None;
            }
        }
        let groups = &self.ledger.enis.get(&self.instance.primary.id)?.security_groups;
        let unordered =
            |groups: &[SecurityGroupId]| groups.iter().cloned().collect::<BTreeSet<_>>();
        // An adapter's groups were chosen for its own traffic.
        let mut following = self.own_enis().filter(|eni| eni.owner != Owner::Efa);
        let eni = following.find(|eni| unordered(&eni.security_groups) != unordered(groups))?;
        let action = Action::SetSecurityGroups { eni: eni.id.clone(), groups: groups.clone() };
        self.allowed(action, now).filter(|_| !groups.is_empty())
    }
}
