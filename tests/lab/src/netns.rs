//! Network namespaces, entered on a thread of their own.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// The path of a network namespace. It does not keep the namespace alive.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Netns(pub PathBuf);

impl Netns {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs `work` inside. Sockets that it opens stay there, whichever thread uses them later.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let file =
            File::open(&self.0).with_context(|| format!("cannot open {}", self.0.display()))?;
        let inside = || {
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// Sets a network sysctl, named by its path under `/proc/sys/net`.
    pub fn set_sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.enter(|| {
            fs::write(format!("/proc/sys/net/{name}"), value)
                .with_context(|| format!("cannot set {name}"))
        })
    }
}
