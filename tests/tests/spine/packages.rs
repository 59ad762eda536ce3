//! Each way to get podlane gives binaries that do the main job.

use std::fs;
use std::path::Path;
use std::process::Command;

use podlane_tests::image::architecture;
use podlane_tests::{Echo, INTERNET, Result, Run, TestLab, tools, transfer, xtask};

use crate::{PORT, small_nodes};

fn does_the_main_job(bin_dir: &Path) -> Result<()> {
    let lab = TestLab::up(small_nodes(2).bin_dir(bin_dir))?;
    let (client, server) = (lab.add_pod("node1", "client")?, lab.add_pod("node2", "server")?);
    let _echoes = [Echo::start(&server.netns, PORT)?, Echo::start(&lab.netns("internet")?, PORT)?];
    for (target, seen_as) in [(server.ip, client.ip), (INTERNET, lab.ip("node1")?)] {
        assert_eq!(*transfer(&client.netns, (target, PORT), 100_000)?.source.ip(), seen_as);
    }
    Ok(())
}

#[test]
fn a_release_has_static_binaries_that_do_the_main_job() -> Result<()> {
    let out = tempfile::tempdir()?;
    xtask()?
        .args(["dist", "--image-repository=registry.example/podlane", "--out"])
        .arg(out.path())
        .run()?;
    let run =
        |program: &str, args: &[&str]| Command::new(program).args(args).current_dir(&out).run();
    assert_eq!(run("sha256sum", &["--check", "SHA256SUMS"])?.lines().count(), 4);

    let version = env!("CARGO_PKG_VERSION");
    let manifest = fs::read_to_string(out.path().join(format!("podlane-{version}.yaml")))?;
    assert!(manifest.contains(&format!(r#"image: "registry.example/podlane:{version}""#)));

    run("tar", &["-xf", &format!("podlane-{version}-linux-{}.tar.gz", architecture())])?;
    for program in ["/podlane", "/podlane-cni"] {
        // The folder has no library and no loader. Given nothing to do, both say how they are used.
        let output = Command::new("chroot").arg(out.path()).arg(program).output_for(b"")?;
        assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    }
    does_the_main_job(out.path())
}

#[test]
fn cargo_installs_binaries_that_do_the_main_job_from_a_git_repository() -> Result<()> {
    // It holds the working tree, committed or not, and stays so that cargo can reuse its work.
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

    let root = tempfile::tempdir()?;
    tools::cargo()
        .args(["install", "--locked", "podlane", "podlane-cni"])
        .arg(format!("--git=file://{}", snapshot.display()))
        .arg(format!("--root={}", root.path().display()))
        // The AWS SDK has been compiled there already.
        .arg(format!("--target-dir={}", tools::target_dir().display()))
        .current_dir(&root)
        .run()?;
    does_the_main_job(&root.path().join("bin"))
}
