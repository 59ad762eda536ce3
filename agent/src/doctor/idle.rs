//! Connections that have been idle for longer than AWS remembers them. Their next packet is dropped, and they hang.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::{Config, State, protocol};
use podlane_ipam::{EniSummary, Exit};
use podlane_messages::output::joined;

use super::{Finding, ok, together, warn};
use crate::{
    clock,
    datapath::{FlowTable, NodeMaps},
    report::{NodeReport, PodReport},
    settings::EnforcingMode,
    vpc_routes::VpcRoutes,
};

const NAT_GATEWAY_SECONDS: u32 = 350;
/// No ENI can be set to forget a connection sooner.
const SHORTEST_TIMEOUT: u32 = 60;

/// One pod's end of a connection that crosses the VPC.
struct IdleEnd<'a> {
    pod: &'a PodReport,
    /// Absent for a branch ENI.
    eni: Option<&'a EniSummary>,
    peer: IpAddr,
    seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum IdleRisk {
    Hangs,
    MayHang,
}

pub(super) async fn examine(node: &NodeReport, routes: &VpcRoutes<'_>) -> Result<Finding> {
    let in_force = node.enis().map(|eni| match eni.tcp_timeout {
        Some(seconds) => format!("{} after {seconds} s", eni.id),
        None => format!("{} after a time that EC2 has not told", eni.id),
    });
    let in_force = format!(
        "an idle TCP connection is forgotten by {}, and by a NAT gateway after {NAT_GATEWAY_SECONDS} s",
        joined(in_force)
    );
    let (vpc, mut found) = (node.instance.all_vpc_ranges(), BTreeMap::<_, BTreeMap<_, u32>>::new());
    for IdleEnd { pod, eni, peer, seconds } in idle_ends(node)? {
        let may_cross_nat =
            seconds > NAT_GATEWAY_SECONDS && !vpc.iter().any(|it| it.contains(&peer));
        let crosses_nat = match eni {
            _ if !may_cross_nat => Some(false),
            Some(eni) => routes
                .exit(&eni.subnet_id, peer)
                .await
                .ok()
                .map(|it| matches!(it, Exit::Nat { .. })),
            None => None,
        };
        let timeout =
            eni.map_or(node.instance.features.and_then(|it| it.tcp_timeout), |it| it.tcp_timeout);
        if let Some(risk) = risk(seconds, timeout, crosses_nat) {
            let longest = found.entry(risk).or_default().entry(&pod.pod).or_default();
            *longest = seconds.max(*longest);
        }
    }
    let findings = found.into_iter().map(|(risk, pods)| {
        let pods = joined(pods.iter().map(|(pod, seconds)| format!("{pod} ({seconds} s)")));
        warn(match risk {
            IdleRisk::Hangs => format!("These pods have connections that have been idle for longer, and will hang: {pods}; send keep-alives, or raise pool.connectionTracking.tcpSeconds"),
            IdleRisk::MayHang => format!("These pods have idle connections whose ENI's timeout or whose routes are not known, and which may hang: {pods}"),
        })
    });
    Ok(together([ok(in_force)].into_iter().chain(findings), ""))
}

/// `None` for a connection that is safe. Of the arguments, it stands for what is not known.
fn risk(idle: u32, eni_timeout: Option<i32>, crosses_nat: Option<bool>) -> Option<IdleRisk> {
    let is_past_eni = eni_timeout.map(|seconds| i64::from(idle) > i64::from(seconds));
    let is_past_nat = if idle > NAT_GATEWAY_SECONDS { crosses_nat } else { Some(false) };
    match (is_past_eni, is_past_nat) {
        (Some(true), _) | (_, Some(true)) => Some(IdleRisk::Hangs),
        (Some(false), Some(false)) => None,
        _ => Some(IdleRisk::MayHang),
    }
}

/// Those that have been idle for longer than the shortest timeout.
fn idle_ends(node: &NodeReport) -> Result<Vec<IdleEnd<'_>>> {
    let (maps, now) = (NodeMaps::open()?, clock::second());
    let timeouts = maps.config().timeouts;
    let by_address: BTreeMap<_, _> =
        node.pods.iter().flat_map(|pod| pod.all_addresses().map(move |it| (it, pod))).collect();
    // With unacknowledged data, a connection has a short time to live, and is not idle.
    let open = FlowTable::connections(|key, flow| {
        key.protocol == protocol::TCP
            && flow.state == State::ESTABLISHED
            && flow.expires > now + timeouts[Config::UNACKNOWLEDGED]
    })?;
    let mut ends = Vec::new();
    for (key, flow) in open {
        let seconds =
            (now + timeouts[usize::from(State::ESTABLISHED.0)]).saturating_sub(flow.expires);
        let (client, server) = (key.tuple.src, flow.tuple.dst);
        for (own, peer) in [(client, server), (server, client)] {
            let Some(&pod) = by_address.get(&own).filter(|_| seconds > SHORTEST_TIMEOUT) else {
                continue;
            };
            if !maps.locals().contains_key(&peer)
                || meet_in_vpc(pod, by_address.get(&peer).copied())
            {
                let translated = node.enis().find(|eni| flow.tuple.src == eni.address);
                ends.push(IdleEnd { pod, eni: translated.or(node.eni_of(pod)), peer, seconds });
            }
        }
    }
    Ok(ends)
}

/// Whether a pod's packets for another pod of its node, or for the node itself, go out to the VPC and back.
fn meet_in_vpc(pod: &PodReport, other: Option<&PodReport>) -> bool {
    let is_strict =
        |pod: &PodReport| pod.branch.as_ref().is_some_and(|it| it.mode == EnforcingMode::Strict);
    let changes_eni =
        |other: &PodReport| other.eni != pod.eni && pod.network.or(other.network).is_some();
    is_strict(pod) || other.is_some_and(|other| is_strict(other) || changes_eni(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_safe_only_if_every_timeout_on_its_way_is_known_to_be_longer() {
        for (idle, eni, crosses_nat, expected) in [
            (350, Some(432_000), None, None),
            (351, Some(432_000), Some(false), None),
            (351, Some(432_000), Some(true), Some(IdleRisk::Hangs)),
            (351, Some(432_000), None, Some(IdleRisk::MayHang)),
            (61, Some(60), Some(false), Some(IdleRisk::Hangs)),
            (61, None, Some(false), Some(IdleRisk::MayHang)),
            (351, None, Some(true), Some(IdleRisk::Hangs)),
        ] {
            assert_eq!(
                risk(idle, eni, crosses_nat),
                expected,
                "{idle} s, {eni:?}, {crosses_nat:?}"
            );
        }
    }
}
