//! Where the programs are that set-up fetches.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// `podlane/tools` in the user's cache.
pub fn folder() -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("podlane/tools")
}

/// The folders that are searched for a program: the PATH, then those that set-up fills.
pub fn search_path() -> Vec<PathBuf> {
    let fetched =
        ["kubernetes/bin", "debian/usr/bin", "debian/usr/sbin", "debian/bin", "debian/usr/lib/cni"];
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders.extend(fetched.map(|inside| folder().join(inside)));
    folders
}

pub fn find(program: &str) -> Result<PathBuf> {
    let found =
        search_path().into_iter().map(|folder| folder.join(program)).find(|path| path.is_file());
    found.with_context(|| format!("{program} is not installed; `cargo xtask setup` gets it"))
}
