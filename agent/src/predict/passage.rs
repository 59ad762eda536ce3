//! Puts a packet's trip through the node into words.

use std::net::IpAddr;

use ipnet::Ipv4Net;
use podlane_abi::{DropReason, Holder, IpFamily};
use podlane_messages::predictions::{End, Packet, Passage, Step};

use super::{
    node::{NodeFacts, Sender},
    policy,
    trip::{Disposition, Translator, Trip},
};

/// The Service that a packet is for, if it is for any.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub name: &'a str,
    /// Among how many servers a trip's is one.
    pub backends: usize,
}

/// `steps` are those before the trip.
pub fn describe(
    node: &NodeFacts<'_>,
    trip: &Trip,
    service: Service<'_>,
    mut steps: Vec<Step>,
) -> Passage {
    let (client, server) = (trip.packet.source, trip.packet.destination.ip());
    let entered_by = (node.sender(client) == Sender::OtherHost).then(|| node.eni_of(server));
    steps.extend(translation(node, trip, service));
    let end = match trip.disposition {
        Disposition::Refused(reason) | Disposition::Dropped(reason) => {
            if reason == DropReason::POLICY_DENIED {
                steps.extend(policy::steps(node, trip));
            } else if service_obstacle(reason).is_none() {
                steps.push(Step::new("Path", obstacle(reason)));
            }
            if trip.disposition == Disposition::Refused(reason) {
                End::Refused
            } else {
                End::Dropped
            }
        }
        _ => {
            steps.extend(policy::steps(node, trip));
            steps.push(Step::new("Path", path(node, trip)));
            departure(node, trip, &mut steps)
        }
    };
    Passage { steps, entered_by, end }
}

fn translation(
    node: &NodeFacts<'_>,
    trip: &Trip,
    Service { name, backends }: Service<'_>,
) -> Option<Step> {
    let mut backend = node.names.end(trip.tuple.dst, trip.tuple.dst_port, 0);
    backend.name = backend.name.filter(|name| name == "node" || node.audience.owns(name));
    let proxy = match trip.translator? {
        Translator::HostPort => {
            return Some(Step::new("Host port", format!("It leads to {backend}")));
        }
        Translator::Podlane => "podlane",
        Translator::KubeProxy => "kube-proxy",
    };
    if let Disposition::Refused(reason) | Disposition::Dropped(reason) = trip.disposition
        && let Some(obstacle) = service_obstacle(reason)
    {
        return Some(Step::new("Service", format!("{name} {obstacle}")));
    }
    let among = if backends > 1 { format!(", one of {backends} backends") } else { String::new() };
    Some(Step::new("Service", format!("{proxy} leads {name} to {backend}{among}")))
}

fn service_obstacle(reason: DropReason) -> Option<&'static str> {
    Some(match reason {
        DropReason::SOURCE_NOT_ALLOWED => "has loadBalancerSourceRanges that leave the client out",
        DropReason::NO_ENDPOINTS => "has no ready endpoint",
        DropReason::NO_LOCAL_ENDPOINTS => {
            "has the traffic policy Local, and no endpoint on this node"
        }
        _ => return None,
    })
}

fn obstacle(reason: DropReason) -> String {
    let text = match reason {
        DropReason::NO_POD => "Neither the node nor a pod of it has the address",
        DropReason::NO_ROUTE => "The node's routes or routing rules stop it, or its replies",
        DropReason::OUTSIDE_BRANCH => {
            "Strict security groups or a network keep the pod from what it cannot reach through the VPC"
        }
        _ => {
            return format!("The programs drop it as {}; see `podlane drops --all`", reason.name());
        }
    };
    text.to_owned()
}

fn path(node: &NodeFacts<'_>, trip: &Trip) -> String {
    if trip.crosses_stack || trip.disposition == Disposition::Hairpin {
        format!("The kernel's stack, because {}", cause_of_stack(node, trip))
    } else {
        "The fast path, which skips the kernel's stack".to_owned()
    }
}

