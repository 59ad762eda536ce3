//! The programs' count of each pod's dropped packets.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::{DropReason, Local, pod_drop_parts};

use super::{maps, table::Table};

pub struct PodDrops {
    /// One of the pod's addresses.
    pub address: IpAddr,
    pub reason: DropReason,
    pub packets: u64,
}

/// Returns the drops of each veth that has any, by their reason.
pub fn pod_drops() -> Result<Vec<PodDrops>> {
    let locals = Table::<IpAddr, Local>::hash(maps::LOCALS)?.entries()?;
    let pods = locals.into_iter().rev().filter(|(_, local)| local.is_pod());
    let addresses: BTreeMap<_, _> = pods.map(|(address, pod)| (pod.ifindex, address)).collect();
    let of_pod = |(key, packets)| {
        let (veth, reason) = pod_drop_parts(key);
        Some(PodDrops { address: *addresses.get(&veth)?, reason, packets })
    };
    Ok(Table::hash(maps::POD_DROPS)?.entries()?.into_iter().filter_map(of_pod).collect())
}
