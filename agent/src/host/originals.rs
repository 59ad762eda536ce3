//! The values that podlane has overwritten on the node, kept for `podlane uninstall`.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::files::{self, STATE};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Originals {
    /// By their path under `net/`.
    pub sysctls: BTreeMap<String, u32>,
    /// By link.
    pub mtus: BTreeMap<String, u32>,
}

fn path() -> PathBuf {
    PathBuf::from(STATE).join("originals.json")
}

impl Originals {
    pub fn read() -> Self {
        fs::read(path())
            .ok()
            .and_then(|content| serde_json::from_slice(&content).ok())
            .unwrap_or_default()
    }

    /// Notes a value that is about to be overwritten, unless an earlier one is known.
    pub fn note(
        list: fn(&mut Self) -> &mut BTreeMap<String, u32>,
        name: &str,
        value: u32,
    ) -> Result<()> {
        let mut originals = Self::read();
        list(&mut originals).entry(name.to_owned()).or_insert(value);
        files::write(&path(), &serde_json::to_vec(&originals)?, 0o600)
    }
}