/// The programs do not say why they have left a packet to the stack, so this is the likeliest cause.
fn cause_of_stack(node: &NodeFacts<'_>, trip: &Trip) -> String {
    let ends = [trip.packet.source, trip.tuple.dst];
    let is_fast_path_off =
        node.maps.config(IpFamily::of(ends[0])).is_ok_and(|config| config.fast_path == 0);
    let asks_for_stack =
        |&end: &IpAddr| node.maps.local(end).is_some_and(|it| it.holder == Holder::STACK_POD);
    if ends.iter().any(|&end| node.is_own(end)) {
        "the node itself is one of its ends".to_owned()
    } else if is_fast_path_off {
        let rule = node.report.datapath.foreign_rule.as_ref();
        rule.map_or("datapath.fastPath is false".to_owned(), |rule| {
            format!("{rule}. That rule may stop it, which is not checked here")
        })
    } else if ends.iter().any(asks_for_stack) {
        "an annotation of the pod asks for that, or limits its bandwidth".to_owned()
    } else if trip.disposition == Disposition::Hairpin {
        "only the VPC can apply the security groups between its ends".to_owned()
    } else if let Some(listed) = ends.iter().find(|&&end| node.maps.is_stack_range(end)) {
        format!("{listed} is link-local, or in datapath.stackRanges")
    } else if trip.translator == Some(Translator::KubeProxy) {
        "kube-proxy translates it".to_owned()
    } else {
        "the node's own routes or kube-proxy may have a say in it".to_owned()
    }
}

/// Adds the last steps of a packet that nothing on the node stops.
fn departure(node: &NodeFacts<'_>, trip: &Trip, steps: &mut Vec<Step>) -> End {
    let (source, server) = (trip.tuple.src, trip.tuple.dst);
    if source != trip.packet.source {
        steps.push(Step::new("SNAT", format!("It takes the node's address, {source}")));
    }
    let packet = Packet { source, destination: trip.server(), ..trip.packet };
    match trip.disposition {
        Disposition::OutOfEni => {
            let (eni, mtu) =
                (node.eni_of(source), node.maps.path_mtu(server).min(node.report.datapath.pod_mtu));
            steps.push(Step::new("ENI", format!("It leaves by {eni}, with an MTU of {mtu}")));
            let is_exempt = is_aws_service(server, &node.report.instance.vpc_ranges);
            if is_exempt {
                steps.push(Step::new("Security groups", "AWS applies none to this address"));
            }
            End::Leaves { packet, eni: (!is_exempt).then_some(eni) }
        }
        Disposition::OutOfLink(index) => {
            let name = node.link(index).map_or(index.to_string(), |link| link.name.clone());
            steps.push(Step::new("Link", format!("The node's routes lead it out of {name}")));
            End::Leaves { packet, eni: None }
        }
        disposition => {
            let hairpin_enis = (disposition == Disposition::Hairpin)
                .then(|| [source, server].map(|it| node.eni_of(it)));
            End::Delivered { packet, hairpin_enis }
        }
    }
}

/// Whether an address is that of Amazon's DNS, of IMDS or of the time service.
fn is_aws_service(address: IpAddr, vpc: &[Ipv4Net]) -> bool {
    match address {
        IpAddr::V4(address) => {
            matches!(address.octets(), [169, 254, 169, 123 | 253 | 254])
                || vpc.iter().any(|range| range.network().to_bits() + 2 == address.to_bits())
        }
        IpAddr::V6(address) => {
            matches!(address.segments(), [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x123 | 0x253 | 0x254])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_dns_is_exempt_from_security_groups_and_its_neighbours_are_not() {
        let vpc = ["10.0.0.0/16".parse().unwrap()];
        let is_exempt = |address: &str| is_aws_service(address.parse().unwrap(), &vpc);
        assert_eq!(["10.0.0.2", "169.254.169.253", "fd00:ec2::253"].map(is_exempt), [true; 3]);
        assert_eq!(["10.0.0.4", "10.0.1.2", "169.254.20.10"].map(is_exempt), [false; 3]);
    }
}
