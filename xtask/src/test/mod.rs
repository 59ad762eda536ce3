//! `cargo xtask test`: lints, generated files, unit tests, and the suites that need a kernel.

mod stage;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use podlane_lab::{in_parallel, tools};

use self::stage::Stage;
use crate::build::Binaries;
use crate::process::RunWithOutput;
use crate::{generate, libtest, lint, setup, vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run one stage: lint, unit, generated, kernel (every suite), a suite under tests/tests, linux-6.1 or linux-6.12
    stage: Option<String>,
    /// Run only the tests whose names contain this; fails if there are none
    filter: Option<String>,
    /// How many tests of a suite run at once; they mostly wait
    #[arg(long, default_value_t = 4)]
    threads: usize,
    #[command(flatten)]
    binaries: Binaries,
}

/// How a stage ended, if it did not fail.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Passed,
    /// The filter matches none of the stage's tests.
    NoMatch,
}

/// Runs the remaining stages after one has failed, and prints a summary at the end.
pub fn run(args: &Args) -> Result<()> {
    let stages = Stage::select(args.stage.as_deref())?;
    ensure!(
        args.filter.is_none() || stages.iter().all(Stage::has_tests),
        "the stages lint and generated have no tests to filter"
    );
    ensure!(
        !stages.iter().any(Stage::needs_root) || rustix::process::geteuid().is_root(),
        "the kernel suites need root; the stages lint, generated and unit do not"
    );
    let runner = Runner { args, bin_dir: OnceLock::new() };
    setup::ebpf()?;
    let results = if args.stage.is_none() {
        runner.all(&stages)?
    } else {
        stages.iter().map(|stage| runner.timed(stage)).collect()
    };
    let (outcomes, seconds): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    eprintln!();
    for ((stage, outcome), seconds) in stages.iter().zip(&outcomes).zip(seconds) {
        let verdict = match outcome {
            Ok(Outcome::Passed) => "passed".into(),
            Ok(Outcome::NoMatch) => "no test matches".into(),
            Err(error) => format!("FAILED: {error:#}"),
        };
        eprintln!("{:<13} {seconds:>5} s  {verdict}", stage.name());
    }
    ensure!(outcomes.iter().all(Result::is_ok), "not every stage passed");
    ensure!(
        outcomes.iter().flatten().any(|&outcome| outcome == Outcome::Passed),
        "no test ran, because no test's name contains {:?}",
        args.filter.as_deref().unwrap_or_default()
    );
    Ok(())
}

struct Runner<'a> {
    args: &'a Args,
    bin_dir: OnceLock<Result<PathBuf, String>>,
}

impl Runner<'_> {
    /// Runs every stage. The lints run beside the others at the lowest priority, since the build
    /// often uses only one core. Each virtual machine takes one core, so they run together at the
    /// end. Beside the suites, they would get too little of it for their tests' deadlines.
    fn all(&self, stages: &[Stage]) -> Result<Vec<(Result<Outcome>, u64)>> {
        let lane = |is_meant: fn(&Stage) -> bool| -> Vec<_> {
            stages.iter().filter(|stage| is_meant(stage)).map(|stage| self.timed(stage)).collect()
        };
        thread::scope(|scope| {
            scope.spawn(|| drop(self.bin_dir()));
            // Two stages that installed tools at once would fight over the package manager's lock.
            setup::linters()?;
            setup::tests()?;
            let lints = scope.spawn(|| {
                // On Linux, this concerns only the calling thread and what it starts.
                let _ = rustix::process::nice(19);
                lane(|stage| *stage == Stage::Lint)
            });
            let others = lane(|stage| !matches!(stage, Stage::Lint | Stage::Kernel(_)));
            let lints = lints.join().expect("the lints do not panic");
            let kernels = stages.iter().filter(|stage| matches!(stage, Stage::Kernel(_)));
            vm::install_tools()?;
            let machines = in_parallel(kernels, |stage| self.timed(stage));
            // This is the order of `stages`.
            Ok([lints, others, machines].into_iter().flatten().collect())
        })
    }

    fn timed(&self, stage: &Stage) -> (Result<Outcome>, u64) {
        eprintln!("\n== {}", stage.name());
        let start = Instant::now();
        (self.run(stage), start.elapsed().as_secs())
    }

    fn run(&self, stage: &Stage) -> Result<Outcome> {
        let tests = match stage {
            Stage::Lint => return lint::run().map(|()| Outcome::Passed),
            Stage::Generated => return generate::check(self.bin_dir()?).map(|()| Outcome::Passed),
            Stage::Unit => self.unit()?,
            Stage::Suite(name) => self.suite(name)?,
            Stage::Kernel(stage) => stage.run(self.bin_dir()?, self.args.filter.as_deref())?,
        };
        ensure!(tests > 0 || self.args.filter.is_some(), "the stage has no tests");
        Ok(if tests > 0 { Outcome::Passed } else { Outcome::NoMatch })
    }

    /// Builds the binaries when the first stage needs them.
    fn bin_dir(&self) -> Result<&Path> {
        let built = self
            .bin_dir
            .get_or_init(|| self.args.binaries.folder().map_err(|error| format!("{error:#}")));
        built.as_deref().map_err(|error| anyhow::Error::msg(error.clone()))
    }

    fn unit(&self) -> Result<usize> {
        // The agent is tested alone and in the profile that it is built in, so that the AWS SDK is
        // compiled only once.
        let selections = [
            "--workspace --exclude podlane --exclude kubectl-podlane --exclude podlane-ebpf --exclude podlane-tests",
            "--package podlane --package kubectl-podlane --profile=quick",
        ];
        selections.map(|selection| self.cargo_test(selection, |_| {})).into_iter().sum()
    }

    fn suite(&self, name: &str) -> Result<usize> {
        setup::tests()?;
        let bin_dir = self.bin_dir()?;
        self.cargo_test(&format!("--package podlane-tests --test {name}"), |harness| {
            harness.arg(format!("--test-threads={}", self.args.threads));
            harness.env("PODLANE_BIN_DIR", bin_dir);
        })
    }

    /// Runs the tests of cargo's `selection` that match the filter, and returns how many there were.
    fn cargo_test(&self, selection: &str, configure: impl Fn(&mut Command)) -> Result<usize> {
        let cargo = || {
            let is_product = selection.contains("--profile=quick");
            let mut cargo =
                if is_product { tools::for_product(tools::cargo()) } else { tools::cargo() };
            cargo.args(["test", "--locked", "--no-fail-fast"]).args(selection.split(' ')).arg("--");
            cargo
        };
        let mut harness = cargo();
        configure(&mut harness);
        harness.args(&self.args.filter).run_with_output()?;
        libtest::count(cargo, self.args.filter.as_deref())
    }
}
