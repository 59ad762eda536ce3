//! `cargo xtask build`: the static binaries.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use podlane_lab::tools;

use crate::process::Watch;
use crate::setup;

pub const PROGRAMS: [&str; 2] = ["podlane", "podlane-cni"];

#[derive(clap::Args)]
pub struct Binaries {
    /// Take podlane and podlane-cni from this folder, instead of building them
    #[arg(long, value_name = "FOLDER", env = "PODLANE_BIN_DIR")]
    pub bin_dir: Option<PathBuf>,
}

impl Binaries {
    pub fn folder(&self) -> Result<PathBuf> {
        let Some(folder) = &self.bin_dir else { return run() };
        for program in PROGRAMS {
            ensure!(
                folder.join(program).is_file(),
                "there is no {program} in {}",
                folder.display()
            );
        }
        Ok(folder.canonicalize()?)
    }
}

/// Returns a folder of their own, since other cargo commands overwrite them in `release`.
pub fn run() -> Result<PathBuf> {
    setup::ebpf()?;
    let (release, folder) = (tools::target_dir().join("release"), tools::target_dir().join("bin"));
    if !release.join("podlane").exists() {
        eprintln!(
            "Building podlane. The first build compiles the AWS SDK, which takes some minutes."
        );
    }
    fs::create_dir_all(&folder)?;
    for program in PROGRAMS {
        // `cargo rustc` gives the flag to the last crate alone, so that the SDK is not built again for it.
        let build = ["rustc", "--locked", "--release", "--package", program, "--bin", program];
        tools::cargo().args(build).args(["--", "-C", "target-feature=+crt-static"]).watch()?;
        // A lab may be running the old one, which cannot be written to but can be replaced.
        let copy = folder.join(format!(".{program}.{}", std::process::id()));
        fs::copy(release.join(program), &copy)?;
        fs::rename(copy, folder.join(program))?;
    }
    Ok(folder)
}
