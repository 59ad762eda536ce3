//! The packages have binaries that can network a pod, and a build says which tools it lacks.

use std::fs;
use std::path::Path;
use std::process::Command;

use podlane_tests::image::architecture;
use podlane_tests::{Result, Run, check_pod_networking, tools, xtask};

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
