//! Puts into words what network policy has said of a packet, at the ends that are on this node.

use std::{collections::BTreeSet, net::IpAddr};

use podlane_abi::DenialCause;
use podlane_messages::predictions::Step;
use podlane_policy::{Action, Direction};

use super::{
    node::{NodeFacts, Sender},
    trip::Trip,
};
use crate::hosts;

/// A step for each end that is a pod of this node, and for the other end if its rules deny the packet.
pub fn steps(node: &NodeFacts<'_>, trip: &Trip) -> Vec<Step> {
    let (client, server) = (trip.packet.source, trip.tuple.dst);
    let denying_end = trip.denial.map(|(denial, _)| (node.causes.direction(denial.ruling), denial));
    if let Some((None, denial)) = denying_end {
        return vec![Step::new("Network policy", describe_denial(node, trip, denial))];
    }
    let ends = [
        (Direction::Egress, "Egress policy", client, server),
        (Direction::Ingress, "Ingress policy", server, client),
    ];
    let mut steps = Vec::new();
    for (direction, topic, end, peer) in ends {
        if let Some((_, denial)) = denying_end.filter(|it| it.0 == Some(direction)) {
            steps.push(Step::new(topic, describe_denial(node, trip, denial)));
            if direction == Direction::Egress
                && denial.is_audit != 0
                && node.sender(server) == Sender::LocalPod
            {
                steps.push(Step::new("Ingress policy", "It is not judged after that denial"));
            }
            break;
        }
        if node.sender(end) != Sender::LocalPod {
            continue;
        }
        let text = match (direction, node.maps.rule_set(end, direction), node.is_own(peer)) {
            (_, 0, _) => "No policy restricts it".to_owned(),
            (Direction::Ingress, _, true) => "A node may always reach its pods".to_owned(),
            (Direction::Egress, _, true) if node.maps.is_primary_address(peer) => {
                "A pod may reach its node unless a cluster-wide rule denies that".to_owned()
            }
            (_, set, _) => describe_permission(node, set, end),
        };
        steps.push(Step::new(topic, text));
    }
    steps
}

/// The programs name the policy that denies. For a permission, the maps only say which policies apply.
fn describe_permission(node: &NodeFacts<'_>, set: u32, end: IpAddr) -> String {
    let rules = node.listing.rules(set).filter(|rule| rule.action != Action::Deny);
    let policies: BTreeSet<_> = rules.map(|rule| rule.policy.as_str()).collect();
    format!(
        "Allowed under {}",
        node.audience.policies(&Vec::from_iter(policies).join(", "), node.is_audiences(end))
    )
}

fn describe_denial(node: &NodeFacts<'_>, trip: &Trip, denial: DenialCause) -> String {
    let (client, cause) = (trip.packet.source, node.causes.name(denial.ruling));
    let is_clients = node.causes.direction(denial.ruling) == Some(Direction::Egress);
    let cause = node
        .audience
        .policies(&cause, node.is_audiences(if is_clients { client } else { trip.tuple.dst }));
    let verdict = match (denial.is_audit, node.maps.audits_all()) {
        (0, _) => format!("Denied by {cause}"),
        (_, true) => format!("It would be denied by {cause}, but policy.mode is audit"),
        (_, false) => {
            format!("It would be denied by {cause}, if the audited policies were enforced")
        }
    };
    let finding = trip
        .denial
        .filter(|_| node.is_audiences(client))
        .and_then(|(_, finding)| hosts::describe(finding, trip.lookup_expiry));
    finding.map_or(verdict.clone(), |finding| format!("{verdict}: {finding}"))
}
