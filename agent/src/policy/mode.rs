//! Which mode is in force where the settings name none.
//!
//! A new installation enforces. One that began with a release that enforced nothing only audits, as its
//! policies may never have been tried, or be another program's to enforce. The age of the installation's
//! objects tells the two apart on every node, whichever tool has applied them.

use std::time::Duration;

use k8s_openapi::{
    api::rbac::v1::{ClusterRole, ClusterRoleBinding},
    jiff::{SignedDuration, Timestamp},
};
use kube::{Api, Client, Error};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::settings::PolicyMode;

/// Helm and kubectl create roles before bindings. Other tools may create them side by side.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub mode: PolicyMode,
    /// The settings name none.
    pub is_default: bool,
}

impl Mode {
    /// `None` while it depends on what is not known yet.
    pub fn of(setting: Option<PolicyMode>, is_upgraded: Option<bool>) -> Option<Self> {
        let default = is_upgraded
            .map(|is_upgraded| if is_upgraded { PolicyMode::Audit } else { PolicyMode::Enforce });
        Some(Self { mode: setting.or(default)?, is_default: setting.is_none() })
    }
}

/// Asks until the API server answers.
pub async fn is_upgraded(client: Client) -> bool {
    let (roles, bindings) =
        (Api::<ClusterRole>::all(client.clone()), Api::<ClusterRoleBinding>::all(client));
    let ask = async || {
        let newer = roles.get("podlane-policy").await?.metadata.creation_timestamp;
        let older = bindings.get("podlane").await?.metadata.creation_timestamp;
        Ok(newer.zip(older).is_none_or(|(role, binding)| came_later(role.0, binding.0)))
    };
    loop {
        match timeout(Duration::from_secs(30), ask()).await {
            Ok(Ok(is_upgraded)) => return is_upgraded,
            // Only the image has been upgraded.
            Ok(Err(Error::Api(status))) if [403, 404].contains(&status.code) => return true,
            failure => debug!(?failure, "cannot tell the age of the installation"),
        }
        sleep(Duration::from_millis(fastrand::u64(1000..5000))).await;
    }
}

fn came_later(role: Timestamp, binding: Timestamp) -> bool {
    role.duration_since(binding) > TOLERANCE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_decides_and_otherwise_only_a_new_installation_enforces() {
        let mode = |setting, is_upgraded| Mode::of(setting, is_upgraded).map(|mode| mode.mode);
        assert_eq!(mode(Some(PolicyMode::Enforce), Some(true)), Some(PolicyMode::Enforce));
        assert_eq!(mode(Some(PolicyMode::Off), None), Some(PolicyMode::Off));
        assert_eq!(mode(None, Some(false)), Some(PolicyMode::Enforce));
        assert_eq!(mode(None, Some(true)), Some(PolicyMode::Audit));
        assert_eq!(mode(None, None), None);
    }

    #[test]
    fn objects_that_one_run_of_a_tool_made_are_of_the_same_age() {
        let at = |second| Timestamp::from_second(second).unwrap();
        assert_eq!(
            [-60, 0, 2, 60].map(|role| came_later(at(role), at(0))),
            [false, false, false, true]
        );
    }
}
