//! The machines that podlane is built for, and how to build for one that is not this one.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use podlane_lab::{Run, image, tools};

use crate::setup::{self, Toolchain, debian};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// As OCI and Debian spell it.
    pub name: &'static str,
    /// As compilers and QEMU do.
    pub machine: &'static str,
}

impl Architecture {
    pub const AMD64: Self = Self { name: "amd64", machine: "x86_64" };
    pub const ARM64: Self = Self { name: "arm64", machine: "aarch64" };
    pub const ALL: [Self; 2] = [Self::AMD64, Self::ARM64];

    pub fn native() -> Self {
        Self { name: image::architecture(), machine: std::env::consts::ARCH }
    }

    fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine)
    }

    /// Where [`Self::cross_cargo`] puts what it builds in a profile.
    pub fn cross_output(self, profile: &str) -> PathBuf {
        tools::target_dir().join("cross").join(self.target()).join(profile)
    }

    /// Installs the cross-compiler, and returns a maker of cargo commands that use it. The standard
    /// library is built from source where rustup does not have it.
    pub fn cross_cargo(self) -> Result<impl Fn() -> Command> {
        setup::ebpf()?;
        let (target, compiler) = (self.target(), format!("{}-linux-gnu-gcc", self.machine));
        if tools::find(&compiler).is_err() {
            let gcc = format!("gcc-{}-linux-gnu", self.machine.replace('_', "-"));
            debian::install_packages(&[&gcc, &format!("libc6-dev-{}-cross", self.name)])?;
        }
        let has_library = Command::new("rustup").args(["target", "add", &target]).run().is_ok();
        let source = Toolchain::current()?.core_source().context("core's source is missing")?;
        Ok(move || {
            let mut cargo = tools::cargo();
            cargo.env("CARGO_TARGET_DIR", tools::target_dir().join("cross"));
            cargo.args(["--config", &format!("build.target='{target}'")]);
            cargo.args(["--config", &format!("target.{target}.linker='{compiler}'")]);
            if !has_library {
                cargo
                    .arg("-Zbuild-std=std,panic_abort")
                    .env("RUSTC_BOOTSTRAP", "1")
                    .env("__CARGO_TESTS_ONLY_SRC_ROOT", &source);
            }
            cargo
        })
    }
}
