//! The reasons of Events and problems.
//!
//! This checks that each is still a term in the manual. A unit test of the agent checks that it
//! still has each, and the other suites provoke them.

use std::fs;

use podlane_tests::{Result, tools};

use crate::facts::{Facts, require_none};

#[test]
fn every_event_reason_is_still_in_the_manual() -> Result<()> {
    let mut manual = String::new();
    for page in fs::read_dir(tools::repository().join("docs"))? {
        let page = page?.path();
        if page.extension().is_some_and(|extension| extension == "md") {
            manual += &fs::read_to_string(page)?;
        }
    }
    let mut differences = Vec::new();
    for reason in Facts::released("reasons.txt")?.0.into_values().flatten() {
        if !manual.contains(&format!("`{reason}`")) {
            differences.push(format!("{reason} is not in docs/"));
        }
    }
    require_none("reasons.txt", &differences)
}
