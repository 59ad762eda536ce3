//! `cargo xtask build`: the static binaries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use podlane_lab::tools;

use crate::architecture::Architecture;
use crate::process::RunWithOutput;
use crate::setup;

/// What a node needs.
pub const PROGRAMS: [&str; 2] = ["podlane", "podlane-cni"];
const KUBECTL_PLUGIN: &str = "kubectl-podlane";

#[derive(clap::Args)]
pub struct Binaries {
    /// Take podlane and podlane-cni from this folder, instead of building them
    #[arg(long, value_name = "FOLDER", env = "PODLANE_BIN_DIR")]
    pub bin_dir: Option<PathBuf>,
}

impl Binaries {
    pub fn folder(&self) -> Result<PathBuf> {
        self.bin_dir.as_deref().map_or_else(run, existing)
    }
}

/// Checks that `folder` holds the binaries, and returns its absolute path.
pub fn existing(folder: &Path) -> Result<PathBuf> {
    for program in PROGRAMS {
        ensure!(folder.join(program).is_file(), "there is no {program} in {}", folder.display());
    }
    Ok(folder.canonicalize()?)
}

/// Builds the working tree. Returns a folder with copies of the binaries, because other cargo
/// commands overwrite those in `release`.
pub fn run() -> Result<PathBuf> {
    let (release, folder) = (tools::target_dir().join("release"), tools::target_dir().join("bin"));
    if !release.join("podlane").exists() {
        eprintln!(
            "Building podlane. The first build compiles the AWS SDK, which takes some minutes."
        );
    }
    compile(tools::cargo, &release, &folder)?;
    // With the agent's package named too, the plugin shares its build of every dependency.
    let build = "build --locked --release --package podlane --package kubectl-podlane --bin";
    tools::for_release(tools::cargo())
        .args(build.split(' '))
        .arg(KUBECTL_PLUGIN)
        .run_with_output()?;
    copy(KUBECTL_PLUGIN, &release, &folder)?;
    Ok(folder)
}

/// Does the same as [`run`] for another architecture.
pub fn cross(architecture: Architecture) -> Result<PathBuf> {
    let folder = tools::target_dir().join(format!("bin-{}", architecture.name));
    compile(architecture.cross_cargo()?, &architecture.cross_output("release"), &folder)?;
    Ok(folder)
}

/// Builds the binaries with `cargo`, which puts them in `release`, and copies them to `folder`.
pub fn compile(cargo: impl Fn() -> Command, release: &Path, folder: &Path) -> Result<()> {
    setup::ebpf()?;
    fs::create_dir_all(folder)?;
    for program in PROGRAMS {
        // `cargo rustc` gives the flag to the last crate alone, so the SDK is not built again.
        let build = ["rustc", "--locked", "--release", "--package", program, "--bin", program];
        tools::for_release(cargo())
            .args(build)
            .args(["--", "-C", "target-feature=+crt-static"])
            .run_with_output()?;
        copy(program, release, folder)?;
    }
    Ok(())
}

/// A lab may be running the old binary, which cannot be written to but can be replaced.
fn copy(program: &str, release: &Path, folder: &Path) -> Result<()> {
    let copy = folder.join(format!(".{program}.{}", std::process::id()));
    fs::copy(release.join(program), &copy)?;
    Ok(fs::rename(copy, folder.join(program))?)
}
