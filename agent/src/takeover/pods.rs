//! The pods that aws-node has set up.

use std::{net::IpAddr, path::Path};

use anyhow::Result;
use podlane_abi::IpFamily;
use podlane_cni::protocol::PodName;
use podlane_ipam::Key;
use serde::Deserialize;
use tracing::warn;

use crate::{
    host::{Link, Snapshot, processes::read_on_node},
    pod::Source,
};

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
    ipv4: Option<IpAddr>,
    ipv6: Option<IpAddr>,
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
    pub address: IpAddr,
    pub link: &'a Link,
    /// Its egress address, on a veth of its own.
    pub egress: Option<(IpAddr, &'a Link)>,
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
    let (egress, own): (Vec<_>, Vec<_>) = snapshot
        .veth_routes()
        .partition(|&(address, _)| Source::of(address) == Source::EgressRange);
    let namespace = |link: &Link| link.peer.map(|(namespace, _)| namespace);
    let found = own.into_iter().filter_map(|(address, link)| {
        let (key, name) =
            match entries.iter().find(|entry| entry.ipv4.or(entry.ipv6) == Some(address)) {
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
        let egress = egress.iter().copied().find(|(_, other)| namespace(other) == namespace(link));
        Some(Found { key, name, address, link, egress })
    });
    found.collect()
}

/// The family of the pods in aws-node's checkpoint, if it lists any.
pub fn family() -> Option<IpFamily> {
    read().ok()?.iter().find_map(|entry| entry.ipv4.or(entry.ipv6)).map(IpFamily::of)
}

fn read() -> Result<Vec<Entry>> {
    let checkpoint: Checkpoint = serde_json::from_str(&read_on_node(Path::new(CHECKPOINT))?)?;
    Ok(checkpoint.allocations.unwrap_or_default())
}
