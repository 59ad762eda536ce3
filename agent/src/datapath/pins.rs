//! Keeps the maps, programs and links pinned, although somebody may delete the pins or unmount bpffs.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use tracing::warn;

use super::{maps, sys};

/// Pinned objects, each held open so that it outlives its pin.
#[derive(Default)]
pub struct HeldPins {
    objects: BTreeMap<PathBuf, OwnedFd>,
    /// The pins' folders, as they were when every pin was last seen.
    folders: BTreeMap<PathBuf, Option<Stamp>>,
}

/// A folder's device, its inode and when it was modified. Deleting a pin changes the time, and
/// unmounting or covering bpffs changes the rest.
type Stamp = (u64, u64, SystemTime);

fn stamp(folder: &Path) -> Option<Stamp> {
    let metadata = fs::metadata(folder).ok()?;
    Some((metadata.dev(), metadata.ino(), metadata.modified().ok()?))
}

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
        self.folders.extend(pin.parent().map(|folder| (folder.to_owned(), None)));
        self.objects.insert(pin, object);
        Ok(())
    }

    pub(super) fn let_go(&mut self, pin: &Path) {
        self.objects.remove(pin);
    }

    /// Looks at the pins only if one of their folders has changed, since each pod has two. A
    /// deletion within the clock's tick of the last look is left to [`Self::restore`].
    pub fn is_intact(&mut self) -> bool {
        let stamps = self.folders.keys().map(|folder| (folder.clone(), stamp(folder))).collect();
        let is_unchanged = self.folders == stamps && self.folders.values().all(Option::is_some);
        let is_intact = is_unchanged || self.missing().next().is_none();
        if is_intact {
            self.folders = stamps;
        }
        is_intact
    }

    fn missing(&self) -> impl Iterator<Item = (&PathBuf, &OwnedFd)> {
        self.objects.iter().filter(|(pin, _)| !pin.exists())
    }

    /// Pins the same objects again, so that no connection is lost.
    pub fn restore(&self) -> Result<()> {
        if self.missing().next().is_none() {
            return Ok(());
        }
        warn!("pins have gone from /sys/fs/bpf, and are made again");
        mount_bpffs().context("cannot mount bpffs on /sys/fs/bpf")?;
        for (pin, object) in self.missing() {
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
