//! Writing files so that a reader sees the old content or the new.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use atomic_write_file::AtomicWriteFile;

/// Where the agent keeps its socket and nearly all that it stores. It does not outlive a boot.
pub const STATE: &str = "/var/run/podlane";
/// Where it keeps the little that must.
pub const LASTING: &str = "/var/lib/podlane";

/// Leaves a file alone that already has this content.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        Ok(())
    } else {
        write(path, content, mode)
    }
}

pub fn write(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let write = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
