//! The ledger, the kernel, the maps and EC2 against each other.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_ipam::{EniState, EniView, Failure, PrefixCall};
use tokio::time::sleep;

use super::{Finding, fail, together};
use crate::{
    cloud::Cloud,
    datapath::{self, NodeMaps},
    host::{Host, Snapshot},
    pod::{AddressOrigin, Label},
    query,
    report::{NodeReport, PodReport},
};

/// Pods come and go while this looks, and EC2's descriptions lag, so only what it sees three times
/// in a row counts. A pod can be replaced under its name, so only those count that were there at first.
pub(super) async fn examine(host: &Host, cloud: Option<&Cloud>) -> Result<Finding> {
    let pods = query::report().node.into_iter().flat_map(|node| node.pods);
    let sandboxes = pods.map(|pod| pod.container_id).collect();
    let (mut faults, has_asked_ec2) = look(host, cloud, &sandboxes).await?;
    for _ in 0..2 {
        if !faults.is_empty() {
            sleep(Duration::from_secs(2)).await;
            faults = &faults & &look(host, cloud, &sandboxes).await?.0;
        }
    }
    let healthy = if has_asked_ec2 {
        "the ledger, the kernel, the maps and EC2 agree"
    } else {
        "the ledger, the kernel and the maps agree"
    };
    Ok(together(faults.into_iter().take(10).map(fail), healthy))
}

/// Returns the faults, and whether EC2 was among those compared.
async fn look(
    host: &Host,
    cloud: Option<&Cloud>,
    sandboxes: &BTreeSet<String>,
) -> Result<(BTreeSet<String>, bool)> {
    let report = query::report();
    let node = report.node.context("the agent has stopped")?;
    let snapshot = host.snapshot().await?;
    let mut faults = BTreeSet::new();
    let mut stray = on_node(host, &snapshot, &node, sandboxes).await?;
    if !datapath::families().iter().all(|&family| snapshot.has_paths(family)) {
        stray.push("podlane's routing rules or routes are missing".to_owned());
    }
    faults.extend(
        stray.into_iter().map(|fault| {
            format!("{fault}; restart the agent, and if that does not help see its log")
        }),
    );
    let Some(cloud) = cloud else { return Ok((faults, false)) };
    let compare = async {
        if report.ip_family.has_ipv4() {
            let mut enis = cloud.enis(&node.instance).await?;
            let used = node.cards.iter().filter(|card| card.pool.used > 0);
            for instance in used.filter_map(|card| node.instance.on_card(card.card)) {
                enis.extend(cloud.enis(&instance).await?);
            }
            faults.extend(in_pool(&node, &enis));
        }
        if report.ip_family.has_ipv6() {
            let prefixes = cloud.execute_for_prefix(&node.instance, PrefixCall::Describe).await?;
            let mut prefixes: Vec<_> =
                prefixes.into_iter().map(|(prefix, _)| IpNet::V6(prefix)).collect();
            if node.pods.iter().any(|pod| pod.network.is_some()) {
                let enis = cloud.enis_on_all_cards(&node.instance).await?;
                prefixes.extend(enis.into_iter().flat_map(|eni| eni.ipv6_prefixes).map(IpNet::V6));
            }
            faults.extend(lost(&node, AddressOrigin::Ipv6Prefix, &prefixes));
        }
        Ok(())
    };
    match compare.await {
        Err(Failure::Throttled) => return Ok((faults, false)),
        compared => compared?,
    }
    Ok((faults, true))
}

async fn on_node(
    host: &Host,
    snapshot: &Snapshot,
    node: &NodeReport,
    sandboxes: &BTreeSet<String>,
) -> Result<Vec<String>> {
    let (maps, mut faults) = (NodeMaps::open()?, Vec::new());
    let mut links = Vec::new();
    for pod in node.pods.iter().filter(|pod| sandboxes.contains(&pod.container_id)) {
        let name = &pod.pod;
        let Some(link) = snapshot.links.get(&pod.link) else {
            faults.push(format!("{name} is in the ledger, but its link {} has gone", pod.link));
            continue;
        };
        links.push(link);
        // An inherited pod's egress address is on another link.
        for address in pod.all_addresses().filter(|&it| !pod.inherited || it == pod.address) {
            if !snapshot.routes_to_pod(address, link) {
                faults.push(format!("there is no route to {name} at {address}"));
            }
            let local = maps.locals().get(&address);
            if !local.is_some_and(|local| local.is_pod() && local.ifindex == link.index) {
                faults.push(format!("the map locals does not lead to {name} at {address}"));
            }
        }
    }
    let mapped =
        maps.locals().iter().filter(|(_, local)| local.is_pod()).map(|(&address, _)| address);
    let labels = snapshot.links.values().filter_map(|link| Label::parse(&link.alias));
    let labelled = labels.flat_map(|label| label.addresses.all());
    let known: BTreeSet<_> = node.pods.iter().flat_map(PodReport::all_addresses).collect();
    for address in mapped.chain(labelled).filter(|address| !known.contains(address)) {
        faults.push(format!("the kernel has a pod at {address}, and the ledger has none"));
    }
    for eni in node.enis().filter(|eni| eni.used > 0 || eni.state == EniState::Ready) {
        match snapshot.link_with(eni.mac).filter(|link| link.has_carrier) {
            Some(link) => links.push(link),
            None => faults.push(format!("the link of {} is missing or down", eni.id)),
        }
    }
    let bare = datapath::unattached(host, &links).await?;
    faults.extend(bare.iter().map(|link| format!("a program is missing on {link}")));
    Ok(faults)
}

/// The pods with an address from `source` that lies in none of the ranges that EC2 lists.
fn lost(node: &NodeReport, source: AddressOrigin, listed: &[IpNet]) -> Vec<String> {
    let is_lost = |address: &IpAddr| {
        AddressOrigin::of(*address) == source && !listed.iter().any(|range| range.contains(address))
    };
    let describe = |pod: &PodReport| {
        let (name, address) = (&pod.pod, pod.all_addresses().find(is_lost)?);
        Some(format!(
            "{name} holds {address}, which EC2 does not list on this instance; delete the pod"
        ))
    };
    node.pods.iter().filter(|pod| pod.branch.is_none()).filter_map(describe).collect()
}

fn in_pool(node: &NodeReport, described: &[EniView]) -> Vec<String> {
    let blocks: Vec<_> =
        described.iter().flat_map(|eni| &eni.blocks).copied().map(IpNet::V4).collect();
    let has = |&address: &Ipv4Addr| blocks.iter().any(|block| block.contains(&IpAddr::V4(address)));
    let pooled = node.enis().filter(|eni| eni.state == EniState::Ready);
    let pooled = pooled.flat_map(|eni| {
        eni.addresses.iter().copied().chain(eni.prefixes.iter().map(ipnet::Ipv4Net::addr))
    });
    let gone = pooled
        .filter(|address| !has(address) && node.pods.iter().all(|pod| pod.address != *address));
    let gone = gone.map(|address| {
        format!(
            "the pool has {address}, which EC2 does not list; restart the agent, and find what \
             unassigns addresses"
        )
    });
    lost(node, AddressOrigin::Ipv4Pool, &blocks).into_iter().chain(gone).collect()
}
