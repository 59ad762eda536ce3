//! The two versions that the check moves between, and building the released one from git history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use podlane_lab::{Run, tools};

use crate::build;

/// The commit of the last release.
const COMMIT: &str = "e16a3f024ad0c41fc47aa604926f9e1cfdd0bee8";

pub struct Version {
    /// The tag of its image.
    pub tag: &'static str,
    pub bin_dir: PathBuf,
    pub chart: PathBuf,
}

impl Version {
    pub fn of_working_tree(bin_dir: PathBuf) -> Self {
        Self { tag: "working-tree", bin_dir, chart: tools::repository().join("deploy/chart") }
    }

    /// Takes the chart from git history, and also builds the binaries unless `bin_dir` has them.
    pub fn released(bin_dir: Option<&Path>) -> Result<Self> {
        let folder = tools::target_dir().join("released").join(COMMIT);
        let source = extract(&folder)?;
        let bin_dir = match bin_dir {
            Some(bin_dir) => build::existing(bin_dir)?,
            None => build::existing(&folder.join("bin")).or_else(|_| compile(&folder, &source))?,
        };
        Ok(Self { tag: &COMMIT[..7], bin_dir, chart: source.join("deploy/chart") })
    }
}

/// Puts the commit's files in a subfolder of `folder`, unless they are there, and returns its path.
fn extract(folder: &Path) -> Result<PathBuf> {
    let source = folder.join("source");
    if !source.exists() {
        fs::create_dir_all(folder)?;
        let unfinished = tempfile::tempdir_in(folder)?;
        let (archive, files) = (unfinished.path().join("tar"), unfinished.path().join("files"));
        let mut git = Command::new("git");
        git.current_dir(tools::repository()).args(["archive", "--prefix=files/", COMMIT]);
        git.arg("--output").arg(&archive).run().with_context(|| {
            format!(
                "cannot read the commit {COMMIT}; a shallow clone needs `git fetch --unshallow`"
            )
        })?;
        Command::new("tar").arg("-xf").arg(archive).current_dir(&unfinished).run()?;
        fs::rename(files, &source)?;
    }
    Ok(source)
}

/// The release has a profile of its own, so it shares no compiled dependency with the working tree.
fn compile(folder: &Path, source: &Path) -> Result<PathBuf> {
    eprintln!("Building the released commit {COMMIT} in {}", folder.display());
    let (target, bin_dir) = (folder.join("target"), folder.join("bin"));
    let cargo = || {
        let mut cargo = tools::cargo();
        cargo.current_dir(source).env("CARGO_TARGET_DIR", &target);
        cargo
    };
    build::compile(cargo, build::Profile::Release, &target.join("release"), &bin_dir)?;
    Ok(bin_dir)
}
