//! Keeps the maps, programs and links pinned, although somebody may delete the pins or unmount bpffs.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use tracing::warn;

use super::{maps, sys};

/// Pinned objects, each held open so that it outlives its pin.
#[derive(Default)]
pub struct HeldPins(BTreeMap<PathBuf, OwnedFd>);

impl HeldPins {
    /// Holds every map and program.
    pub fn open() -> Result<Self> {
        let mut held = Self::default();
        held.add_folder(&maps::folder()).context("cannot open the pinned maps and programs")?;
        Ok(held)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                self.add_folder(&path)?;
            } else {
                self.hold(path)?;
            }
        }
        Ok(())
    }

    pub(super) fn hold(&mut self, pin: PathBuf) -> Result<()> {
        let object =
            sys::open_pin(&pin).with_context(|| format!("cannot open {}", pin.display()))?;
        self.0.insert(pin, object);
        Ok(())
    }

    pub(super) fn let_go(&mut self, pin: &Path) {
        self.0.remove(pin);
    }

    pub fn is_intact(&self) -> bool {
        self.0.keys().all(|pin| pin.exists())
    }

    /// Pins the same objects again, so that no connection is lost.
    pub fn restore(&self) -> Result<()> {
        if self.is_intact() {
            return Ok(());
        }
        warn!("pins have gone from /sys/fs/bpf, and are made again");
        mount_bpffs().context("cannot mount bpffs on /sys/fs/bpf")?;
        for (pin, object) in self.0.iter().filter(|(pin, _)| !pin.exists()) {
            pin.parent().map(fs::create_dir_all).transpose()?;
            sys::pin(object.as_fd(), pin)
                .with_context(|| format!("cannot pin {}", pin.display()))?;
        }
        Ok(())
    }
}

/// In a container, `/sys/fs/bpf` is a shared mount of the host's, so this one outlives it.
pub(super) fn mount_bpffs() -> Result<()> {
    const MOUNT_POINT: &str = "/sys/fs/bpf";
    if rustix::fs::statfs(MOUNT_POINT)?.f_type != libc::BPF_FS_MAGIC {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("bpf", MOUNT_POINT, "bpf", flags, None::<&CStr>)?;
    }
    Ok(())
}
