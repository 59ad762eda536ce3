//! `cargo xtask build`: the static binaries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};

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
    /// Binaries that are quick to build.
    pub fn folder(&self) -> Result<PathBuf> {
        self.bin_dir.as_deref().map_or_else(|| run(Profile::Quick), existing)
    }

    /// Binaries that are fit to be measured and shipped.
    pub fn optimised_folder(&self) -> Result<PathBuf> {
        self.bin_dir.as_deref().map_or_else(|| run(Profile::Release), existing)
    }
}

/// One of the profiles in Cargo.toml.
#[derive(Clone, Copy)]
pub enum Profile {
    Quick,
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Release => "release",
        }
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
/// commands overwrite those in the profile's own folder.
pub fn run(profile: Profile) -> Result<PathBuf> {
    let output = tools::target_dir().join(profile.name());
    let folder = tools::target_dir().join("bin").join(profile.name());
    if !output.join("podlane").exists() {
        eprintln!(
            "Building podlane. The first build compiles the AWS SDK, which takes some minutes."
        );
    }
    compile(tools::cargo, profile, &output, &folder)?;
    // With the agent's package named too, the plugin shares its build of every dependency.
    let build = "build --locked --package podlane --package kubectl-podlane --bin";
    tools::for_product(tools::cargo())
        .args(build.split(' '))
        .args([KUBECTL_PLUGIN, "--profile", profile.name()])
        .run_with_output()?;
    copy(KUBECTL_PLUGIN, &output, &folder)?;
    Ok(folder)
}

/// Builds what a node needs for another architecture.
pub fn cross(architecture: Architecture) -> Result<PathBuf> {
    let folder = tools::target_dir().join(format!("bin-{}", architecture.name));
    let output = architecture.cross_output(Profile::Release.name());
    compile(architecture.cross_cargo()?, Profile::Release, &output, &folder)?;
    Ok(folder)
}

/// Builds the binaries with `cargo`, which puts them in `output`, and copies them to `folder`.
pub fn compile(
    cargo: impl Fn() -> Command,
    profile: Profile,
    output: &Path,
    folder: &Path,
) -> Result<()> {
    setup::ebpf()?;
    fs::create_dir_all(folder)?;
    let mut flags = vec!["-Ctarget-feature=+crt-static"];
    if reads_packed_relocations(&Command::new("getconf").arg("GNU_LIBC_VERSION").run()?)? {
        // Unpacked, they are 2 MB that every start reads, and that then stay resident.
        flags.push("-Clink-arg=-Wl,-z,pack-relative-relocs");
    }
    for program in PROGRAMS {
        // `cargo rustc` gives the flags to the last crate alone, so the SDK is not built again.
        tools::for_product(cargo())
            .args(["rustc", "--locked", "--profile", profile.name()])
            .args(["--package", program, "--bin", program, "--"])
            .args(&flags)
            .run_with_output()?;
        copy(program, output, folder)?;
    }
    Ok(())
}

/// A static program relocates itself with glibc's code. Before 2.36, that skips packed relocations,
/// and the program crashes.
fn reads_packed_relocations(glibc: &str) -> Result<bool> {
    let version = glibc.trim().strip_prefix("glibc ").context("the C library is not glibc")?;
    let numbers = version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>()?;
    Ok(numbers >= vec![2, 36])
}

/// A lab may be running the old binary, which cannot be written to but can be replaced.
fn copy(program: &str, output: &Path, folder: &Path) -> Result<()> {
    let copy = folder.join(format!(".{program}.{}", std::process::id()));
    fs::copy(output.join(program), &copy)?;
    Ok(fs::rename(copy, folder.join(program))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relocations_are_packed_only_for_a_glibc_that_reads_them() {
        let versions = ["glibc 2.4\n", "glibc 2.35\n", "glibc 2.36\n", "glibc 2.40.9000\n"];
        let verdicts = versions.map(|version| reads_packed_relocations(version).unwrap());
        assert_eq!(verdicts, [false, false, true, true]);
    }
}
