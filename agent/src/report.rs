//! The agent's report, whose types the kubectl plugin shares, and the parts that are derived from
//! the agent's own types.

use podlane_ipam::{Millis, Network};
pub use podlane_messages::report::{
    AgentState, BranchReport, CardReport, DatapathReport, NetworkReport, NodeReport, PodReport,
    ProfileReport, Report,
};

use crate::{
    cluster::{MaxPods, View},
    pod::Branch,
    settings::EnforcingMode,
    state::Inventory,
};

/// A row for each interface, in the order of their addresses.
pub fn list_pods(inventory: &Inventory, view: &View, now: Millis) -> Vec<PodReport> {
    let branch = |branch: &Branch| BranchReport {
        vlan: branch.vlan,
        mac: branch.mac,
        mode: if branch.is_strict { EnforcingMode::Strict } else { EnforcingMode::Standard },
        security_groups: branch
            .eni
            .as_ref()
            .and_then(|eni| inventory.trunking.groups.get(eni))
            .cloned()
            .unwrap_or_default(),
    };
    let rows = inventory.pods().interfaces().map(|(pod, interface)| PodReport {
        pod: pod.to_string(),
        workload: pod.name.as_ref().and_then(|name| view.pod(name)?.workload.clone()),
        address: interface.addresses.first,
        addresses: interface.addresses.own().collect(),
        egress_address: interface.addresses.egress(),
        eni: inventory.eni_id(interface).cloned(),
        branch: interface.carrier.branch().map(branch),
        network: interface.carrier.network(),
        placement: pod
            .name
            .as_ref()
            .map(|name| inventory.placement(name, interface, view))
            .unwrap_or_default(),
        network_card: interface.carrier.card(),
        link: interface.veth.link.clone(),
        container_id: interface.key.container_id.clone(),
        ifname: interface.key.interface.clone(),
        host_ports: interface.veth.host_ports.clone(),
        shaped: interface.veth.shaped,
        inherited: interface.is_inherited(),
        age_seconds: now.saturating_sub(interface.since) / 1000,
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| row.address);
    rows
}

/// The networks of the settings, and those that have left them but still have pods.
pub fn list_networks(
    inventory: &Inventory,
    defined: &[Network],
    now: Millis,
) -> Vec<NetworkReport> {
    let mut pools = inventory.network_summaries(now);
    let current = defined.iter().map(|it| NetworkReport {
        name: it.name,
        subnets: Some(it.subnets.clone()),
        pool: pools.remove(&it.name),
    });
    let mut all: Vec<_> = current.collect();
    all.extend(pools.into_iter().map(|(name, pool)| NetworkReport {
        name,
        subnets: None,
        pool: Some(pool),
    }));
    all
}

pub fn max_pods(node: &NodeReport) -> MaxPods<'_> {
    MaxPods {
        kubelet: node.kubelet_max_pods,
        addresses: node.pool.room.capacity,
        host_network: node.host_network_pods,
        profile: node.profile.max_pods.map(|pods| (node.profile.name.as_str(), pods)),
    }
}
