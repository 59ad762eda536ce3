//! Asks a test binary how many tests it would run. The harness itself passes when it runs none.

use std::process::Command;

use anyhow::Result;
use podlane_lab::Run;

/// Counts the tests that match `filter` and are not ignored.
///
/// `harness` makes a command whose further arguments go to the test harness.
pub fn count(harness: impl Fn() -> Command, filter: Option<&str>) -> Result<usize> {
    match count_with_ignored(&harness, filter)? {
        0 => Ok(0),
        all => Ok(all - listed(harness().arg("--ignored"), filter)?),
    }
}

/// The same for a run with `--include-ignored`.
pub fn count_with_ignored(harness: impl Fn() -> Command, filter: Option<&str>) -> Result<usize> {
    listed(&mut harness(), filter)
}

fn listed(harness: &mut Command, filter: Option<&str>) -> Result<usize> {
    let listing = harness.arg("--list").args(filter).run()?;
    Ok(listing.lines().filter(|line| line.ends_with(": test")).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_matching_tests_are_counted() {
        let this_binary = || Command::new(std::env::current_exe().unwrap());
        assert_eq!(count(this_binary, Some("only_matching_tests_are_counted")).unwrap(), 1);
        assert_eq!(count(this_binary, Some("no test has this name")).unwrap(), 0);
        assert!(count(this_binary, None).unwrap() > 1);
    }
}
