//! Runs the tests of all suites from one queue, each in a process of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, ensure};
use podlane_lab::tools;

use super::schedule;
use crate::libtest::{self, Tally};

/// How much may run at once.
#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// How many tests run at once; they mostly wait
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// How many of those may have a Kubernetes cluster
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    clusters: u16,
}

/// One run of a suite's binary.
pub struct Job {
    pub suite: String,
    /// `SUITE::TEST`, or `SUITE::all` for a suite that runs in one process.
    pub name: String,
    binary: PathBuf,
    tests: Vec<String>,
}

pub struct Finished {
    pub job: Job,
    pub seconds: u64,
    pub tally: Tally,
    pub outcome: Result<()>,
}

impl Job {
    /// Makes the jobs for a suite's tests that match `filter`.
    pub fn of_suite(suite: &str, binary: &Path, filter: Option<&str>) -> Result<Vec<Self>> {
        let job = |name: &str, tests| Self {
            suite: suite.into(),
            name: format!("{suite}::{name}"),
            binary: binary.into(),
            tests,
        };
        let tests = libtest::list(binary, filter)?;
        Ok(if schedule::SINGLE_PROCESS_SUITES.contains(&suite) && !tests.is_empty() {
            vec![job("all", tests)]
        } else {
            tests.iter().map(|test| job(test, vec![test.clone()])).collect()
        })
    }

    /// The file that gets its output.
    pub fn log(&self) -> PathBuf {
        tools::target_dir().join("test-logs").join(self.name.replace("::", ".") + ".log")
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log()).unwrap_or_default()).into_owned()
    }

    fn run(self, bin_dir: &Path) -> Finished {
        let start = Instant::now();
        let outcome = self.run_harness(bin_dir);
        let all = self.tests.len();
        let tally = if outcome.is_ok() {
            Tally { passed: all, failed: 0 }
        } else {
            // A harness that has crashed has counted nothing.
            let counted = self.output().lines().rev().find_map(Tally::of_line);
            counted.filter(|tally| tally.failed > 0).unwrap_or(Tally { passed: 0, failed: all })
        };
        Finished { job: self, seconds: start.elapsed().as_secs(), tally, outcome }
    }

    fn run_harness(&self, bin_dir: &Path) -> Result<()> {
        let mut harness = Command::new(&self.binary);
        harness.arg("--exact").args(&self.tests).args(["--color=never", "--test-threads=2"]);
        harness.env("PODLANE_BIN_DIR", bin_dir).current_dir(tools::repository().join("tests"));
        // The log of a single test can then be followed while it runs.
        harness.args((self.tests.len() == 1).then_some("--nocapture"));
        fs::create_dir_all(self.log().with_file_name(""))?;
        let log = File::create(self.log())?;
        if env::var_os("RUST_TEST_NOCAPTURE").is_none() {
            harness.stdout(log.try_clone()?).stderr(log);
        }
        let status = harness.status()?;
        ensure!(status.success(), "{} failed ({status})", self.name);
        Ok(())
    }
}

/// Decides which job starts next.
struct Queue {
    limits: Limits,
    waiting: Vec<Job>,
    running: Vec<String>,
}

impl Queue {
    fn new(mut waiting: Vec<Job>, limits: Limits) -> Self {
        waiting.sort_by_key(|job| schedule::rank(&job.name));
        Self { limits, waiting, running: Vec::new() }
    }

    /// Takes the first job for which there is room now.
    fn start_next(&mut self) -> Option<Job> {
        let clusters = self.running.iter().filter(|name| schedule::needs_cluster(name)).count();
        let fits = |job: &Job| {
            self.running.len() < self.limits.threads.into()
                && (clusters < self.limits.clusters.into() || !schedule::needs_cluster(&job.name))
        };
        let job = self.waiting.remove(self.waiting.iter().position(fits)?);
        self.running.push(job.name.clone());
        Some(job)
    }

    fn finish(&mut self, name: &str) {
        self.running.retain(|running| running != name);
    }
}

/// Runs every job, also after one has failed, and prints a line as each ends.
pub fn run(jobs: Vec<Job>, limits: Limits, bin_dir: &Path) -> Vec<Finished> {
    let (total, mut queue, mut results) = (jobs.len(), Queue::new(jobs, limits), Vec::new());
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        while results.len() < total {
            while let Some(job) = queue.start_next() {
                let sender = sender.clone();
                scope.spawn(move || sender.send(job.run(bin_dir)).ok());
            }
            let finished: Finished = receiver.recv().expect("this function holds a sender");
            let Finished { job, seconds, outcome, .. } = &finished;
            let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
            eprintln!("{:>3}/{total} {verdict:<6} {seconds:>4} s  {}", results.len() + 1, job.name);
            queue.finish(&job.name);
            results.push(finished);
        }
    });
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_tests_start_first_and_others_pass_a_cluster_that_must_wait() {
        let names = ["lab::a", "lab::b", "capacity::c", "host::d", "policy::e", "policy::f"];
        let job = |name: &str| Job {
            suite: String::new(),
            name: name.into(),
            binary: PathBuf::new(),
            tests: Vec::new(),
        };
        let mut queue = Queue::new(names.map(job).into(), Limits { threads: 4, clusters: 2 });
        let mut started_after = |finished| {
            queue.finish(finished);
            std::iter::from_fn(|| queue.start_next()).map(|job| job.name).collect::<Vec<_>>()
        };
        assert_eq!(started_after(""), ["policy::e", "policy::f", "host::d", "lab::a"]);
        assert_eq!(started_after("host::d"), ["lab::b"]);
        assert_eq!(started_after("lab::a"), [""; 0]);
        assert_eq!(started_after("policy::f"), ["capacity::c"]);
    }
}
