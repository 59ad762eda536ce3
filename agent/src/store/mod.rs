//! What the agent keeps under `/var/run/podlane`, for the next agent of this boot.

mod ledger;
mod ownership;
mod remote_causes;

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io, mem,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use podlane_ipam::Topology;
use podlane_messages::workload::Workload;
use podlane_policy::{Listing, NamedPort, Reach};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

pub use self::ledger::FILES as LEDGER_FILES;
use self::ledger::Unreadable;
pub use self::remote_causes::{RemoteCauseFile, read_remote_causes};
use crate::{
    host::files::{self, STATE},
    settings::Texts,
    state::{Configuration, Inventory, NodeCache, Saved, accounts::Accounts},
};

const NODE_CACHE: &str = "node.json";
const POLICY: &str = "policy.json";
const POLICY_RULES: &str = "policy-rules.json";
const ACCOUNTS: &str = "traffic.json";
const TOPOLOGY: &str = "topology.json";
const LAST_GOOD_SETTINGS: &str = "settings.json";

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

/// Reads the ledger, if there is one, and changes nothing.
pub fn read_ledger() -> Result<Option<Saved>> {
    ledger::read(STATE.as_ref(), Unreadable::Fail)
}

pub fn has_ledger() -> bool {
    ledger::exists(STATE.as_ref())
}

/// Reads the ledger for the agent, which can do without it.
pub fn load_ledger() -> Saved {
    let saved = ledger::read(STATE.as_ref(), Unreadable::SetAside).ok().flatten();
    Saved { ownership: ownership::load(), ..saved.unwrap_or_default() }
}

pub fn save_ledger(inventory: &Inventory) -> Result<()> {
    ledger::write(STATE.as_ref(), inventory)
}

pub fn read_node_cache() -> Result<Option<NodeCache>> {
    read(NODE_CACHE)
}

pub fn load_node_cache() -> Option<NodeCache> {
    read_or_set_aside(NODE_CACHE)
}

pub fn load_last_good_settings() -> Option<Texts> {
    read_or_set_aside(LAST_GOOD_SETTINGS)
}

pub fn save_last_good_settings(texts: &Texts) -> Result<()> {
    write(LAST_GOOD_SETTINGS, texts)
}

pub fn read_accounts() -> Result<Option<Accounts>> {
    read(ACCOUNTS)
}

pub fn load_accounts() -> Option<Accounts> {
    read_or_set_aside(ACCOUNTS)
}

pub fn save_accounts(accounts: &Accounts) -> Result<()> {
    write(ACCOUNTS, accounts)
}

pub fn read_topology() -> Result<Topology> {
    Ok(read(TOPOLOGY)?.unwrap_or_default())
}

pub fn load_topology() -> Topology {
    read_or_set_aside(TOPOLOGY).unwrap_or_default()
}

pub fn save_topology(topology: &Topology) -> Result<()> {
    write(TOPOLOGY, topology)
}

/// What an agent needs to know of network policy, and the API server may not be able to tell it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyCache {
    /// Absent until policy has first been put in force.
    pub reach: Option<Reach>,
    /// The uid of the pod behind each veth, and what was last known of it.
    pub pods: BTreeMap<u32, (String, KnownPod)>,
}

/// What network policy can see of one of the node's pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownPod {
    pub namespace: String,
    pub labels: Vec<(String, String)>,
    pub ports: Box<[NamedPort]>,
    /// Only reports use it.
    #[serde(flatten)]
    pub workload: Option<Workload>,
}

pub fn load_policy_cache() -> PolicyCache {
    read_or_set_aside(POLICY).unwrap_or_default()
}

pub fn save_policy_cache(cache: &PolicyCache) -> Result<()> {
    write(POLICY, cache)
}

/// The words for the rules in the maps.
pub fn read_policy_rules() -> Result<Listing> {
    Ok(read(POLICY_RULES)?.unwrap_or_default())
}

pub fn save_policy_rules(listing: &Listing) -> Result<()> {
    write(POLICY_RULES, listing)
}

/// Writes the files whose content has changed, and tries again after a failure.
#[derive(Default)]
pub struct Saver {
    is_ledger_stale: bool,
    has_saved_ledger: bool,
    is_cache_stale: bool,
    ownership: ownership::Writer,
}

impl Saver {
    pub fn save(
        &mut self,
        inventory: &mut Inventory,
        configuration: &mut Configuration,
    ) -> Result<()> {
        self.is_ledger_stale |= inventory.take_changed();
        self.is_cache_stale |= configuration.take_cache_changed();
        if self.is_ledger_stale {
            save_ledger(inventory)?;
            self.is_ledger_stale = false;
            if !mem::replace(&mut self.has_saved_ledger, true) {
                ledger::remove_version_1(STATE.as_ref());
            }
        }
        if let Some(ownership) = inventory.take_ownership() {
            self.ownership.save(ownership);
        }
        if self.is_cache_stale {
            write(NODE_CACHE, configuration.cache())?;
            self.is_cache_stale = false;
        }
        Ok(())
    }
}

fn read<T: DeserializeOwned>(name: &str) -> Result<Option<T>> {
    read_from(&path(name))
}

fn read_from<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    let content = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        content => content.map_err(anyhow::Error::from),
    };
    let parsed = content.and_then(|content| Ok(serde_json::from_slice(&content)?));
    parsed.with_context(|| format!("cannot read {}", file.display()))
}

fn read_or_set_aside<T: DeserializeOwned>(name: &str) -> Option<T> {
    read_or_set_aside_from(&path(name))
}

/// The kernel and EC2 know enough to do without a file, so a bad one is only kept as evidence.
fn read_or_set_aside_from<T: DeserializeOwned>(file: &Path) -> Option<T> {
    read_from(file).unwrap_or_else(|error| {
        let aside = file.with_extension("unreadable");
        warn!(error = format!("{error:#}"), kept = %aside.display(), "rebuilding the node's state");
        let _ = fs::rename(file, aside);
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
    pub fn covers(new: &Value, old: &Value) -> bool {
        match old.as_object() {
            Some(fields) => fields.iter().all(|(name, old)| covers(&new[name], old)),
            None => new == old,
        }
    }

    /// These files are as an agent wrote them, and never change.
    #[test]
    fn the_node_cache_of_each_release_opens_whole() {
        for stored in [
            include_str!("released/1b3ec1d/node.json"),
            include_str!("released/e16a3f0-dual/node.json"),
            include_str!("released/e16a3f0-ipv6/node.json"),
        ] {
            let again = serde_json::to_value(serde_json::from_str::<NodeCache>(stored).unwrap());
            let again = again.unwrap();
            assert!(covers(&again, &serde_json::from_str(stored).unwrap()), "{again:#}");
        }
    }
}
