//! What AWS's network policy agent leaves behind: a filter in each direction of every pod's veth, with
//! rules that nobody updates any more, and their pins.

use std::{fs, io};

use anyhow::{Context, Result};
use tracing::info;

use crate::{
    datapath,
    host::{Host, Snapshot},
    pod::Pods,
};

const PINS: &str = "/sys/fs/bpf/globals/aws";
const HANDLE: u32 = 1;
/// Whether a filter is at the link's ingress, and its name. What enters the link has left the pod.
const FILTERS: [(bool, &str); 2] = [(true, "handle_egress"), (false, "handle_ingress")];

/// Runs once podlane's programs are attached, and can be repeated. The qdisc stays, since podlane's own
/// filters may be in it.
pub async fn remove(host: &Host, snapshot: &Snapshot, pods: &Pods) -> Result<()> {
    let inherited = pods.interfaces().filter(|(_, interface)| interface.is_inherited());
    for link in inherited.filter_map(|(_, interface)| snapshot.links.get(&interface.veth.link)) {
        for (is_ingress, name) in FILTERS {
            let filters = host.filters(link, is_ingress).await?;
            if filters.iter().any(|filter| filter.handle == HANDLE && filter.name.contains(name)) {
                datapath::detach_filter(link, is_ingress, HANDLE)
                    .with_context(|| format!("cannot delete the filter {name} of {}", link.name))?;
                info!(link = link.name, filter = name, "deleted a filter of AWS's policy agent");
            }
        }
    }
    match fs::remove_dir_all(PINS) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {PINS}"))
        }
        _ => Ok(()),
    }
}
