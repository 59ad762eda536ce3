//! What stable Rust needs to build eBPF: the source of `core`, and bpf-linker.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use podlane_lab::{Run, tools};

use super::{conda_forge, debian};
use crate::process::RunWithOutput;

const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub struct Toolchain {
    release: String,
    llvm_major: String,
    sysroot: PathBuf,
}

impl Toolchain {
    pub fn current() -> Result<Self> {
        let version = Command::new("rustc").arg("-vV").run()?;
        let field = |name: &str| {
            version
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .context("rustc -vV has changed")
        };
        Ok(Self {
            release: field("release: ")?.into(),
            llvm_major: field("LLVM version: ")?.split('.').next().unwrap_or_default().into(),
            sysroot: Command::new("rustc").args(["--print", "sysroot"]).run()?.trim().into(),
        })
    }

    /// Returns the folder of the tools for this release of Rust. The agent's build script looks
    /// there too.
    fn folder(&self) -> PathBuf {
        tools::folder().join(format!("rust-{}", self.release))
    }

    pub fn core_source(&self) -> Option<PathBuf> {
        [self.sysroot.join(LIBRARY), self.folder().join("src").join(LIBRARY)]
            .into_iter()
            .find(|path| path.exists())
    }

    fn install_core_source(&self) -> Result<()> {
        eprintln!("Installing the source of core with rustup");
        (Command::new("rustup").args(["component", "add", "rust-src"]).run().map(drop))
            .or_else(|_| {
                conda_forge(&self.folder().join("src"), &[&format!("rust-src={}", self.release)])
            })
            .context("cannot get the source of core; install your toolchain's rust-src component")
    }

    /// Builds bpf-linker against rustc's own LLVM, whose bitcode it must read.
    fn install_linker(&self) -> Result<()> {
        let libraries = fs::read_dir(self.sysroot.join("lib"))?.flatten();
        let llvm = libraries.into_iter().find(|file| file.file_name().to_string_lossy().starts_with("libLLVM.so.")).context(
            "this toolchain has no LLVM library of its own; use one from rustup, or put bpf-linker on the PATH",
        )?;
        let prefix = self.folder().join("llvm");
        fs::create_dir_all(prefix.join("lib"))?;
        for name in [llvm.file_name(), "libLLVM.so".into()] {
            let link = prefix.join("lib").join(name);
            fs::remove_file(&link).ok();
            symlink(llvm.path(), link)?;
        }
        eprintln!("Building bpf-linker in {}", self.folder().display());
        (tools::cargo().args([
            "install",
            "bpf-linker@0.13.0",
            "--locked",
            "--debug",
            "--no-default-features",
        ]))
        .args(["--features", &format!("llvm-{}", self.llvm_major), "--root"])
        .arg(self.folder())
        .env("LLVM_PREFIX", prefix)
        .env_remove("CARGO_TARGET_DIR")
        .run_with_output()
        .with_context(|| {
            format!("cannot build bpf-linker for LLVM {}; put one on the PATH", self.llvm_major)
        })
    }
}

pub fn ebpf() -> Result<()> {
    debian::install(&[("cc", "build-essential")])?;
    let toolchain = Toolchain::current()?;
    if toolchain.core_source().is_none() {
        toolchain.install_core_source()?;
    }
    if tools::find("bpf-linker").is_err() && !toolchain.folder().join("bin/bpf-linker").exists() {
        toolchain.install_linker()?;
    }
    Ok(())
}
