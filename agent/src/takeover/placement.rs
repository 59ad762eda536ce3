//! Checks that each of aws-node's pods has its address on the ENI that podlane would send it by. The VPC
//! drops a packet that leaves by any other.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use podlane_abi::IpFamily;
use podlane_ipam::{EniView, Instance, Trunk, held_prefixes};

use super::pods;
use crate::{
    cloud::Cloud,
    host::{Host, Snapshot},
    settings::Settings,
};

/// EC2 is asked only if `enis`, its last answer, does not account for every pod. So an EC2 that falls
/// silent just as aws-node leaves does not hold the takeover up.
pub async fn check(
    cloud: &Cloud,
    instance: &Instance,
    settings: &Settings,
    enis: &mut Vec<EniView>,
) -> Result<()> {
    // The pods are listed first, so that EC2 has assigned all their addresses by the time it answers.
    let snapshot = Host::connect()?.snapshot_expecting(&IpFamily::BOTH, &[]).await?;
    if compare(&snapshot, enis, instance, settings).is_ok() {
        return Ok(());
    }
    *enis = cloud.enis_on_all_cards(instance).await.context("cannot list the ENIs")?;
    compare(&snapshot, enis, instance, settings)
}

fn compare(
    snapshot: &Snapshot,
    enis: &[EniView],
    instance: &Instance,
    settings: &Settings,
) -> Result<()> {
    for pods::Found { name, address, link, .. } in pods::find(snapshot, &settings.cni.veth_prefix) {
        let obstacle = match pods::branch(snapshot, address, link) {
            Some(_) => {
                Trunk::among(enis).is_none().then_some("is a branch's, but there is no trunk")
            }
            None => obstacle(address, pods::card(snapshot, address), enis, instance, settings),
        };
        if let Some(obstacle) = obstacle {
            let pod =
                name.map_or_else(|| format!("the pod behind {}", link.name), |it| it.to_string());
            bail!(
                "{pod} would lose its network: its address {address} {obstacle}, or move the pod away"
            );
        }
    }
    Ok(())
}

/// `card` is the further network card that the pod would be adopted on.
fn obstacle(
    address: IpAddr,
    card: Option<u32>,
    enis: &[EniView],
    instance: &Instance,
    settings: &Settings,
) -> Option<&'static str> {
    let has_it = |range: IpNet| range.contains(&address);
    if address.is_ipv6() {
        let is_held =
            held_prefixes(instance, enis).iter().any(|&(prefix, _)| has_it(prefix.into()));
        return (!is_held || card.is_some())
            .then_some("is in no prefix that podlane uses; keep this node with aws-node");
    }
    match enis.iter().find(|eni| eni.blocks.iter().any(|&block| has_it(block.into()))) {
        None => Some("is on none of the instance's ENIs; assign it again"),
        Some(eni) if eni.card != card.unwrap_or(instance.limits.network_card) => {
            Some("is on another network card than its routing rule says; mend that rule")
        }
        Some(_) => (card.is_some() && !settings.multi_nic)
            .then_some("is on a further network card; set multiNic"),
    }
}
