//! What `cargo xtask test` prints at its end.

use std::cmp::Reverse;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::queue::Finished;
use crate::libtest::Tally;

/// A test that takes this long is listed with its time.
const SLOW_SECONDS: u64 = 20;
/// How much of a failed test's error is repeated at the very end.
const CAUSE_LINES: usize = 10;

/// How a stage has ended.
pub struct StageResult {
    name: String,
    /// For a suite, the sum over its tests, which run beside each other.
    seconds: u64,
    tally: Tally,
    error: Option<String>,
}

impl StageResult {
    /// Runs a stage, which counts its tests. A stage that fails without a failed test counts as one.
    pub fn of(name: &str, stage: impl FnOnce(&mut Tally) -> Result<()>) -> Self {
        eprintln!("\n== {name}");
        let (start, mut tally) = (Instant::now(), Tally::default());
        let error = stage(&mut tally).err().map(|error| format!("{error:#}"));
        tally.failed = tally.failed.max(error.is_some().into());
        Self { name: name.into(), seconds: start.elapsed().as_secs(), tally, error }
    }

    pub fn of_suite(suite: &str, jobs: &[Finished]) -> Self {
        let mut result =
            Self { name: suite.into(), seconds: 0, tally: Tally::default(), error: None };
        for finished in jobs.iter().filter(|finished| finished.job.suite == suite) {
            result.seconds += finished.seconds;
            result.tally += finished.tally;
        }
        result
    }
}

/// Prints the failed tests' output, the slow tests, the stages and the totals. It fails unless some
/// test has run and all have passed. Without a filter, every stage must have a test.
pub fn print(stages: &[StageResult], jobs: &[Finished], filter: Option<&str>) -> Result<()> {
    let failed = || jobs.iter().filter_map(|it| Some((&it.job, it.outcome.as_ref().err()?)));
    for (job, error) in failed() {
        eprintln!("\n== {error:#}\n{}", job.output());
    }
    let mut slow: Vec<_> = jobs.iter().filter(|it| it.seconds >= SLOW_SECONDS).collect();
    slow.sort_by_key(|finished| Reverse(finished.seconds));
    if !slow.is_empty() {
        eprintln!("\n== Tests that took {SLOW_SECONDS} s or more");
    }
    for Finished { job, seconds, .. } in slow {
        eprintln!("{seconds:>5} s  {}", job.name);
    }
    eprintln!("\n== Stages");
    let mut total = Tally::default();
    for StageResult { name, seconds, tally, error } in stages {
        let cause = error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        eprintln!("{name:<13} {seconds:>5} s  {tally}{cause}");
        total += *tally;
    }
    for (job, _) in failed() {
        eprintln!("FAILED {}, see {}", job.name, job.log().display());
        cause_in(&job.output()).for_each(|line| eprintln!("    {line}"));
    }
    ensure!(total.failed == 0, "{total}");
    if let Some(filter) = filter {
        ensure!(total.passed > 0, "no test ran, because no test's name contains {filter:?}");
    } else {
        for stage in stages {
            ensure!(stage.tally.passed > 0, "the stage {} has no tests", stage.name);
        }
    }
    eprintln!("{total}");
    Ok(())
}

/// The first lines of the error or the panic in a test's output, without the backtrace.
fn cause_in(output: &str) -> impl Iterator<Item = &str> {
    output
        .lines()
        .skip_while(|line| !line.starts_with("Error: ") && !line.contains(" panicked at "))
        .take_while(|line| !line.eq_ignore_ascii_case("stack backtrace:"))
        .filter(|line| !line.is_empty())
        .take(CAUSE_LINES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_found_between_a_tests_own_output_and_its_backtrace() {
        let cause = |output| cause_in(output).collect::<Vec<_>>();
        assert_eq!(
            cause("a log\nError: no pod\n\nCaused by:\n    full\n\nStack backtrace:\n   0: f"),
            ["Error: no pod", "Caused by:", "    full"]
        );
        assert_eq!(
            cause("a log\nthread 'a' panicked at a.rs:1:\n1 != 2\nstack backtrace:\n   0: f"),
            ["thread 'a' panicked at a.rs:1:", "1 != 2"]
        );
    }
}
