//! The programs' count of each pod's dropped packets.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::Local;

use super::{maps, table::Table};

/// Returns the drops of each veth that has any, with one of its pod's addresses.
pub fn pod_drops() -> Result<Vec<(IpAddr, u64)>> {
    let mut by_veth: BTreeMap<u32, u64> = Table::hash(maps::POD_DROPS)?.entries()?;
    let locals = Table::<IpAddr, Local>::hash(maps::LOCALS)?.entries()?;
    let pods = locals.into_iter().filter(|(_, local)| local.is_pod());
    Ok(pods.filter_map(|(address, pod)| Some((address, by_veth.remove(&pod.ifindex)?))).collect())
}
