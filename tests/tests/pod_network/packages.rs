//! Each way to install podlane gives binaries that can network a pod.

use std::fs;
use std::path::Path;
use std::process::Command;

use podlane_tests::image::architecture;
use podlane_tests::{Echo, INTERNET, Result, Run, TestLab, tools, transfer, xtask};
use tempfile::TempDir;

use crate::{PORT, small_nodes};

fn check_pod_networking(bin_dir: &Path) -> Result<()> {
    let lab = TestLab::up(small_nodes(2).bin_dir(bin_dir))?;
    let (client, server) = (lab.add_pod("node1", "client")?, lab.add_pod("node2", "server")?);
    let _echoes = [Echo::start(&server.netns, PORT)?, Echo::start(&lab.netns("internet")?, PORT)?];
    for (target, seen_as) in [(server.ip, client.ip), (INTERNET, lab.ip("node1")?)] {
        assert_eq!(transfer(&client.netns, (target, PORT), 100_000)?.source.ip(), seen_as);
    }
    Ok(())
}

#[test]
fn a_release_has_static_binaries_that_network_a_pod() -> Result<()> {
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
        // The folder has no library and no loader, so only static binaries can print their usage in
        // it.
        let output = Command::new("chroot").arg(out.path()).arg(program).output_for(b"")?;
        assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    }
    check_pod_networking(out.path())
}

/// Makes a target folder that has the compiled AWS SDK, and nothing of podlane. In the checkout's
/// own target folder, cargo would mistake the binaries there for those of the git repository.
fn target_with_dependencies() -> Result<TempDir> {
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

#[test]
fn a_build_without_its_tools_says_how_to_get_them() -> Result<()> {
    let bare = tempfile::tempdir()?;
    let (script, source) = (bare.path().join("build"), tools::repository().join("agent/build.rs"));
    Command::new("rustc").args(["--edition=2024", "-o"]).args([&script, &source]).run()?;
    let sysroot = Command::new("rustc").arg("--print=sysroot").run()?;
    let output = Command::new(script)
        .env_clear()
        .envs(["HOME", "PATH", "OUT_DIR"].map(|name| (name, bare.path())))
        .env("RUSTC", Path::new(sysroot.trim()).join("bin/rustc"))
        .env("CARGO_CFG_TARGET_ARCH", std::env::consts::ARCH)
        .output_for(b"")?;
    let said = String::from_utf8(output.stdout)?;
    assert!(!output.status.success());
    assert!(said.contains("bpf-linker is missing. Run `cargo xtask setup`"), "{said}");
    Ok(())
}
