//! The pods that aws-node has set up.

use std::{net::Ipv4Addr, path::Path};

use anyhow::Result;
use podlane_cni::protocol::PodName;
use podlane_ipam::Key;
use serde::Deserialize;
use tracing::warn;

use crate::host::{Link, Snapshot, processes::read_on_node};

pub const CHECKPOINT: &str = "/var/run/aws-node/ipam.json";

#[derive(Default, Deserialize)]
struct Checkpoint {
    allocations: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "containerID")]
    container_id: String,
    if_name: String,
    ipv4: Option<Ipv4Addr>,
    #[serde(default)]
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
struct Metadata {
    #[serde(rename = "k8sPodNamespace")]
    namespace: Option<String>,
    #[serde(rename = "k8sPodName")]
    name: Option<String>,
}

pub struct Found<'a> {
    pub key: Key,
    pub name: Option<PodName>,
    pub address: Ipv4Addr,
    pub link: &'a Link,
}

/// The kernel's routes say which pods run. The checkpoint only names them, and may be stale or lost.
pub fn find<'a>(snapshot: &'a Snapshot, veth_prefix: &str) -> Vec<Found<'a>> {
    let entries = read().unwrap_or_else(|error| {
        warn!(
            error = format!("{error:#}"),
            "cannot read {CHECKPOINT}, so inherited pods have no names"
        );
        Vec::new()
    });
    let found = snapshot.veth_routes().filter_map(|(address, link)| {
        let (key, name) = match entries.iter().find(|entry| entry.ipv4 == Some(address)) {
            Some(Entry { container_id, if_name, metadata, .. }) => {
                let name = metadata.namespace.clone().zip(metadata.name.clone());
                (
                    Key::new(container_id, if_name),
                    name.map(|(namespace, name)| PodName { namespace, name }),
                )
            }
            None if link.name.starts_with(veth_prefix) => (Key::new(&link.name, "eth0"), None),
            None => return None,
        };
        Some(Found { key, name, address, link })
    });
    found.collect()
}

fn read() -> Result<Vec<Entry>> {
    let checkpoint: Checkpoint = serde_json::from_str(&read_on_node(Path::new(CHECKPOINT))?)?;
    Ok(checkpoint.allocations.unwrap_or_default())
}
