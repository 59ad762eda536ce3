//! Packages of Debian and Ubuntu.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};
use tempfile::TempDir;

use crate::process::RunWithOutput;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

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
    plan(apt_get(&[package])?, &[package])
}

fn plan(mut apt_get: Command, packages: &[&str]) -> Result<Vec<String>> {
    let plan =
        apt_get.args(["install", "--simulate", "--no-install-recommends"]).args(packages).run()?;
    Ok(plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .map(String::from)
        .collect())
}

pub fn unpack_in(folder: &Path, packages: &[&str]) -> Result<()> {
    download_and_extract(apt_get(packages)?, folder, packages)
}

/// The packages whose names begin so.
pub fn names(prefix: &str) -> Result<Vec<String>> {
    // This brings the lists up to date.
    apt_get(&[prefix])?;
    let names = Command::new("apt-cache").args(["pkgnames", prefix]).run()?;
    Ok(names.lines().map(String::from).collect())
}

/// The versions of a package that the machine's sources offer, newest first.
pub fn versions(package: &str) -> Result<Vec<String>> {
    // This brings the lists up to date.
    apt_get(&[package])?;
    let table = Command::new("apt-cache").args(["madison", package]).run()?;
    let rows = table.lines().filter(|row| row.ends_with("Packages"));
    Ok(rows.filter_map(|row| Some(row.split('|').nth(1)?.trim().to_owned())).collect())
}

/// Another Debian suite or architecture, on the mirror that the machine uses. apt keeps its lists in a
/// temporary folder, so the machine's own sources and lists stay as they are.
pub struct Suite {
    state: TempDir,
    architecture: &'static str,
}

impl Suite {
    pub fn open(name: &str, architecture: &'static str) -> Result<Self> {
        let mirrors = apt_get(&[name])?
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .run()?;
        let mirror = mirrors.lines().next().context("apt's sources include no mirror of Debian")?;
        let suite = Self { state: tempfile::tempdir()?, architecture };
        let state = suite.state.path();
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::create_dir(state.join("sources.list.d"))?;
        fs::write(
            state.join("sources.list"),
            format!("deb [signed-by={KEYRING}] {mirror} {name} main\n"),
        )?;
        suite.apt_get()?.arg("update").run_with_output()?;
        Ok(suite)
    }

    fn apt_get(&self) -> Result<Command> {
        let mut command = apt_get(&[])?;
        for (option, name) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "sources.list.d"),
            ("Dir::State::Lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("{option}={}", self.state.path().join(name).display()));
        }
        for option in ["APT::Architecture", "APT::Architectures"] {
            command.arg("-o").arg(format!("{option}={}", self.architecture));
        }
        command.args(["-o", "Dir::State::Status=/dev/null"]);
        Ok(command)
    }

    /// These packages, and all that they depend on.
    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        plan(self.apt_get()?, packages)
    }

    pub fn unpack(&self, folder: &Path, packages: &[&str]) -> Result<()> {
        download_and_extract(self.apt_get()?, folder, packages)
    }
}

fn download_and_extract(mut apt_get: Command, folder: &Path, packages: &[&str]) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    eprintln!("Unpacking {} in {}", packages.join(" "), folder.display());
    apt_get.arg("download").args(packages).current_dir(&downloads).run_with_output()?;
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
