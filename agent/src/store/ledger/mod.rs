//! `ledger.json`: the node's pools, its IPv6 prefix, its trunk and its pods, written at once.
//!
//! Version 1 had the same name, and two more files beside it. An agent that knows only version 1
//! refuses this one, rebuilds its ledger from the veths, and replaces the file. So the version in
//! `ledger.json` always says which agent ran last, and the other two files count only beside version 1.

#[cfg(test)]
mod tests;
mod v1;

use std::{borrow::Cow, fs, io, path::Path};

use anyhow::{Result, bail};
use podlane_cni::protocol::PodName;
use podlane_ipam::{Claim, Ledger};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tracing::{info, warn};

use super::{read_from, read_or_set_aside_from};
use crate::{
    host::files,
    pod::{Interface, Pods},
    state::{Inventory, PoolId, Saved, Trunk},
};

const FILE: &str = "ledger.json";
const VERSION: u64 = 2;

/// The names of the ledger's files, with those that have not been imported yet.
pub const FILES: [&str; 3] = [FILE, v1::IPV6_FILE, v1::CARRIERS_FILE];

/// It borrows what it writes, because it is written for every ADD.
#[derive(Serialize, Deserialize)]
struct LedgerFile<'a> {
    version: u64,
    pools: Vec<PoolEntry<'a>>,
    ipv6_prefix: Option<Cow<'a, Claim>>,
    trunk: Option<Cow<'a, Trunk>>,
    interfaces: Vec<InterfaceEntry<'a>>,
}

#[derive(Serialize, Deserialize)]
struct PoolEntry<'a> {
    id: PoolId,
    ledger: Cow<'a, Ledger>,
}

#[derive(Serialize, Deserialize)]
struct InterfaceEntry<'a> {
    pod: Option<Cow<'a, PodName>>,
    interface: Cow<'a, Interface>,
}

impl<'a> LedgerFile<'a> {
    fn of(inventory: &'a Inventory) -> Self {
        let sources = inventory.sources();
        let pools = sources
            .pools()
            .map(|(id, pool)| PoolEntry { id, ledger: Cow::Borrowed(pool.ledger()) });
        let interfaces = inventory.pods().interfaces().map(|(pod, interface)| InterfaceEntry {
            pod: pod.name.as_ref().map(Cow::Borrowed),
            interface: Cow::Borrowed(interface),
        });
        Self {
            version: VERSION,
            pools: pools.collect(),
            ipv6_prefix: sources.prefix().map(|prefix| Cow::Borrowed(prefix.claim())),
            trunk: inventory.trunking.trunk.as_ref().map(Cow::Borrowed),
            interfaces: interfaces.collect(),
        }
    }

    fn into_saved(self) -> Saved {
        let mut pods = Pods::default();
        for InterfaceEntry { pod, interface } in self.interfaces {
            pods.insert(pod.map(Cow::into_owned), interface.into_owned());
        }
        Saved {
            pools: self.pools.into_iter().map(|it| (it.id, it.ledger.into_owned())).collect(),
            claim: self.ipv6_prefix.map(Cow::into_owned).unwrap_or_default(),
            trunk: self.trunk.map(Cow::into_owned),
            pods,
            ..Saved::default()
        }
    }
}

/// What `ledger.json` holds. An unknown version is refused rather than misread.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum AnyVersion {
    V1(Box<v1::MainFile>),
    Current(Box<LedgerFile<'static>>),
}

impl TryFrom<Value> for AnyVersion {
    type Error = anyhow::Error;

    fn try_from(content: Value) -> Result<Self> {
        Ok(match content["version"].as_u64() {
            Some(1) => Self::V1(Box::new(v1::MainFile::parse(&content)?)),
            Some(VERSION) => Self::Current(Deserialize::deserialize(&content)?),
            _ => bail!(
                "the ledger has version {}, and this agent reads 1 and {VERSION}",
                content["version"]
            ),
        })
    }
}

/// What to do about a file that cannot be read.
#[derive(Clone, Copy)]
pub enum Unreadable {
    Fail,
    /// Rename it, and go on without it. Only the agent may.
    SetAside,
}

impl Unreadable {
    fn read<T: DeserializeOwned>(self, file: &Path) -> Result<Option<T>> {
        match self {
            Self::Fail => read_from(file),
            Self::SetAside => Ok(read_or_set_aside_from(file)),
        }
    }
}

pub fn exists(folder: &Path) -> bool {
    folder.join(FILE).exists()
}

/// Reads a ledger of either version. Returns `None` if the folder has none.
pub fn read(folder: &Path, unreadable: Unreadable) -> Result<Option<Saved>> {
    let main = match unreadable.read(&folder.join(FILE))? {
        Some(AnyVersion::Current(file)) => return Ok(Some(file.into_saved())),
        Some(AnyVersion::V1(main)) => Some(*main),
        None => None,
    };
    let ipv6 = unreadable.read(&folder.join(v1::IPV6_FILE))?;
    let carriers = unreadable.read(&folder.join(v1::CARRIERS_FILE))?;
    let has_any = main.is_some() || ipv6.is_some() || carriers.is_some();
    Ok(has_any.then(|| v1::import(main, ipv6.unwrap_or_default(), carriers.unwrap_or_default())))
}

pub fn write(folder: &Path, inventory: &Inventory) -> Result<()> {
    files::write(&folder.join(FILE), &serde_json::to_vec(&LedgerFile::of(inventory))?, 0o600)
}

/// Call this once [`write`] has succeeded. After a rollback, the files would be believed although they
/// are out of date.
pub fn remove_version_1(folder: &Path) {
    for file in [v1::IPV6_FILE, v1::CARRIERS_FILE] {
        match fs::remove_file(folder.join(file)) {
            Ok(()) => info!(file, "removed a file that is now part of {FILE}"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => warn!(file, %error, "cannot remove a file that is now part of {FILE}"),
        }
    }
}
