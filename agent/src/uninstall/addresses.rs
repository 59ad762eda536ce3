//! Gives the node's ENIs and addresses back to EC2.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use backon::{ConstantBuilder, Retryable};
use ipnet::{IpNet, Ipv4Net};
use podlane_ipam::{Action, Api, EniKind, EniView, Failure, Instance, Reply, tags};

use crate::{
    cloud::Cloud,
    host::{Snapshot, processes::Scanner},
    pod::Label,
    settings::Environment,
    state::PoolId,
    store,
};

pub async fn give_back(environment: &Environment, snapshot: &Snapshot) -> Result<()> {
    let remembered = store::read_node_cache()?;
    let policy = remembered.as_ref().and_then(|memory| memory.policy.as_ref());
    if !environment.provisions() || policy.is_some_and(|policy| !policy.housekeeping.provisions) {
        eprintln!("The ENIs stay, because podlane was told to change nothing in EC2");
        return Ok(());
    }
    let families =
        remembered.as_ref().map(|memory| memory.addressing.ip_family).unwrap_or_default();
    if families.has_ipv6() {
        eprintln!("The IPv6 prefix stays on the primary ENI, where aws-node would use it too");
    }
    let mut saved = store::read_ledger()?.unwrap_or_default();
    let has_networks = policy.is_some_and(|it| !it.networks.is_empty())
        || saved.pools.keys().any(|id| id.network().is_some());
    if !families.has_ipv4() && !has_networks {
        return Ok(());
    }
    let region = remembered.as_ref().map(|memory| memory.instance.region.as_str());
    let cloud = Box::pin(Cloud::connect(environment, region)).await?;
    let instance = match remembered {
        Some(memory) => memory.instance,
        None => cloud.instance().await?,
    };

    let mut enis = cloud.enis(&instance).await?;
    for on_card in instance.other_cards.iter().filter_map(|card| instance.on_card(card.index)) {
        enis.extend(
            cloud.enis(&on_card).await?.into_iter().filter(|eni| eni.id != instance.primary.id),
        );
    }
    let holds = |block: &Ipv4Net, address: &IpAddr| IpNet::V4(*block).contains(address);
    let is_pooled =
        |address| enis.iter().flat_map(|eni| &eni.blocks).any(|block| holds(block, &address));
    let mut others = snapshot.veth_routes().filter(|(_, link)| Label::parse(&link.alias).is_none());
    let serves_aws_node =
        Scanner::default().scan().aws_node || others.any(|(address, _)| is_pooled(address));
    if serves_aws_node {
        eprintln!("The ENIs stay, because aws-node or its pods use them");
    }
    // The operator's addresses stay. Without a ledger, any that is on the host may be one.
    let ledger = saved.pools.remove(&PoolId::Main);
    let reserved: Vec<_> = match ledger {
        Some(ledger) => ledger.reserved().iter().copied().map(IpAddr::V4).collect(),
        None => snapshot.addresses().collect(),
    };
    let is_reserved = |block: &Ipv4Net| reserved.iter().any(|address| holds(block, address));
    enis.retain(|eni| eni.id == instance.primary.id || !eni.blocks.iter().any(is_reserved));
    for eni in &mut enis {
        eni.blocks.retain(|block| !is_reserved(block));
    }
    let find = Action::FindStrays { tag: tags::INSTANCE.into(), value: instance.id.clone() };
    if !serves_aws_node && let Reply::Strays(detached) = cloud.execute(&instance, &find).await? {
        enis.extend(detached);
    }
    // Nothing but podlane can use a network's ENI.
    enis.retain(|eni| eni.network().is_some() || (families.has_ipv4() && !serves_aws_node));
    for action in enis.into_iter().flat_map(|eni| undoing(eni, &instance)) {
        call_with_retries(&cloud, &instance, &action).await?;
    }
    Ok(())
}

/// The primary ENI and the fabric adapters are emptied, and those that were made for this instance are deleted.
fn undoing(eni: EniView, instance: &Instance) -> Vec<Action> {
    let id = || eni.id.clone();
    if eni.id == instance.primary.id || (eni.kind == EniKind::Efa && !eni.is_hands_off()) {
        let kinds: (Vec<_>, Vec<_>) = eni.blocks.iter().partition(|block| block.prefix_len() == 32);
        let kinds = [kinds.0, kinds.1].into_iter().filter(|blocks| !blocks.is_empty());
        return kinds.map(|blocks| Action::Unassign { eni: id(), blocks }).collect();
    }
    if !eni.is_made_for(&instance.id) {
        return Vec::new();
    }
    let detach = eni.attachment.map(|held| Action::Detach { eni: id(), attachment: held.id });
    detach.into_iter().chain([Action::Delete { eni: id() }]).collect()
}

/// A detach takes some seconds, during which the delete is refused.
async fn call_with_retries(cloud: &Cloud, instance: &Instance, action: &Action) -> Result<()> {
    let may_pass = |failure: &Failure| {
        *failure == Failure::Throttled || action.api() == Api::DeleteNetworkInterface
    };
    let each_second = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(29);
    let outcome = (|| cloud.execute(instance, action)).retry(each_second).when(may_pass).await;
    outcome.map(drop).map_err(|failure| anyhow!("cannot {action}: {failure}"))
}
