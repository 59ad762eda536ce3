//! QEMU and Debian's kernel, unpacked in the tools folder. Installing either would change this machine.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use podlane_lab::tools;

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

    fn unpacked() -> Option<Self> {
        let root = tools::folder().join("linux");
        let modules = fs::read_dir(root.join("lib/modules")).ok()?.next()?.ok()?;
        Some(Self { root, release: modules.file_name().into_string().ok()? })
    }
}

pub fn kernel() -> Result<Kernel> {
    ensure!(env::consts::ARCH == "x86_64", "this stage runs only on x86-64");
    debian::install(&[("depmod", "kmod")])?;
    if Kernel::unpacked().is_none() {
        let root = tools::folder().join("linux");
        match env::var_os(KERNEL_PACKAGE) {
            Some(package) => {
                Command::new("dpkg").arg("--extract").arg(package).arg(root).run_with_output()?;
            }
            None => debian::unpack_in(&root, &[&newest_kernel()?])?,
        }
    }
    let kernel = Kernel::unpacked().context("the kernel's package has no modules")?;
    if !kernel.root.join(format!("lib/modules/{}/modules.dep.bin", kernel.release)).exists() {
        Command::new(tools::find("depmod")?)
            .arg("-b")
            .arg(&kernel.root)
            .arg(&kernel.release)
            .run_with_output()?;
    }
    Ok(kernel)
}

fn newest_kernel() -> Result<String> {
    let plan = debian::would_install("linux-image-amd64").unwrap_or_default();
    plan.into_iter().find(|package| package.starts_with("linux-image-6.1.")).with_context(|| {
        format!("apt has no 6.1 kernel here; set {KERNEL_PACKAGE} to the file of Debian 12's linux-image-6.1.0-*-amd64")
    })
}

/// A command that runs QEMU, for a quarter of an hour at most.
pub fn qemu() -> Result<Command> {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "15m"]);
    if let Ok(installed) = tools::find("qemu-system-x86_64") {
        command.arg(installed);
        return Ok(command);
    }
    let root = tools::folder().join("qemu");
    let program = root.join("usr/bin/qemu-system-x86_64");
    if !program.exists() {
        let packages = debian::would_install("qemu-system-x86")?;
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
