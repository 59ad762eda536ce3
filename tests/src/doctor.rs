//! Runs `podlane doctor`.

use anyhow::{Result, ensure};
use podlane_lab::Run;
use serde_json::Value;

use crate::TestLab;

/// Returns the checks of doctor on node1. `wrapper` is a command that starts it, or empty.
pub fn doctor_checks(lab: &TestLab, wrapper: &str) -> Result<Value> {
    let script = format!("{wrapper} podlane doctor --output json");
    let output = lab.command("node1", "sh")?.args(["-c", &script]).output_for(b"")?;
    let checks = serde_json::from_slice::<Value>(&output.stdout)?["checks"].take();
    let has_failure =
        checks.as_array().into_iter().flatten().any(|check| check["status"] == "fail");
    ensure!(output.status.success() != has_failure, "the exit status contradicts {checks}");
    Ok(checks)
}
