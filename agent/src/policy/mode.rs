//! The mode of network policy that is in force.

use serde::{Deserialize, Serialize};

use crate::settings::PolicyMode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub mode: PolicyMode,
    /// The settings name none.
    pub is_default: bool,
}

impl Mode {
    /// For a node that has no cluster.
    pub const WITHOUT_CLUSTER: Self = Self { mode: PolicyMode::Off, is_default: true };

    pub fn of(setting: Option<PolicyMode>) -> Self {
        Self { mode: setting.unwrap_or(PolicyMode::Enforce), is_default: setting.is_none() }
    }
}
