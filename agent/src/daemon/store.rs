//! What the agent keeps under `/var/run/podlane`, for the next agent of this boot.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use podlane_ipam::{EniConfig, Instance, Ledger, Node, Policy, Selection};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use super::Pod;
use crate::{
    cluster::View,
    host::files::{self, STATE},
    settings::Settings,
};

const LEDGER: &str = "ledger.json";
const MEMORY: &str = "node.json";

fn path(name: &str) -> PathBuf {
    Path::new(STATE).join(name)
}

/// Keeps every other agent off this node for as long as the file stays open.
pub fn lock() -> Result<File> {
    let file = fs::create_dir_all(STATE)
        .and_then(|()| fs::set_permissions(STATE, Permissions::from_mode(0o700)))
        .and_then(|()| File::create(path("lock")))
        .with_context(|| format!("cannot write to {STATE}, which takes root"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("a podlane agent is already running on this node"),
        locked => locked.map(|()| file).context("cannot take the agent's lock"),
    }
}

/// Reads the ledger and changes nothing.
pub fn read_ledger() -> Result<Option<Ledger<Pod>>> {
    read(LEDGER)
}

pub(super) fn has_ledger() -> bool {
    path(LEDGER).exists()
}

pub(super) fn load_ledger() -> Option<Ledger<Pod>> {
    read_or_set_aside(LEDGER)
}

pub(super) fn save_ledger(ledger: &Ledger<Pod>) -> Result<()> {
    write(LEDGER, ledger)
}

/// What lets the agent start again without IMDS, EC2 or the API server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    version: u32,
    pub instance: Instance,
    pub node: Option<Node>,
    eni_configs: BTreeMap<String, EniConfig>,
    /// For the commands, while the agent is down.
    pub policy: Option<Policy>,
    /// Some of aws-node's rules may still be there.
    pub has_inheritance: bool,
}

impl Memory {
    pub(super) fn new(instance: Instance) -> Self {
        Self {
            version: 1,
            instance,
            node: None,
            eni_configs: BTreeMap::new(),
            policy: None,
            has_inheritance: false,
        }
    }

    pub fn read() -> Result<Option<Self>> {
        read(MEMORY)
    }

    pub(super) fn load() -> Option<Self> {
        read_or_set_aside(MEMORY)
    }

    pub(super) fn save(&self) -> Result<()> {
        write(MEMORY, self)
    }

    /// Takes in what the cluster has said so far. Returns whether that was news.
    pub(super) fn learn(&mut self, view: &View) -> bool {
        let mut is_news = false;
        if let Some(node) = view.node.as_ref().filter(|node| Some(&node.role) != self.node.as_ref())
        {
            (self.node, is_news) = (Some(node.role.clone()), true);
        }
        if let Some(configs) = view.eni_configs.as_ref().filter(|new| **new != self.eni_configs) {
            (self.eni_configs, is_news) = (configs.clone(), true);
        }
        is_news
    }

    pub(super) fn select(&self, settings: &Settings) -> Result<Selection> {
        let (profiles, node) = (&settings.addresses, self.node.as_ref());
        let config =
            node.and_then(|node| self.eni_configs.get(profiles.eni_config_keys.name(node)));
        Ok(profiles.select(&self.instance, node, config)?)
    }
}

fn read<T: DeserializeOwned>(name: &str) -> Result<Option<T>> {
    let content = match fs::read(path(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        content => content.map_err(anyhow::Error::from),
    };
    let parsed = content.and_then(|content| Ok(serde_json::from_slice(&content)?));
    parsed.with_context(|| format!("cannot read {}", path(name).display()))
}

/// The kernel and EC2 know enough to do without a file, so a bad one is only kept as evidence.
fn read_or_set_aside<T: DeserializeOwned>(name: &str) -> Option<T> {
    read(name).unwrap_or_else(|error| {
        let aside = path(name).with_extension("unreadable");
        warn!(error = format!("{error:#}"), kept = %aside.display(), "rebuilding the node's state");
        let _ = fs::rename(path(name), aside);
        None
    })
}

fn write(name: &str, content: &impl Serialize) -> Result<()> {
    files::write(&path(name), &serde_json::to_vec(content)?, 0o600)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Whether `new` has every field of `old`, with the same value.
    fn covers(new: &Value, old: &Value) -> bool {
        match old.as_object() {
            Some(fields) => fields.iter().all(|(name, old)| covers(&new[name], old)),
            None => new == old,
        }
    }

    fn opens_whole<T: Serialize + DeserializeOwned>(stored: &str) {
        let again = serde_json::to_value(serde_json::from_str::<T>(stored).unwrap()).unwrap();
        assert!(covers(&again, &serde_json::from_str(stored).unwrap()), "{again:#}");
    }

    /// These files are as an agent wrote them, and never change.
    #[test]
    fn what_a_release_has_stored_opens_whole() {
        opens_whole::<Ledger<Pod>>(include_str!("released/ledger-1.json"));
        opens_whole::<Memory>(include_str!("released/node-1.json"));
    }
}
