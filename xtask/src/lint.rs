//! Each language's formatter and linter, with warnings denied.

use std::process::Command;

use anyhow::{Context, Result, bail};
use podlane_lab::{Run, tools};

use crate::process::RunWithOutput;
use crate::setup::{self, Toolchain};

pub fn run() -> Result<()> {
    setup::linters()?;
    // All of them run, so that one pass shows every finding.
    [
        crate::imports::check(),
        shell(),
        python(),
        chart(),
        workflows(),
        portability(),
        purity(),
        rust(),
        ebpf(),
    ]
    .into_iter()
    .collect()
}

fn in_repository(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(tools::repository());
    command
}

fn files(patterns: &[&str]) -> Result<Vec<String>> {
    let listing = in_repository("git")
        .args(["ls-files", "--cached", "--others", "--exclude-standard"])
        .args(patterns)
        .run()?;
    Ok(listing.lines().map(String::from).collect())
}

fn clippy(selection: &[&str]) -> Command {
    let mut command = tools::cargo();
    command.args(["clippy", "--locked"]).args(selection).args(["--", "--deny", "warnings"]);
    command
}

fn rust() -> Result<()> {
    let outcomes = [
        tools::cargo().args(["fmt", "--all", "--check"]).run_with_output(),
        clippy(&["--profile=lint", "--all-targets", "--workspace", "--exclude", "podlane-ebpf"])
            .run_with_output(),
    ];
    outcomes.into_iter().collect()
}

fn ebpf() -> Result<()> {
    ["", "ipv6"].into_iter().try_for_each(ebpf_with)
}

fn ebpf_with(features: &str) -> Result<()> {
    clippy(&[
        "--package",
        "podlane-ebpf",
        "--features",
        features,
        "--profile",
        "bpf",
        "--target",
        "bpfel-unknown-none",
        "-Zbuild-std=core",
    ])
    .env("CARGO_TARGET_DIR", tools::target_dir().join("ebpf-lint"))
    .env("RUSTC_BOOTSTRAP", "1")
    .env("RUSTFLAGS", format!("--cfg=bpf_target_arch=\"{}\"", std::env::consts::ARCH))
    .env(
        "__CARGO_TESTS_ONLY_SRC_ROOT",
        Toolchain::current()?.core_source().context("core's source is missing")?,
    )
    .run_with_output()
}

fn shell() -> Result<()> {
    in_repository("shellcheck").args(files(&["*.sh", ".ci/run"])?).run_with_output()
}

fn python() -> Result<()> {
    let files = files(&["*.py"])?;
    let ruff = ["--no-cache", "--line-length=120"];
    let checks: [(_, &[_]); 3] = [
        ("ruff", &["format", "--check", ruff[0], ruff[1]]),
        ("ruff", &["check", "--select=E,F,I,B,UP", ruff[0], ruff[1]]),
        ("mypy", &["--strict"]),
    ];
    checks.into_iter().try_for_each(|(program, args)| {
        let cache = tools::target_dir().join("mypy");
        in_repository(tools::python(program))
            .args(args)
            .args(&files)
            .env("MYPY_CACHE_DIR", cache)
            .run_with_output()
    })
}

fn chart() -> Result<()> {
    in_repository(tools::find("helm")?)
        .args(["lint", "--strict", "--quiet", "deploy/chart"])
        .run_with_output()
}

fn workflows() -> Result<()> {
    in_repository(tools::find("actionlint")?)
        .args(files(&[".github/workflows/*"])?)
        .run_with_output()
}

/// The kubectl plugin runs on people's laptops, and must not come to need Linux or the AWS SDK.
fn portability() -> Result<()> {
    forbid_dependencies("kubectl-podlane", &["aws-", "aya", "netlink", "rtnetlink", "podlane-cni "])
}

/// The agent's decisions must not come to depend on a crate that does I/O.
fn purity() -> Result<()> {
    let barred = ["aws-", "aya", "kube", "netlink-sys", "podlane-cni ", "rustix", "tokio"];
    forbid_dependencies("podlane-state", &barred)
}

/// Fails if `package` depends on a crate whose name begins with one of `barred`.
fn forbid_dependencies(package: &str, barred: &[&str]) -> Result<()> {
    let tree = tools::cargo()
        .args("tree --locked --edges normal --prefix none --package".split(' '))
        .arg(package)
        .run()?;
    let is_barred = |line: &&str| barred.iter().any(|name| line.starts_with(name));
    tree.lines().find(is_barred).map_or(Ok(()), |line| bail!("{package} depends on {line}"))
}
