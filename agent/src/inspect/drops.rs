//! What the programs have refused, and what to do about it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use anyhow::Result;
use podlane_abi::{DenialCause, DropReason};
use podlane_messages::drops::DropRow;

use crate::{
    datapath::{Counters, Denials, pod_drops},
    policy::Causes,
};

/// Packets by the name of their reason, and connections by the cause of their denial.
type Counts = (BTreeMap<&'static str, u64>, BTreeMap<DenialCause, u64>);

fn advice(reason: DropReason) -> Option<&'static str> {
    Some(match reason {
        DropReason::MALFORMED => {
            "A header was cut short or invalid. Find the sender with `podlane trace --drops`."
        }
        DropReason::NOT_IPV4 => {
            "A pod sent or was sent IPv6 on a node without it, or sent a protocol that is not IP. A few from each new pod are normal."
        }
        DropReason::SPOOFED_SOURCE => {
            "A pod sent from an address that is not its own. Find it with `podlane trace --drops`."
        }
        DropReason::TTL_EXPIRED => {
            "Normal for traceroute, and for pods that IMDSv2's hop limit keeps out. Otherwise look for a loop."
        }
        DropReason::TOO_BIG => {
            "Larger than the path MTU, so the sender was told to send less. See mtu.paths."
        }
        DropReason::TABLE_FULL => {
            "A client had used up its share of the flow table. See `podlane status`, or raise datapath.maxFlows."
        }
        DropReason::OUT_OF_MEMORY => {
            "The kernel had no memory for the flow table. Raise the limit on the agent's memory; see `podlane doctor`."
        }
        DropReason::NO_FREE_PORT => {
            "Too many connections to one address and port. Widen snat.portRange, or exclude that destination."
        }
        DropReason::NO_FLOW => "A late packet of a connection that has ended. A few are normal.",
        DropReason::UNTRANSLATABLE => {
            "Netfilter has not given a pod's packet the node's address. Check that nothing flushes the nftables table podlane."
        }
        DropReason::FRAGMENT_ORDER => {
            "Fragments of a NAT connection came before their first, and could not be held. Send smaller datagrams."
        }
        DropReason::POD_GONE => "The pod has gone. A few after each deletion are normal.",
        DropReason::ENI_GONE => {
            "The ENI of the pod's address is not on the node. Run `podlane doctor`."
        }
        DropReason::NO_ENDPOINTS => {
            "A Service has no ready endpoint. Look at its selector and its pods."
        }
        DropReason::NO_LOCAL_ENDPOINTS => {
            "A Service's traffic policy is Local, and it has no endpoint on this node."
        }
        DropReason::SOURCE_NOT_ALLOWED => {
            "The client is outside the Service's loadBalancerSourceRanges."
        }
        DropReason::REWRITE_FAILED => {
            "The kernel could not change a packet. See whether the node is short of memory."
        }
        DropReason::NOT_CONFIGURED => {
            "The programs ran before the agent had filled their maps. Run `podlane doctor`."
        }
        DropReason::NO_POD => {
            "No pod has the address, so the client was told that it is unreachable."
        }
        DropReason::NO_ROUTE => {
            "The node's routes refuse a translated connection. See `ip route get`."
        }
        DropReason::POLICY_DENIED => {
            "Network policy does not allow the connection. See `podlane flows` and `podlane policies`."
        }
        DropReason::UNKNOWN_BRANCH => {
            "A frame on the trunk ENI was for no pod that has its VLAN id. A few follow each deleted pod."
        }
        DropReason::OUTSIDE_BRANCH => {
            "A pod with strict security groups called what the VPC cannot reach, such as node-local DNS. Set podSecurityGroups.mode to standard."
        }
        DropReason::ROUTER_MESSAGE => {
            "A pod sent a router advertisement or a redirect. Find it with `podlane trace --drops`."
        }
        _ => return None,
    })
}

/// The programs count denials by policy alone, so those of some pods are known only while they are recent.
fn count_among(addresses: &BTreeSet<IpAddr>) -> Result<Counts> {
    let (mut packets, mut connections) = Counts::default();
    for drops in pod_drops()?.into_iter().filter(|it| addresses.contains(&it.address)) {
        *packets.entry(drops.reason.name()).or_default() += drops.packets;
    }
    for denial in Denials::open()?.recent()?.into_values() {
        if [denial.connection.src, denial.connection.dst].iter().any(|end| addresses.contains(end))
        {
            *connections.entry(denial.cause).or_default() += 1;
        }
    }
    Ok((packets, connections))
}

/// A row for every reason, about the pods with these addresses or else about the whole node.
pub fn count(among: Option<&BTreeSet<IpAddr>>) -> Result<Vec<DropRow>> {
    let (packets, connections) = match among {
        Some(addresses) => count_among(addresses)?,
        None => (Counters::drops()?, Denials::open()?.counts()?),
    };
    let mut denials = Causes::read()?.by_policy(&connections);
    denials.retain(|count| count.denied + count.audited > 0);
    let row = |&reason: &DropReason| DropRow {
        reason: reason.name().into(),
        packets: packets.get(reason.name()).copied().unwrap_or(0),
        advice: advice(reason).unwrap_or_default().into(),
        policies: if reason == DropReason::POLICY_DENIED {
            mem::take(&mut denials)
        } else {
            Vec::new()
        },
    };
    let mut rows: Vec<_> = DropReason::ALL.iter().map(row).collect();
    rows.sort_by_key(|row| Reverse(row.packets));
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_advice() {
        for &reason in DropReason::ALL {
            assert!(advice(reason).is_some(), "{}", reason.name());
        }
    }
}
