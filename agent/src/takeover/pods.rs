//! The pods that aws-node has set up.

use std::{collections::BTreeSet, net::IpAddr, path::Path};

use anyhow::Result;
use podlane_abi::IpFamily;
use podlane_cni::protocol::PodName;
use podlane_ipam::{Key, Mac};
use serde::Deserialize;
use tracing::warn;

use crate::{
    host::{Link, Rule, Snapshot, VLAN_TABLES, card_of_table, processes::read_on_node},
    pod::{AddressOrigin, Branch},
};

pub const CHECKPOINT: &str = "/var/run/aws-node/ipam.json";

/// That of the rule which gives a pod its ENI's table.
const FROM_POD_PRIORITY: u32 = 1536;
/// How the veths of pods with strict security groups are named.
const STRICT_PREFIX: &str = "vlan";
/// How the VLAN links are named, before their id.
pub const VLAN_LINK: &str = "vlan.eth.";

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

#[derive(Clone)]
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
    let mut entries = read(CHECKPOINT).unwrap_or_else(|error| {
        warn!(
            error = format!("{error:#}"),
            "cannot read {CHECKPOINT}, so inherited pods have no names"
        );
        Vec::new()
    });
    let cards: BTreeSet<_> = snapshot.rules.iter().filter_map(card_of_rule).collect();
    let of_card = |card| read(&format!("/var/run/aws-node/ipam-nic-{card}.json"));
    entries.extend(cards.into_iter().flat_map(of_card).flatten());
    let (egress, own): (Vec<_>, Vec<_>) = snapshot
        .veth_routes()
        .chain(strict_pods(snapshot))
        .partition(|&(address, _)| AddressOrigin::of(address) == AddressOrigin::EgressRange);
    let found = own.into_iter().filter_map(|(address, link)| {
        let (key, name) = match entries
            .iter()
            .find(|entry| entry.ipv4.or(entry.ipv6) == Some(address))
        {
            Some(Entry { container_id, if_name, metadata, .. }) => {
                let name = metadata.namespace.clone().zip(metadata.name.clone());
                (
                    Key::new(container_id, if_name),
                    name.map(|(namespace, name)| PodName { namespace, name }),
                )
            }
            None if link.name.starts_with(veth_prefix) || link.name.starts_with(STRICT_PREFIX) => {
                (Key::new(&link.name, "eth0"), None)
            }
            None => return None,
        };
        let egress = egress.iter().copied().find(|(_, other)| is_same_pod(other, link));
        Some(Found { key, name, address, link, egress })
    });
    found.collect()
}

/// The further network card by which aws-node sends a pod's packets.
pub fn card(snapshot: &Snapshot, address: IpAddr) -> Option<u32> {
    snapshot
        .rules
        .iter()
        .filter(|rule| rule.source() == Some(address.into()))
        .find_map(card_of_rule)
}

fn card_of_rule(rule: &Rule) -> Option<u32> {
    card_of_table(rule.table()).filter(|_| rule.priority() == FROM_POD_PRIORITY)
}

pub fn is_same_pod(one: &Link, other: &Link) -> bool {
    let namespace = |link: &Link| link.peer.map(|(namespace, _)| namespace);
    namespace(one) == namespace(other)
}

/// The route to a pod with strict security groups is only in its VLAN's table.
fn strict_pods(snapshot: &Snapshot) -> impl Iterator<Item = (IpAddr, &Link)> {
    let is_strict = |link: &&Link| link.peer.is_some() && link.name.starts_with(STRICT_PREFIX);
    snapshot.links.values().filter(is_strict).filter_map(|link| {
        let mut routes = snapshot.routes.iter().filter(|route| route.link == link.index);
        let route = routes.find(|route| VLAN_TABLES.contains(&route.table))?;
        Some((route.destination.addr(), link))
    })
}

/// A pod's branch ENI, without its id. The routing table that the pod's packets take gives its VLAN.
pub fn branch(snapshot: &Snapshot, address: IpAddr, link: &Link) -> Option<Branch> {
    let is_vlans = |table: &u32| VLAN_TABLES.contains(table);
    let own_routes = snapshot.routes.iter().filter(|route| route.link == link.index);
    let strict = own_routes.map(|route| route.table).find(is_vlans);
    let own_rules = snapshot.rules.iter().filter(|rule| rule.source() == Some(address.into()));
    let table = strict.or_else(|| own_rules.map(Rule::table).find(is_vlans))?;
    let vlan = (table + 1 - VLAN_TABLES.start).try_into().ok()?;
    let mac = Mac(snapshot.links.get(&format!("{VLAN_LINK}{vlan}"))?.mac);
    Some(Branch { eni: None, mac, vlan, is_strict: strict.is_some(), in_subnet: None })
}

/// The family of the pods in aws-node's checkpoint, if it lists any.
pub fn family() -> Option<IpFamily> {
    read(CHECKPOINT).ok()?.iter().find_map(|entry| entry.ipv4.or(entry.ipv6)).map(IpFamily::of)
}

fn read(path: &str) -> Result<Vec<Entry>> {
    let checkpoint: Checkpoint = serde_json::from_str(&read_on_node(Path::new(path))?)?;
    Ok(checkpoint.allocations.unwrap_or_default())
}
