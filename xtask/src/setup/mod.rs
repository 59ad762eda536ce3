//! Getting the tools that a task needs. Apart from system packages, all go in the user's cache.

mod containerd;
pub mod debian;
mod kubernetes;
mod rust;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use podlane_lab::{Run, tools};

pub use self::kubernetes::{cnitool, coredns, helm, kubernetes};
pub use self::rust::{Toolchain, ebpf};
use crate::process::RunWithOutput;

pub fn everything() -> Result<()> {
    [ebpf, linters, tests].into_iter().try_for_each(|step| step())?;
    eprintln!("Every tool is there. Those that were fetched are in {}.", tools::folder().display());
    Ok(())
}

pub fn lab() -> Result<()> {
    debian::install(&[
        ("ip", "iproute2"),
        ("nft", "nftables"),
        ("iptables", "iptables"),
        ("ethtool", "ethtool"),
        ("ping", "iputils-ping"),
        ("nsenter", "util-linux"),
    ])
}

pub fn linters() -> Result<()> {
    debian::install(&[("shellcheck", "shellcheck"), ("git", "git")])?;
    for (subcommand, component) in [("clippy", "clippy"), ("fmt", "rustfmt")] {
        if tools::cargo().args([subcommand, "--version"]).run().is_err() {
            eprintln!("Installing {component} with rustup");
            Command::new("rustup").args(["component", "add", component]).run_with_output()?;
        }
    }
    [python, helm, kubernetes::actionlint].into_iter().try_for_each(|step| step())
}

pub fn tests() -> Result<()> {
    debian::install(&[
        ("git", "git"),
        ("curl", "curl"),
        ("bpftool", "bpftool"),
        ("chromium", "chromium"),
        ("dot", "graphviz"),
        ("dig", "bind9-dnsutils"),
        ("openssl", "openssl"),
        ("socat", "socat"),
        ("strace", "strace"),
        ("tinyproxy", "tinyproxy-bin"),
    ])?;
    [lab, kubernetes, cnitool, coredns, prometheus, python, firewalls]
        .into_iter()
        .try_for_each(|step| step())
}

/// firewalld and ufw, with those of their dependencies that the machine lacks. Only lab nodes see them.
fn firewalls() -> Result<()> {
    let folder = tools::folder().join("firewalls");
    if folder.exists() {
        return Ok(());
    }
    let packages = [debian::would_install("firewalld")?, debian::would_install("ufw")?].concat();
    let mut packages: Vec<_> =
        packages.iter().map(String::as_str).chain(["firewalld", "ufw"]).collect();
    packages.sort_unstable();
    packages.dedup();
    let unfinished = tempfile::tempdir_in(tools::folder())?;
    debian::unpack_in(&unfinished.path().join("files"), &packages)?;
    Ok(fs::rename(unfinished.path().join("files"), folder)?)
}

/// The server and promtool.
fn prometheus() -> Result<()> {
    let is_there = ["prometheus", "promtool"].iter().all(|program| tools::find(program).is_ok());
    if is_there {
        return Ok(());
    }
    // Newer releases have promtool in a package of its own.
    let is_split = !debian::versions("promtool")?.is_empty();
    debian::unpack(if is_split { &["prometheus", "promtool"] } else { &["prometheus"] })
}

pub fn packaging() -> Result<()> {
    debian::install(&[("update-ca-certificates", "ca-certificates")]).and_then(|()| helm())
}

/// A virtual environment with the packages of `tests/requirements.txt`.
fn python() -> Result<()> {
    let (environment, wanted) =
        (tools::folder().join("python"), tools::repository().join("tests/requirements.txt"));
    let installed = environment.join("requirements.txt");
    if fs::read(&installed).ok() == Some(fs::read(&wanted)?) {
        return Ok(());
    }
    if Command::new("python3").args(["-c", "import ensurepip"]).run().is_err() {
        debian::install_packages(&["python3", "python3-venv"])?;
    }
    eprintln!(
        "Installing the Python packages of {} in {}",
        wanted.display(),
        environment.display()
    );
    Command::new("python3").args(["-m", "venv"]).arg(&environment).run_with_output()?;
    Command::new(tools::python("pip"))
        .args(["install", "--quiet", "--requirement"])
        .arg(&wanted)
        .run_with_output()?;
    fs::copy(wanted, installed)?;
    Ok(())
}

/// Installs packages of conda-forge under `prefix`, without their dependencies.
fn conda_forge(prefix: &Path, packages: &[&str]) -> Result<()> {
    let Some(client) =
        ["micromamba", "mamba", "conda"].into_iter().find_map(|name| tools::find(name).ok())
    else {
        bail!(
            "conda-forge has {}, but neither micromamba nor conda is installed",
            packages.join(" and ")
        );
    };
    eprintln!("Installing {} from conda-forge in {}", packages.join(", "), prefix.display());
    fs::create_dir_all(prefix.join("conda-meta"))?;
    fs::File::options().create(true).append(true).open(prefix.join("conda-meta/history"))?;
    (Command::new(client).args(["install", "--yes", "--quiet", "--no-deps", "--override-channels"]))
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .run_with_output()
        .context("conda-forge did not deliver")
}
