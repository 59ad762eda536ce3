//! Where the programs are that set-up fetches.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// `podlane/tools` in the user's cache.
pub fn folder() -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("podlane/tools")
}

/// The folders that are searched for a program: the PATH, then those that set-up fills.
pub fn search_path() -> Vec<PathBuf> {
    let fetched = ["kubernetes/bin", "debian/usr/bin", "debian/usr/sbin"];
    // A distribution's busybox is often not static, which the one in an image must be.
    let mut folders = vec![folder().join("debian/bin")];
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders.extend(fetched.map(|inside| folder().join(inside)));
    folders
}

pub fn find(program: &str) -> Result<PathBuf> {
    let found =
        search_path().into_iter().map(|folder| folder.join(program)).find(|path| path.is_file());
    found.with_context(|| format!("{program} is not installed; `cargo xtask setup` gets it"))
}

/// One of the CNI project's reference plugins.
pub fn cni_plugin(name: &str) -> PathBuf {
    folder().join("debian/usr/lib/cni").join(name)
}

/// A program of the Python environment that set-up makes.
pub fn python(program: &str) -> PathBuf {
    folder().join("python/bin").join(program)
}

/// The checkout that this was built from.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in tests/lab")
}

pub fn target_dir() -> PathBuf {
    repository().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Cargo in the repository, without the variables that an outer cargo set for this process: some
/// build scripts watch them, and would rebuild everything above them.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.current_dir(repository());
    command
}

/// Adds the options with which every build of the product runs, so that all share their dependencies.
/// They are unstable, and a plain `cargo build` works without them.
pub fn for_product(mut cargo: Command) -> Command {
    cargo.env("RUSTC_BOOTSTRAP", "1");
    // aws-sdk-ec2 declares that most of it goes unused, and then only podlane's calls are compiled.
    cargo.arg("-Zprofile-hint-mostly-unused");
    // Tests keep the profile's `panic = "abort"`, and so need no other build of the dependencies.
    cargo.arg("-Zpanic-abort-tests");
    // The agent would otherwise call the SDK's unoptimised instances of generic functions.
    let own_generics = "--config=profile.release.package.podlane.rustflags=['-Zshare-generics=n']";
    cargo.args(["-Zprofile-rustflags", own_generics]);
    cargo
}
