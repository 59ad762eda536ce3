//! `cargo xtask arm64-check`: the programs in the arm64 image, on an emulated arm64 machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use podlane_lab::image::Image;
use podlane_lab::{Run, tools};
use serde_json::Value;

use super::HARNESS_FLAGS;
use super::fetch::Kernel;
use super::guest::Guest;
use crate::architecture::Architecture;
use crate::libtest::{self, Tally};
use crate::setup::debian::Suite;
use crate::{build, setup};

/// What the lab needs.
const PACKAGES: &str = "base-files bash busybox-static coreutils dash ethtool grep iproute2 iputils-ping kmod libgcc-s1 mount nftables util-linux";
const TESTS: [(&str, &str); 2] = [("packets", ""), ("datapath", "every_path")];

pub fn run() -> Result<()> {
    setup::tests()?;
    let (architecture, root) = (Architecture::ARM64, tools::folder().join("debian-arm64"));
    if !root.join("boot").join(".complete").exists() {
        unpack_system(&root)?;
    }
    unpack_image(&build::cross(architecture)?, &root)?;
    let mut commands = vec![
        "export PATH=/usr/sbin:/usr/bin:/sbin:/bin PODLANE_BIN_DIR=/usr/local/bin TMPDIR=/run"
            .to_owned(),
    ];
    let suites = TESTS.map(|(suite, _)| suite);
    let binaries = libtest::build_suites(architecture.cross_cargo()?(), suites)?;
    for (suite, filter) in TESTS {
        fs::copy(&binaries[suite], root.join(suite))?;
        // The harness would pass if the filter matched nothing.
        commands.push(format!("/{suite} --list '{filter}' | grep -c ': test$'"));
        commands.push(format!("/{suite} {HARNESS_FLAGS} '{filter}'"));
    }
    let (kernel, busybox) = (Kernel::unpacked_in(root.clone())?, root.join("bin/busybox"));
    Guest { architecture, kernel, root, busybox }.run(&commands, &mut Tally::default())
}

/// Unpacks enough of Debian 12 for the lab, and its kernel.
fn unpack_system(root: &Path) -> Result<()> {
    let suite = Suite::open("bookworm", Architecture::ARM64.name)?;
    let mut packages = suite.with_dependencies(&PACKAGES.split(' ').collect::<Vec<_>>())?;
    let kernels = suite.with_dependencies(&["linux-image-arm64"])?.into_iter();
    packages.extend(kernels.filter(|name| name.starts_with("linux-image-6.")));
    suite.unpack(root, &packages.iter().map(String::as_str).collect::<Vec<_>>())?;
    // The packages' scripts, which cannot run here, would make these.
    for folder in ["mnt", "opt", "var/run"] {
        fs::create_dir_all(root.join(folder))?;
    }
    fs::remove_dir(root.join("var/run"))?;
    symlink("/run", root.join("var/run"))?;
    Ok(fs::write(root.join("boot/.complete"), "")?)
}

/// Lays the image's files over `root`, so that what is tested is what a node would pull.
fn unpack_image(bin_dir: &Path, root: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("image.tar");
    Image::podlane(bin_dir)?.for_architecture(Architecture::ARM64.name).write(&archive)?;
    let extract = |archive: &Path, into: &Path| {
        Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(into).run()
    };
    extract(&archive, folder.path())?;
    let manifest: Value = serde_json::from_slice(&fs::read(folder.path().join("manifest.json"))?)?;
    let layer = manifest[0]["Layers"][0].as_str().context("the image has no layer")?;
    extract(&folder.path().join(layer), root).map(drop)
}
