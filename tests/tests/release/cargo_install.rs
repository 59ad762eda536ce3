//! `cargo install`, which compiles the whole workspace once more.

use std::fs;
use std::process::Command;

use podlane_tests::{Result, Run, check_pod_networking, tools, xtask};
use tempfile::TempDir;

/// Makes a target folder that has the compiled AWS SDK, and nothing of podlane. In the checkout's
/// own target folder, cargo would mistake the binaries there for those of the git repository.
fn target_with_dependencies() -> Result<TempDir> {
    xtask()?.arg("build").run()?;
    let target = tempfile::tempdir_in(tools::target_dir())?;
    for part in ["quick/.fingerprint", "quick/build", "quick/deps"] {
        let entries = fs::read_dir(tools::target_dir().join(part))?.flatten();
        let others =
            entries.filter(|entry| !entry.file_name().to_string_lossy().contains("podlane"));
        fs::create_dir_all(target.path().join(part))?;
        (Command::new("cp").args(["--archive", "--link"]))
            .args(others.map(|entry| entry.path()))
            .arg(target.path().join(part))
            .run()?;
    }
    Ok(target)
}

#[test]
fn cargo_installs_binaries_that_network_a_pod_from_a_git_repository() -> Result<()> {
    // The repository holds the working tree, committed or not. Its path is fixed, because cargo
    // keeps a clone of each URL.
    let snapshot = tools::target_dir().join("snapshot.git");
    let git = |line: &str| {
        Command::new("git")
            .args([
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@localhost",
                "-c",
                "commit.gpgsign=false",
            ])
            .args(line.split(' '))
            .current_dir(tools::repository())
            .env("GIT_DIR", &snapshot)
            .env("GIT_WORK_TREE", tools::repository())
            .run()
    };
    git("init")?;
    git("add --all")?;
    if !git("status --porcelain")?.is_empty() {
        git("commit --no-verify --message=Snapshot")?;
    }

    let (root, target) = (tempfile::tempdir()?, target_with_dependencies()?);
    tools::for_product(tools::cargo())
        .args(["install", "--locked", "--profile=quick", "podlane", "podlane-cni"])
        .arg(format!("--git=file://{}", snapshot.display()))
        .arg(format!("--root={}", root.path().display()))
        .arg(format!("--target-dir={}", target.path().display()))
        .current_dir(&root)
        .run()?;
    check_pod_networking(&root.path().join("bin"))
}
