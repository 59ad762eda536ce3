//! Connections that have been idle for longer than AWS remembers them. Their next packet is dropped, and they hang.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::{Config, State, protocol};
use podlane_ipam::{EniSummary, Exit};
use podlane_messages::output::joined;

use super::{Finding, ok, warn};
use crate::{
    clock,
    datapath::{FlowTable, NodeMaps},
    report::NodeReport,
    store,
};

const NAT_GATEWAY_SECONDS: i32 = 350;

pub(super) fn examine(node: &NodeReport) -> Result<Finding> {
    let in_force = node.enis().map(|eni| match eni.tcp_timeout {
        Some(seconds) => format!("{} after {seconds} s", eni.id),
        None => format!("{} after a time that EC2 has not told", eni.id),
    });
    let in_force = format!("an idle TCP connection is forgotten by {}", joined(in_force));
    let pods = pods_past_timeout(node)?;
    if pods.is_empty() {
        return Ok(ok(in_force));
    }
    let pods = pods.iter().map(|(pod, seconds)| format!("{pod} ({seconds} s)"));
    Ok(warn(format!(
        "{in_force}, and by a NAT gateway after {NAT_GATEWAY_SECONDS} s. These pods have connections that have been idle for longer, and will hang: {}; \
         send keep-alives, or raise pool.connectionTracking.tcpSeconds",
        joined(pods)
    )))
}

/// Each such pod, with the longest time for which one of its connections has been idle.
fn pods_past_timeout(node: &NodeReport) -> Result<BTreeMap<&str, u32>> {
    let (maps, topology, now) = (NodeMaps::open()?, store::read_topology()?, clock::second());
    let (timeouts, vpc) = (maps.config().timeouts, node.instance.all_vpc_ranges());
    let timeout_towards = |eni: &EniSummary, peer: IpAddr| {
        let is_outside = !vpc.iter().any(|range| range.contains(&peer));
        let crosses_nat = is_outside
            && matches!(topology.exit(eni.subnet_id.as_str(), peer), Some(Exit::Nat { .. }));
        eni.tcp_timeout.into_iter().chain(crosses_nat.then_some(NAT_GATEWAY_SECONDS)).min()
    };
    let by_address: BTreeMap<_, _> =
        node.pods.iter().flat_map(|pod| pod.all_addresses().map(move |it| (it, pod))).collect();
    // With unacknowledged data, a connection has a short time to live, and is not idle.
    let open = FlowTable::connections(|key, flow| {
        key.protocol == protocol::TCP
            && flow.state == State::ESTABLISHED
            && flow.expires > now + timeouts[Config::UNACKNOWLEDGED]
    })?;
    let mut found = BTreeMap::new();
    for (key, flow) in open {
        let idle = (now + timeouts[usize::from(State::ESTABLISHED.0)]).saturating_sub(flow.expires);
        let (client, server) = (key.tuple.src, flow.tuple.dst);
        let ends = [(client, server), (server, client)]
            .into_iter()
            .filter(|(_, peer)| !maps.locals().contains_key(peer));
        for (pod, peer) in ends.filter_map(|(own, peer)| Some((*by_address.get(&own)?, peer))) {
            let translated = node.enis().find(|eni| flow.tuple.src == eni.address);
            let timeout =
                translated.or(node.eni_of(pod)).and_then(|eni| timeout_towards(eni, peer));
            if timeout.is_some_and(|seconds| i64::from(idle) > i64::from(seconds)) {
                let longest = found.entry(pod.pod.as_str()).or_default();
                *longest = idle.max(*longest);
            }
        }
    }
    Ok(found)
}
