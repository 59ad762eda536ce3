//! `cargo xtask test`: lints, generated files, unit tests, and the suites that need a kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use podlane_lab::tools;

use crate::build::Binaries;
use crate::process::Watch;
use crate::{generate, lint, setup, vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run one stage: lint, unit, generated, kernel (every suite), a suite under tests/tests, or linux-6.1
    stage: Option<String>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// How many tests of a suite run at once; they mostly wait
    #[arg(long, default_value_t = 4)]
    threads: usize,
    #[command(flatten)]
    binaries: Binaries,
}

fn suites() -> Result<Vec<String>> {
    let folders = fs::read_dir(tools::repository().join("tests/tests"))?.flatten();
    let suites = folders.filter(|folder| folder.path().join("main.rs").exists());
    let mut names: Vec<_> =
        suites.map(|folder| folder.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names.push(vm::STAGE.into());
    Ok(names)
}

/// Goes on after a stage that fails, and sums up at the end.
pub fn run(args: &Args) -> Result<()> {
    let suites = suites()?;
    let all: Vec<_> = ["lint", "unit", "generated"]
        .into_iter()
        .chain(suites.iter().map(String::as_str))
        .collect();
    let stages = match args.stage.as_deref() {
        None => &all[..],
        Some("kernel") => &all[all.len() - suites.len()..],
        Some(ref stage) => {
            ensure!(all.contains(stage), "there is no stage {stage}; there are {}", all.join(", "));
            &[*stage]
        }
    };
    let needs_root = stages.iter().any(|stage| suites.iter().any(|suite| suite == stage));
    ensure!(
        !needs_root || rustix::process::geteuid().is_root(),
        "the kernel suites need root; the stages lint, generated and unit do not"
    );
    let runner = Runner { args, bin_dir: OnceLock::new() };
    setup::ebpf()?;
    let outcomes: Vec<_> = thread::scope(|scope| {
        if args.stage.is_none() {
            // The AWS SDK keeps one core busy for many minutes, and the lints use the others.
            scope.spawn(|| drop(runner.bin_dir()));
        }
        stages.iter().map(|&stage| (stage, runner.timed(stage))).collect()
    });
    eprintln!();
    for (stage, (outcome, seconds)) in &outcomes {
        let verdict = outcome
            .as_ref()
            .map_or_else(|error| format!("FAILED: {error:#}"), |()| "passed".into());
        eprintln!("{stage:<12} {seconds:>5} s  {verdict}");
    }
    ensure!(outcomes.iter().all(|(_, (outcome, _))| outcome.is_ok()), "not every stage passed");
    Ok(())
}

struct Runner<'a> {
    args: &'a Args,
    bin_dir: OnceLock<Result<PathBuf, String>>,
}

impl Runner<'_> {
    fn timed(&self, stage: &str) -> (Result<()>, u64) {
        eprintln!("\n== {stage}");
        let start = Instant::now();
        let outcome = match stage {
            "lint" => lint::run(),
            "generated" => self.bin_dir().and_then(generate::check),
            "unit" => self.unit(),
            vm::STAGE => {
                self.bin_dir().and_then(|folder| vm::run(folder, self.args.filter.as_deref()))
            }
            suite => self.suite(suite),
        };
        (outcome, start.elapsed().as_secs())
    }

    /// Builds the binaries when the first stage needs them.
    fn bin_dir(&self) -> Result<&Path> {
        let built = self
            .bin_dir
            .get_or_init(|| self.args.binaries.folder().map_err(|error| format!("{error:#}")));
        built.as_deref().map_err(|error| anyhow::Error::msg(error.clone()))
    }

    fn unit(&self) -> Result<()> {
        // The agent is tested alone and in the profile that it is built in, so that the AWS SDK is compiled once.
        let selections = [
            "--workspace --exclude podlane --exclude podlane-ebpf --exclude podlane-tests",
            "--package podlane --release",
        ];
        let test = |selection: &str| {
            let mut cargo = tools::cargo();
            cargo.args(["test", "--locked", "--no-fail-fast"]).args(selection.split(' '));
            cargo.arg("--").args(&self.args.filter).watch()
        };
        selections.map(test).into_iter().collect()
    }

    fn suite(&self, name: &str) -> Result<()> {
        setup::tests()?;
        (tools::cargo().args([
            "test",
            "--locked",
            "--package",
            "podlane-tests",
            "--test",
            name,
            "--",
        ]))
        .arg(format!("--test-threads={}", self.args.threads))
        .args(&self.args.filter)
        .env("PODLANE_BIN_DIR", self.bin_dir()?)
        .watch()
    }
}
