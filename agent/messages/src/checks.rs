//! What `podlane doctor` has found on one node.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct CheckReport {
    pub checks: Vec<Check>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: Grade,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    Warn,
    Fail,
}
