//! `cargo xtask test`: lints, generated files, unit tests, and the suites that need a kernel.

mod queue;
mod schedule;
mod stage;
mod summary;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

use anyhow::{Context, Result, ensure};
use podlane_lab::tools;

use self::queue::{Finished, Job, Limits};
pub use self::stage::RELEASE_STAGES;
use self::stage::Stage;
use self::summary::StageResult;
use crate::build::Binaries;
use crate::libtest::{self, SuiteBinaries, Tally};
use crate::{generate, lint, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Run these stages, separated by commas: lint, unit, generated, kernel (every suite), a suite under tests/tests, linux-6.1 or linux-6.12
    stage: Option<String>,
    /// Run only the tests whose names contain this; fails if there are none
    filter: Option<String>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    binaries: Binaries,
}

/// Runs the remaining stages after one has failed, and prints a summary at the end.
pub fn run(args: &Args) -> Result<()> {
    let stages = Stage::select(args.stage.as_deref())?;
    ensure!(
        args.filter.is_none() || stages.iter().all(Stage::has_tests),
        "the stages lint and generated have no tests to filter"
    );
    let needs_root = stages.iter().any(Stage::needs_root);
    ensure!(
        !needs_root || rustix::process::geteuid().is_root(),
        "the kernel suites need root; the stages lint, generated and unit do not"
    );
    setup::ebpf()?;
    let runner = Runner { args, bin_dir: OnceLock::new() };
    let (results, jobs) = if needs_root {
        runner.all(&stages)?
    } else {
        let run = |stage| runner.stage(stage, &SuiteBinaries::new());
        (stages.iter().map(run).collect(), Vec::new())
    };
    summary::print(&results, &jobs, args.filter.as_deref())
}

struct Runner<'a> {
    args: &'a Args,
    bin_dir: OnceLock<Result<PathBuf, String>>,
}

impl Runner<'_> {
    /// Builds, then runs the virtual machines beside the stages that need no root, and then the suites' queue. The
    /// lints go on beside the suites too.
    fn all(&self, stages: &[Stage]) -> Result<(Vec<StageResult>, Vec<Finished>)> {
        let suites = self.prepare(stages)?;
        let lane = |is_meant: fn(&Stage) -> bool| -> Vec<_> {
            let meant = stages.iter().filter(|stage| is_meant(stage));
            meant.map(|stage| self.stage(stage, &suites)).collect()
        };
        let names =
            || stages.iter().filter(|stage| matches!(stage, Stage::Suite(_))).map(Stage::name);
        let mut jobs = Vec::new();
        for name in names() {
            let binary = suites.get(name).with_context(|| format!("cargo did not build {name}"))?;
            jobs.extend(Job::of_suite(name, binary, self.args.filter.as_deref())?);
        }
        let bin_dir = self.bin_dir()?;
        Ok(thread::scope(|scope| {
            let lints = scope.spawn(|| lane(|stage| *stage == Stage::Lint));
            let units =
                scope.spawn(|| lane(|stage| matches!(stage, Stage::Unit | Stage::Generated)));
            let machines = lane(|stage| matches!(stage, Stage::Kernel(_)));
            // Some tests run cargo, and would wait for the unit tests' build.
            let units = units.join().expect("a stage does not panic");
            let finished = queue::run(jobs, self.args.limits, bin_dir);
            let suites = names().map(|name| StageResult::of_suite(name, &finished)).collect();
            let lints = lints.join().expect("a stage does not panic");
            ([lints, units, suites, machines].into_iter().flatten().collect(), finished)
        }))
    }

    /// Installs the tools and builds the suites, while the product is built beside them.
    fn prepare(&self, stages: &[Stage]) -> Result<SuiteBinaries> {
        thread::scope(|scope| {
            scope.spawn(|| drop(self.bin_dir()));
            // Two stages that installed tools at once would fight over the package manager's lock.
            if stages.contains(&Stage::Lint) {
                setup::linters()?;
            }
            setup::tests()?;
            libtest::build_suites(tools::cargo(), stages.iter().flat_map(Stage::suites))
        })
    }

    fn stage(&self, stage: &Stage, suites: &SuiteBinaries) -> StageResult {
        StageResult::of(stage.name(), |tally| match stage {
            Stage::Lint => lint::run().map(|()| tally.passed += 1),
            Stage::Generated => generate::check(self.bin_dir()?).map(|()| tally.passed += 1),
            Stage::Unit => self.unit(tally),
            Stage::Kernel(kernel) => {
                kernel.run(self.bin_dir()?, suites, self.args.filter.as_deref(), tally)
            }
            Stage::Suite(_) => unreachable!("the queue runs the suites"),
        })
    }

    /// Builds the binaries when the first stage needs them.
    fn bin_dir(&self) -> Result<&Path> {
        let built = self
            .bin_dir
            .get_or_init(|| self.args.binaries.folder().map_err(|error| format!("{error:#}")));
        built.as_deref().map_err(|error| anyhow::Error::msg(error.clone()))
    }

    fn unit(&self, tally: &mut Tally) -> Result<()> {
        // The agent is tested alone and in the profile that it is built in, so that the AWS SDK is
        // compiled only once.
        let selections = [
            (
                tools::cargo(),
                "--workspace --exclude podlane --exclude podlane-cloud --exclude kubectl-podlane --exclude podlane-messages --exclude podlane-state --exclude podlane-ebpf --exclude podlane-tests",
            ),
            (
                tools::for_product(tools::cargo()),
                "--package podlane --package podlane-cloud --package kubectl-podlane --package podlane-messages --package podlane-state --profile=quick",
            ),
        ];
        let outcomes = selections.map(|(mut cargo, selection)| {
            cargo.args(["test", "--locked", "--no-fail-fast"]).args(selection.split(' '));
            tally.add_run(cargo.arg("--").args(&self.args.filter))
        });
        outcomes.into_iter().collect()
    }
}
