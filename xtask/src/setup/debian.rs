//! Packages of Debian and Ubuntu.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};

use crate::process::RunWithOutput;

/// Installs the package of each program that is missing.
pub fn install(programs: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> =
        programs.iter().filter(|(program, _)| tools::find(program).is_err()).map(|p| p.1).collect();
    if missing.is_empty() { Ok(()) } else { install_packages(&missing) }
}

pub fn install_packages(packages: &[&str]) -> Result<()> {
    let list = packages.join(" ");
    ensure!(
        rustix::process::geteuid().is_root(),
        "packages are missing; as root, run: apt-get install {list}"
    );
    eprintln!("Installing {list} with apt-get");
    apt_get(packages)?
        .args(["install", "--yes", "--no-install-recommends"])
        .args(packages)
        .run_with_output()
}

/// Unpacks packages in the tools folder. Installing them could start a daemon on this machine.
pub fn unpack(packages: &[&str]) -> Result<()> {
    unpack_in(&tools::folder().join("debian"), packages)
}

/// The packages that installing this one would add.
pub fn would_install(package: &str) -> Result<Vec<String>> {
    let plan = apt_get(&[package])?
        .args(["install", "--simulate", "--no-install-recommends", package])
        .run()?;
    Ok(plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .map(String::from)
        .collect())
}

pub fn unpack_in(folder: &Path, packages: &[&str]) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    eprintln!("Unpacking {} in {}", packages.join(" "), folder.display());
    apt_get(packages)?.arg("download").args(packages).current_dir(&downloads).run_with_output()?;
    fs::create_dir_all(folder)?;
    for package in fs::read_dir(&downloads)? {
        Command::new("dpkg").arg("--extract").arg(package?.path()).arg(folder).run_with_output()?;
    }
    Ok(())
}

fn apt_get(packages: &[&str]) -> Result<Command> {
    static UPDATED: Once = Once::new();
    let program = tools::find("apt-get").ok().with_context(|| {
        format!(
            "there is no apt-get here; install what Debian calls {} by other means",
            packages.join(", ")
        )
    })?;
    let command = || {
        let mut command = Command::new(&program);
        command.arg("-qq").env("DEBIAN_FRONTEND", "noninteractive");
        command
    };
    // The lists that are there may be good enough, and if not the next step says so.
    UPDATED.call_once(|| drop(command().arg("update").run_with_output()));
    Ok(command())
}
