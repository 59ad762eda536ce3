//! QEMU and Debian's kernel, unpacked in the tools folder. Installing either would change this machine.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use podlane_lab::tools;

use crate::architecture::Architecture;
use crate::process::RunWithOutput;
use crate::setup::debian;

/// Names a kernel package, on a system whose apt has none of the 6.1 series.
const KERNEL_PACKAGE: &str = "PODLANE_KERNEL_DEB";

pub struct Kernel {
    /// Holds `boot` and `lib/modules`.
    pub root: PathBuf,
    pub release: String,
}

impl Kernel {
    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The kernel whose package has been unpacked in `root`.
    pub fn unpacked_in(root: PathBuf) -> Result<Self> {
        kmod()?;
        let modules = fs::read_dir(root.join("lib/modules"))?
            .next()
            .context("the kernel's package has no modules")??;
        let release = modules.file_name().to_string_lossy().into_owned();
        if !modules.path().join("modules.dep.bin").exists() {
            Command::new(tools::find("depmod")?)
                .arg("-b")
                .arg(&root)
                .arg(&release)
                .run_with_output()?;
        }
        Ok(Self { root, release })
    }
}

pub fn kmod() -> Result<()> {
    debian::install(&[("depmod", "kmod")])
}

/// The oldest kernel of a series such as 6.1 that apt offers. Fixes make later verifiers more lenient.
pub fn kernel(series: &str) -> Result<Kernel> {
    ensure!(env::consts::ARCH == "x86_64", "this stage runs only on x86-64");
    let root = tools::folder().join(format!("linux-{series}-oldest"));
    if !root.join("lib/modules").exists() {
        match env::var_os(KERNEL_PACKAGE).filter(|_| series == "6.1") {
            Some(package) => {
                Command::new("dpkg").arg("--extract").arg(package).arg(&root).run_with_output()?;
            }
            None => debian::unpack_in(&root, &[&oldest_kernel(series)?])?,
        }
    }
    Kernel::unpacked_in(root)
}

fn oldest_kernel(series: &str) -> Result<String> {
    let packages = debian::names(&format!("linux-image-{series}."))?;
    // Other flavours have a word in their name, such as `cloud` or `rt`.
    let numbers = |package: &String| -> Option<Vec<u32>> {
        let version = package.strip_prefix("linux-image-")?.strip_suffix("-amd64")?;
        version.replace("+deb", ".").split(['.', '-']).map(|part| part.parse().ok()).collect()
    };
    let by_age: BTreeMap<_, _> =
        packages.into_iter().filter_map(|package| Some((numbers(&package)?, package))).collect();
    // apt also knows the name of a kernel that is installed, and that no source has any more.
    let is_offered = |package: &String| debian::versions(package).is_ok_and(|all| !all.is_empty());
    by_age.into_values().find(is_offered).with_context(|| {
        format!("apt has no {series} kernel here; use Debian 12, or for 6.1 set {KERNEL_PACKAGE} to the file of its linux-image-6.1.0-*-amd64")
    })
}

/// A command that runs QEMU, for a quarter of an hour at most.
pub fn qemu(architecture: Architecture) -> Result<Command> {
    let name = format!("qemu-system-{}", architecture.machine);
    // An emulated CPU is slow, so its tests miss their deadlines if it also has to share a core with compilers.
    // Without the right to raise a priority, `nice` warns and goes on.
    let mut command = Command::new("nice");
    command.args(["--adjustment=-10", "timeout", "--foreground", "15m"]);
    if let Ok(installed) = tools::find(&name) {
        command.arg(installed);
        return Ok(command);
    }
    let root = tools::folder().join("qemu");
    let program = root.join("usr/bin").join(name);
    if !program.exists() {
        let packages = debian::would_install(if architecture == Architecture::ARM64 {
            "qemu-system-arm"
        } else {
            "qemu-system-x86"
        })?;
        debian::unpack_in(&root, &packages.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    let libraries =
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|inside| root.join(inside));
    command
        .env("LD_LIBRARY_PATH", env::join_paths(&libraries)?)
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    command.arg(program);
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(root.join(firmware));
    }
    Ok(command)
}
