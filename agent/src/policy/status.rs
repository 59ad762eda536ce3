//! How far network policy has come, and what that means for a pod that is about to start.

use podlane_policy::Reach;

use super::Mode;
use crate::settings::PolicyMode;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Absent while it is not known.
    pub mode: Option<Mode>,
    /// Which pods the policies could select. Until `knows_policies`, it is what the last agent knew.
    pub reach: Option<Reach>,
    pub knows_policies: bool,
    /// Why the rules of the node's pods cannot be worked out, or do not fit.
    pub obstacle: Option<String>,
    /// The maps have had the rules of the node's pods at some time in this boot.
    pub has_been_in_force: bool,
}

/// What an ADD must do about network policy.
#[derive(Debug, PartialEq, Eq)]
pub enum Duty {
    None,
    /// It waits for the maps to know the pod, but can do without.
    Announce,
    /// It fails unless the pod's rules are in force.
    Protect,
}

impl Status {
    /// For a node that has no cluster.
    pub fn off() -> Self {
        let mode = Some(Mode { mode: PolicyMode::Off, is_default: true });
        Self { mode, knows_policies: true, has_been_in_force: true, ..Self::default() }
    }

    pub fn may_deny(&self) -> bool {
        self.mode.is_none_or(|mode| mode.mode.denies())
    }

    /// Whether waiting could still change the duty of an ADD.
    pub fn is_settled(&self) -> bool {
        !self.may_deny() || (self.mode.is_some() && self.knows_policies)
    }

    /// With nothing known, only a pod that has not come from the API server may start. The API server
    /// may be waiting for it.
    pub fn duty(&self, namespace: &str, is_from_api_server: bool) -> Duty {
        match &self.reach {
            None if self.may_deny() && is_from_api_server => Duty::Protect,
            Some(reach) if self.may_deny() && reach.includes(namespace) => Duty::Protect,
            Some(reach) if !reach.is_empty() => Duty::Announce,
            _ => Duty::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(mode: PolicyMode, namespaces: Option<&[&str]>) -> Status {
        let reach = namespaces.map(|names| Reach {
            namespaces: names.iter().map(|&name| name.into()).collect(),
            is_cluster_wide: false,
        });
        Status { mode: Mode::of(Some(mode), None), reach, ..Status::default() }
    }

    #[test]
    fn only_a_pod_that_some_policy_could_select_depends_on_the_api_server() {
        let stored = status(PolicyMode::Enforce, Some(&["shop"]));
        assert_eq!(
            ["shop", "other"].map(|name| stored.duty(name, true)),
            [Duty::Protect, Duty::Announce]
        );
        assert_eq!(stored.duty("shop", false), Duty::Protect);
        assert_eq!(status(PolicyMode::Enforce, Some(&[])).duty("shop", true), Duty::None);
    }

    #[test]
    fn after_a_boot_only_static_pods_start_before_the_policies_are_known() {
        for fresh in [Status::default(), status(PolicyMode::Enforce, None)] {
            assert!(!fresh.is_settled());
            assert_eq!(
                [true, false].map(|from_api| fresh.duty("shop", from_api)),
                [Duty::Protect, Duty::None]
            );
        }
    }

    #[test]
    fn an_audit_holds_up_no_pod() {
        assert!(status(PolicyMode::Audit, None).is_settled());
        assert_eq!(status(PolicyMode::Audit, None).duty("shop", true), Duty::None);
        assert_eq!(status(PolicyMode::Audit, Some(&["shop"])).duty("shop", true), Duty::Announce);
    }
}
