//! What the programs have refused, as both `drops` commands count it.

use podlane_policy::Direction;
use serde::{Deserialize, Serialize};

use crate::output::table;

#[derive(Serialize, Deserialize)]
pub struct DropRow {
    pub reason: String,
    pub packets: u64,
    pub advice: String,
    /// For `policy-denied`, the connections by policy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<DenialCount>,
}

/// How many connections a policy has denied, and how many it would have in an audit.
#[derive(Serialize, Deserialize)]
pub struct DenialCount {
    pub policy: String,
    pub direction: Direction,
    pub denied: u64,
    pub audited: u64,
}

impl DropRow {
    pub fn has_occurred(&self) -> bool {
        self.packets > 0 || !self.policies.is_empty()
    }
}

pub fn describe(rows: &[DropRow]) -> String {
    let reasons =
        rows.iter().map(|row| [row.reason.clone(), row.packets.to_string(), row.advice.clone()]);
    let mut text = table(["REASON", "PACKETS", "WHAT TO DO"], reasons);
    if let Some(row) = rows.iter().find(|row| !row.policies.is_empty()) {
        let counts =
            row.policies.iter().map(|DenialCount { policy, direction, denied, audited }| {
                [policy.clone(), direction.to_string(), denied.to_string(), audited.to_string()]
            });
        text += "\n\n";
        text += &table(["POLICY", "DIRECTION", "CONNECTIONS DENIED", "AUDITED"], counts);
    }
    text
}
