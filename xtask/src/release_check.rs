//! `cargo xtask release-check`: the slow checks that only a release needs.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::build::Binaries;
use crate::process::RunWithOutput;
use crate::test::RELEASE_STAGES;

#[derive(clap::Args)]
pub struct Args {
    /// For upgrade-check: take the released binaries from this folder, instead of building them
    #[arg(long, value_name = "FOLDER")]
    released_bin_dir: Option<PathBuf>,
    #[command(flatten)]
    binaries: Binaries,
}

/// Runs each check as its own `cargo xtask` command on optimised binaries, also after one has failed.
pub fn run(args: &Args) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the release check needs root");
    // A check may build xtask again, after which this process's own path is no longer valid.
    let (xtask, bin_dir) = (std::env::current_exe()?, args.binaries.optimised_folder()?);
    let released = args.released_bin_dir.as_ref();
    let released = released.map(|folder| format!("--released-bin-dir={}", folder.display()));
    let upgrade = ["upgrade-check"].into_iter().chain(released.as_deref()).collect();
    let stages = RELEASE_STAGES.map(|stage| vec!["test", stage]);
    let checks = stages.into_iter().chain([upgrade, vec!["soak"], vec!["arm64-check"]]);
    let run = |words: Vec<&str>| {
        let (name, start) = (words.join(" "), Instant::now());
        eprintln!("\n== cargo xtask {name}");
        let outcome =
            Command::new(&xtask).args(words).env("PODLANE_BIN_DIR", &bin_dir).run_with_output();
        (name, start.elapsed().as_secs(), outcome.is_ok())
    };
    let results: Vec<_> = checks.map(run).collect();
    eprintln!("\n== The release check");
    for (name, seconds, has_passed) in &results {
        eprintln!("{:<6} {seconds:>5} s  {name}", if *has_passed { "ok" } else { "FAILED" });
    }
    ensure!(results.iter().all(|(.., has_passed)| *has_passed), "not every check passed");
    Ok(())
}
