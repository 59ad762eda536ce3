//! What aws-node has left on the node: its pods, their connections, and its rules.

use anyhow::Result;
use podlane_abi::IpFamily;
use podlane_ipam::{Key, Mac, Millis};
use tokio::task::block_in_place;
use tracing::info;

use super::{
    connections,
    pods::{self, Found},
    rules,
};
use crate::{
    clock,
    cluster::{BoundPods, PodFacts},
    datapath::NodeMaps,
    host::{Host, Snapshot},
    pod::{Addresses, Branch, CARD_INTERFACE, Carrier, EgressLink, Interface, Label, Veth},
    state::Inventory,
    store,
};

const ATTEMPT_EVERY: Millis = 5000;

/// Enters aws-node's pods in the ledger, and then labels their veths as any other pod's.
pub async fn adopt_pods(
    host: &Host,
    families: &[IpFamily],
    inventory: &mut Inventory,
    bound: &BoundPods,
    veth_prefix: &str,
) -> Result<()> {
    let snapshot = host.snapshot_expecting(families, &[]).await?;
    let mut found = pods::find(&snapshot, veth_prefix);
    found.retain(|pod| Label::parse(&pod.link.alias).is_none());
    let mut labels = Vec::new();
    let bound_at = |address| bound.iter().find(|(_, pod)| pod.address == Some(address));
    for Found { key, name, address, link, egress } in found.iter().cloned() {
        let Some(peer) = host.peer(link).await? else { continue };
        // A pod's further interfaces are known by its first one.
        let is_further = peer.name.starts_with(CARD_INTERFACE);
        let first = found.iter().find(|other| {
            is_further && pods::is_same_pod(other.link, link) && bound_at(other.address).is_some()
        });
        let container = first.map_or(&key, |first| &first.key).container_id.clone();
        let key = if is_further { Key::new(container, &peer.name) } else { key };
        let (name, mut facts) = match bound_at(first.map_or(address, |first| first.address)) {
            Some((name, facts)) => (Some(name.clone()), facts.clone()),
            None => (name, PodFacts::default()),
        };
        facts.host_ports.retain(|_| !is_further);
        let carrier = match (pods::card(&snapshot, address), pods::branch(&snapshot, address, link))
        {
            (Some(card), _) => Carrier::Card(card),
            (None, Some(branch)) => {
                let grant = facts.branch.and_then(|grant| grant.ok());
                let in_subnet = grant.as_ref().and_then(|grant| grant.in_subnet);
                Carrier::Branch(Branch { eni: grant.map(|grant| grant.eni), in_subnet, ..branch })
            }
            (None, None) => Carrier::Shared,
        };
        let (mut addresses, mut egress_link) = (Addresses::from(address), None);
        if let Some((address, link)) = egress
            && let Some(peer) = host.peer(link).await?
        {
            addresses.second = Some(address);
            egress_link = Some(EgressLink { link: link.name.clone(), mac: Mac(peer.mac) });
        }
        let veth = Veth {
            egress_link,
            link: link.name.clone(),
            host_ports: facts.host_ports,
            shaped: facts.shaped,
            inherited_mac: Some(Mac(peer.mac)),
            ..Veth::default()
        };
        let pod = name.as_ref().map_or_else(|| key.container_id.clone(), ToString::to_string);
        info!(pod, %address, "inherited a pod from aws-node");
        let interface = Interface { key, addresses, since: clock::millis(), veth, carrier };
        labels.push((link, Label::of(name.clone(), &interface)));
        inventory.adopt(name, interface, clock::millis())?;
    }
    store::save_ledger(inventory)?;
    for (link, label) in labels {
        host.set_alias(link, &label.alias()).await?;
    }
    Ok(())
}

/// Records the open connections in the flow table.
pub fn seed_flows(maps: &mut NodeMaps) -> Result<()> {
    block_in_place(|| connections::seed(maps.locals(), maps.config().epoch))?;
    maps.raise_epoch()
}

/// Removes aws-node's rules, and limits how often that is attempted.
#[derive(Default)]
pub struct RuleRemoval {
    next_attempt: Millis,
}

impl RuleRemoval {
    /// Whether it is time for another [`Self::attempt`].
    pub fn is_due(&self) -> bool {
        clock::millis() >= self.next_attempt
    }

    /// Runs once every link has its programs. Conntrack goes on translating the open connections, since
    /// podlane's own `nat` chains keep it on.
    pub async fn attempt(
        &mut self,
        host: &Host,
        families: &[IpFamily],
        snapshot: &Snapshot,
        knows_host_ports: bool,
    ) -> Result<()> {
        self.next_attempt = clock::millis() + ATTEMPT_EVERY;
        host.delete_aws_node_routing(snapshot).await?;
        for name in snapshot.links.keys().filter(|name| name.starts_with(pods::VLAN_LINK)) {
            block_in_place(|| podlane_cni::link::delete(name))?;
        }
        block_in_place(|| {
            families.iter().try_for_each(|&family| rules::unhook(family, knows_host_ports))?;
            families.iter().copied().try_for_each(rules::delete_chains)
        })
    }
}
