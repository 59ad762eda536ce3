//! The ledger, the kernel, the maps and EC2 against each other.

use std::{collections::BTreeSet, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result};
use podlane_ipam::{EniState, EniView, Failure};
use tokio::time::sleep;

use super::{Finding, fail, together};
use crate::{
    cli::source,
    cloud::Cloud,
    datapath::{self, NodeMaps},
    host::{Host, Snapshot},
    pod::Label,
    report::NodeReport,
};

/// Pods come and go while this looks, and EC2's descriptions lag, so only what it sees three times
/// in a row counts.
pub(super) async fn examine(host: &Host, cloud: Option<&Cloud>) -> Result<Finding> {
    let (mut faults, has_asked_ec2) = look(host, cloud).await?;
    for _ in 0..2 {
        if !faults.is_empty() {
            sleep(Duration::from_secs(2)).await;
            faults = &faults & &look(host, cloud).await?.0;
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
async fn look(host: &Host, cloud: Option<&Cloud>) -> Result<(BTreeSet<String>, bool)> {
    let node = source::report().node.context("the agent has stopped")?;
    let snapshot = host.snapshot().await?;
    let mut faults = BTreeSet::new();
    let mut stray = on_node(host, &snapshot, &node).await?;
    if !snapshot.has_paths() {
        stray.push("podlane's routing rules or routes are missing".to_owned());
    }
    faults.extend(
        stray.into_iter().map(|fault| {
            format!("{fault}; restart the agent, and if that does not help see its log")
        }),
    );
    let Some(cloud) = cloud else { return Ok((faults, false)) };
    match cloud.enis(&node.instance).await {
        Err(Failure::Throttled) => return Ok((faults, false)),
        described => faults.extend(in_ec2(&node, &described?)),
    }
    Ok((faults, true))
}

async fn on_node(host: &Host, snapshot: &Snapshot, node: &NodeReport) -> Result<Vec<String>> {
    let (maps, mut faults) = (NodeMaps::open()?, Vec::new());
    let mut links = Vec::new();
    for pod in &node.pods {
        let (name, address) = (&pod.pod, pod.address);
        let Some(link) = snapshot.links.get(&pod.link) else {
            faults.push(format!("{name} is in the ledger, but its link {} has gone", pod.link));
            continue;
        };
        links.push(link);
        if !snapshot.routes_to_pod(address, link) {
            faults.push(format!("there is no route to {name} at {address}"));
        }
        if !maps
            .locals()
            .get(&address.into())
            .is_some_and(|local| local.is_pod() && local.ifindex == link.index)
        {
            faults.push(format!("the map locals does not lead to {name} at {address}"));
        }
    }
    let mapped = maps
        .locals()
        .iter()
        .filter(|(_, local)| local.is_pod())
        .map(|(&address, _)| Ipv4Addr::from(address));
    let labelled =
        snapshot.links.values().filter_map(|link| Some(Label::parse(&link.alias)?.address));
    for address in
        mapped.chain(labelled).filter(|&address| node.pods.iter().all(|pod| pod.address != address))
    {
        faults.push(format!("the kernel has a pod at {address}, and the ledger has none"));
    }
    for eni in node.pool.enis.iter().filter(|eni| eni.used > 0 || eni.state == EniState::Ready) {
        match snapshot.link_with(eni.mac).filter(|link| link.has_carrier) {
            Some(link) => links.push(link),
            None => faults.push(format!("the link of {} is missing or down", eni.id)),
        }
    }
    let bare = datapath::unattached(host, &links).await?;
    faults.extend(bare.iter().map(|link| format!("a program is missing on {link}")));
    Ok(faults)
}

fn in_ec2(node: &NodeReport, described: &[EniView]) -> Vec<String> {
    let has = |address: &Ipv4Addr| {
        described.iter().flat_map(|eni| &eni.blocks).any(|block| block.contains(address))
    };
    let lost = node.pods.iter().filter(|pod| !has(&pod.address));
    let lost = lost.map(|pod| {
        format!(
            "{} holds {}, which EC2 does not list on this instance; delete the pod",
            pod.pod, pod.address
        )
    });
    let pooled = node.pool.enis.iter().filter(|eni| eni.state == EniState::Ready);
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
    lost.chain(gone).collect()
}
