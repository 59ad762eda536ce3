//! What the agent keeps under `/var/run/podlane`, for the next agent of this boot.

mod ledger;
mod ownership;
mod remote_causes;

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use podlane_ipam::{Ledger, Prefix};
use podlane_policy::{Listing, NamedPort, Reach};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use self::ledger::{CarrierLedger, Ipv6Ledger, Record};
pub use self::remote_causes::{RemoteCauseFile, read_remote_causes};
use crate::{
    host::files::{self, STATE},
    settings::Texts,
    state::{Changes, Configuration, Inventory, NodeCache, Saved},
};

const LEDGER: &str = "ledger.json";
const IPV6: &str = "ipv6.json";
const CARRIERS: &str = "carriers.json";
const NODE_CACHE: &str = "node.json";
const POLICY: &str = "policy.json";
const POLICY_RULES: &str = "policy-rules.json";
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

fn assemble(
    ledger: Option<&Ledger<Record>>,
    ipv6: Option<Ipv6Ledger>,
    carriers: Option<CarrierLedger>,
) -> Saved {
    let mut saved = Saved::default();
    ipv6.unwrap_or_default().add_to(&mut saved);
    saved.ledger = ledger.map(|stored| ledger::split(stored, &mut saved.pods));
    carriers.unwrap_or_default().add_to(&mut saved);
    saved
}

/// Reads the ledgers and changes nothing.
pub fn read_ledgers() -> Result<Saved> {
    Ok(assemble(read(LEDGER)?.as_ref(), read(IPV6)?, read(CARRIERS)?))
}

pub fn has_ledger() -> bool {
    path(LEDGER).exists()
}

/// Reads the ledgers for the agent, which can do without them.
pub fn load_ledgers() -> Saved {
    let saved = assemble(
        read_or_set_aside(LEDGER).as_ref(),
        read_or_set_aside(IPV6),
        read_or_set_aside(CARRIERS),
    );
    Saved { ownership: ownership::load(), ..saved }
}

pub fn save_ledgers(inventory: &Inventory) -> Result<()> {
    if inventory.prefix.is_some() {
        save_ipv6_ledger(inventory)?;
    }
    if inventory.pods().interfaces().any(|(_, it)| !it.carrier.is_shared()) {
        write(CARRIERS, &CarrierLedger::of(inventory))?;
    }
    save_ledger(inventory)
}

fn save_ledger(inventory: &Inventory) -> Result<()> {
    write(LEDGER, &ledger::join(inventory.pool.ledger(), inventory.pods()))
}

fn save_ipv6_ledger(inventory: &Inventory) -> Result<()> {
    let claim = inventory.prefix.as_ref().map(Prefix::claim).cloned().unwrap_or_default();
    write(IPV6, &Ipv6Ledger::of(claim, inventory.pods()))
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
    stale: Changes,
    is_cache_stale: bool,
    ownership: ownership::Writer,
}

impl Saver {
    pub fn save(
        &mut self,
        inventory: &mut Inventory,
        configuration: &mut Configuration,
    ) -> Result<()> {
        let changes = inventory.take_changes();
        self.stale.ledger |= changes.ledger;
        self.stale.ipv6 |= changes.ipv6;
        self.stale.carriers |= changes.carriers;
        self.is_cache_stale |= configuration.take_cache_changed();
        if self.stale.ledger {
            save_ledger(inventory)?;
            self.stale.ledger = false;
            self.ownership.save(&inventory.pool);
        }
        if self.stale.ipv6 {
            save_ipv6_ledger(inventory)?;
            self.stale.ipv6 = false;
        }
        if self.stale.carriers {
            write(CARRIERS, &CarrierLedger::of(inventory))?;
            self.stale.carriers = false;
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

    fn opens_whole<T: Serialize + DeserializeOwned>(stored: &str, use_it: fn(T) -> T) {
        let again = serde_json::to_value(use_it(serde_json::from_str(stored).unwrap())).unwrap();
        assert!(covers(&again, &serde_json::from_str(stored).unwrap()), "{again:#}");
    }

    /// These files are as an agent wrote them, and never change.
    #[test]
    fn what_a_release_has_stored_opens_whole() {
        opens_whole(include_str!("released/ledger-1.json"), |stored| {
            let mut pods = crate::pod::Pods::default();
            let addresses = ledger::split(&stored, &mut pods);
            ledger::join(&addresses, &pods)
        });
        opens_whole::<NodeCache>(include_str!("released/node-1.json"), |cache| cache);
    }
}
