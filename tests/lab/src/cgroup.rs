//! The cgroups of Kubernetes nodes, which keep kubelet and containerd out of the machine's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::wait_for;

fn of_lab(lab_dir: &Path) -> Option<PathBuf> {
    let mut mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter().map(Path::new);
    let root = mounts.find(|mount| mount.join("cgroup.controllers").exists())?;
    Some(root.join(format!("podlane-lab-{}", lab_dir.file_name()?.display())))
}

pub fn create(lab_dir: &Path, node: &str) -> Result<PathBuf> {
    let cgroup =
        of_lab(lab_dir).context("Kubernetes needs cgroup v2 mounted in /sys/fs/cgroup")?.join(node);
    fs::create_dir_all(&cgroup).with_context(|| format!("cannot create {}", cgroup.display()))?;
    Ok(cgroup)
}

/// Retries for a while, because a cgroup stays busy for a moment after its last process ends.
pub fn remove_all(lab_dir: &Path) -> Result<()> {
    let Some(cgroup) = of_lab(lab_dir).filter(|cgroup| cgroup.exists()) else { return Ok(()) };
    wait_for("the lab's cgroups to empty", Duration::from_secs(30), || remove(&cgroup))
}

fn remove(cgroup: &Path) -> Result<()> {
    for child in fs::read_dir(cgroup)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&child.path())?;
    }
    Ok(fs::remove_dir(cgroup)?)
}
