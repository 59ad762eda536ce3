//! The reasons of Events and problems.
//!
//! Provoking all of them would take many clusters, so this checks that each is still a string in
//! the agent and a term in the manual. The other suites provoke them and compare their spelling.

use std::fs;
use std::process::Command;

use podlane_tests::{Result, Run, bin_dir, tools};

use crate::facts::{Facts, require_none};

#[test]
fn every_event_reason_is_still_in_the_agent_and_in_the_manual() -> Result<()> {
    let mut manual = String::new();
    for page in fs::read_dir(tools::repository().join("docs"))? {
        let page = page?.path();
        if page.extension().is_some_and(|extension| extension == "md") {
            manual += &fs::read_to_string(page)?;
        }
    }
    let mut differences = Vec::new();
    for reason in Facts::released("reasons.txt")?.0.into_values().flatten() {
        let mut grep = Command::new("grep");
        grep.args(["--quiet", "--fixed-strings", &reason]).arg(bin_dir()?.join("podlane"));
        if grep.run().is_err() {
            differences.push(format!("{reason} is not in the agent"));
        }
        if !manual.contains(&format!("`{reason}`")) {
            differences.push(format!("{reason} is not in docs/"));
        }
    }
    require_none("reasons.txt", &differences)
}
