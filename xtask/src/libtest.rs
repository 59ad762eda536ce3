//! Builds test binaries, lists their tests, and reads the counts that their harness prints.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufRead, BufReader};
use std::ops::AddAssign;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use podlane_lab::Run;
use serde_json::Value;

/// The binary of each suite, by the suite's name.
pub type SuiteBinaries = BTreeMap<String, PathBuf>;

/// Builds suites of `tests/tests` in one run of cargo.
pub fn build_suites<'a>(
    mut cargo: Command,
    suites: impl IntoIterator<Item = &'a str>,
) -> Result<SuiteBinaries> {
    let build =
        "test --locked --package podlane-tests --no-run --message-format=json-render-diagnostics";
    cargo.args(build.split(' ')).args(suites.into_iter().map(|suite| format!("--test={suite}")));
    let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the suites do not compile");
    let binary = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(binary).collect())
}

/// Names the tests that match `filter` and are not ignored.
pub fn list(binary: &Path, filter: Option<&str>) -> Result<Vec<String>> {
    let ignored = listed(Command::new(binary).arg("--ignored"), filter)?;
    let all = list_with_ignored(binary, filter)?;
    Ok(all.into_iter().filter(|name| !ignored.contains(name)).collect())
}

/// Lists the tests of a run with `--include-ignored`.
pub fn list_with_ignored(binary: &Path, filter: Option<&str>) -> Result<Vec<String>> {
    listed(&mut Command::new(binary), filter)
}

fn listed(harness: &mut Command, filter: Option<&str>) -> Result<Vec<String>> {
    let listing = harness.arg("--list").args(filter).run()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

/// How many tests have passed and failed. The harness itself succeeds when it runs none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub passed: usize,
    pub failed: usize,
}

impl Tally {
    /// Reads the line with which a harness ends its output.
    pub fn of_line(line: &str) -> Option<Self> {
        let (_verdict, counts) = line.strip_prefix("test result: ")?.split_once(". ")?;
        let count =
            |label| counts.split("; ").find_map(|part| part.strip_suffix(label)?.parse().ok());
        Some(Self { passed: count(" passed")?, failed: count(" failed")? })
    }

    /// Runs `cargo test`, shows its output, and adds the counts of each of its harnesses.
    pub fn add_run(&mut self, cargo: &mut Command) -> Result<()> {
        let mut child = cargo.stdout(Stdio::piped()).spawn().context("cannot run cargo")?;
        for line in BufReader::new(child.stdout.take().expect("stdout is piped")).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            eprintln!("{line}");
            *self += Self::of_line(&line).unwrap_or_default();
        }
        let status = child.wait()?;
        ensure!(status.success(), "cargo test failed ({status})");
        Ok(())
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} passed, {} failed", self.passed, self.failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_matching_tests_are_listed() {
        let listed = |filter| list(&std::env::current_exe().unwrap(), filter).unwrap();
        assert_eq!(
            listed(Some("only_matching")),
            ["libtest::tests::only_matching_tests_are_listed"]
        );
        assert_eq!(listed(Some("no test has this name")), [""; 0]);
        assert!(listed(None).len() > 1);
    }

    #[test]
    fn counts_are_read_from_a_harnesss_last_line_only() {
        let last = "test result: FAILED. 12 passed; 3 failed; 1 ignored; finished in 0.52s";
        assert_eq!(Tally::of_line(last), Some(Tally { passed: 12, failed: 3 }));
        assert_eq!(Tally::of_line("test results::are_sorted ... ok"), None);
    }
}
