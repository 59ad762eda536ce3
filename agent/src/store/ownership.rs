//! `ownership.json`, the one file that outlives a boot. The agent can do without it, and must, if only
//! its image has been upgraded and its pod lacks the folder.

use std::path::{Path, PathBuf};

use podlane_ipam::Ownership;
use tracing::warn;

use crate::host::files::{self, LASTING};

fn path() -> PathBuf {
    Path::new(LASTING).join("ownership.json")
}

pub fn load() -> Ownership {
    let read = super::read_from(&path());
    read.inspect_err(|error| warn!(error = format!("{error:#}"), "doing without the file"))
        .ok()
        .flatten()
        .unwrap_or_default()
}

/// Writes the file when addresses have come or gone, which is far rarer than a change of the ledger.
#[derive(Default)]
pub struct Writer {
    last: Option<Ownership>,
    is_failing: bool,
}

impl Writer {
    pub fn save(&mut self, ownership: Ownership) {
        if self.last.as_ref() == Some(&ownership) {
            return;
        }
        let write = || files::replace(&path(), &serde_json::to_vec(&ownership)?, 0o600);
        let outcome = write();
        if let (Err(error), false) = (&outcome, self.is_failing) {
            warn!(
                error = format!("{error:#}"),
                "after a boot, the pool's addresses and the host's may be confused"
            );
        }
        (self.last, self.is_failing) = (Some(ownership), outcome.is_err());
    }
}
