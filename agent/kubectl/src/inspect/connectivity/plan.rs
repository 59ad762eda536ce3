//! Which probes to send.

use std::{collections::BTreeMap, net::SocketAddr};

use podlane_messages::probes::{Probe, ProbeSources, ProbeTarget};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Nodes,
    Service,
    Dns,
    Outside,
    OutsideSize,
}

impl Check {
    pub fn title(self) -> &'static str {
        match self {
            Self::Nodes => "Between nodes, small and full-size",
            Self::Service => "To a Service",
            Self::Dns => "To DNS",
            Self::Outside => "To the outside",
            Self::OutsideSize => "To the outside, full-size",
        }
    }
}

/// What is probed besides the nodes. Each has an address for each of its families.
pub struct Destinations {
    pub service: Vec<SocketAddr>,
    pub dns: Vec<SocketAddr>,
    pub outside: Option<SocketAddr>,
}

/// At most `count` items, evenly spread.
pub fn sample<T>(items: Vec<T>, count: usize) -> Vec<T> {
    let total = items.len();
    let is_chosen = |place: usize| total <= count || place * count % total < count;
    items.into_iter().enumerate().filter(|&(place, _)| is_chosen(place)).map(|it| it.1).collect()
}

/// Each source pings every source of the next node, which tries each ENI in both directions, and one
/// source of each further node.
pub fn probes(
    nodes: &BTreeMap<String, ProbeSources>,
    node: &str,
    to: &Destinations,
) -> Vec<(Check, Probe)> {
    let others = nodes.iter().cycle().skip_while(|(name, _)| *name != node).skip(1);
    let others: Vec<_> = others.take(nodes.len() - 1).map(|(_, other)| other).collect();
    let mut probes = Vec::new();
    let sources = nodes[node].sources.iter().map(|source| source.address);
    // Pods reach a family that they have no address of by their egress address.
    let needs_egress = |target: &ProbeTarget| {
        sources.clone().all(|from| from.is_ipv4() != target.address().is_ipv4())
    };
    for from in sources.clone() {
        let is_of_family =
            |(_, target): &(Check, ProbeTarget)| target.address().is_ipv4() == from.is_ipv4();
        let pings = others.iter().enumerate().flat_map(|(distance, other)| {
            let all = other.sources.iter().map(|it| (Check::Nodes, ProbeTarget::Ping(it.address)));
            all.filter(is_of_family).take(if distance == 0 { usize::MAX } else { 1 })
        });
        let outside = to.outside.iter().flat_map(|&it| {
            [
                (Check::Outside, ProbeTarget::Tcp(it)),
                (Check::OutsideSize, ProbeTarget::Ping(it.ip())),
            ]
        });
        let targets = pings
            .chain(to.service.iter().map(|&it| (Check::Service, ProbeTarget::Tcp(it))))
            .chain(to.dns.iter().map(|&it| (Check::Dns, ProbeTarget::Dns(it))))
            .chain(outside);
        probes.extend(
            targets
                .filter(|it| is_of_family(it) || needs_egress(&it.1))
                .map(|(check, target)| (check, Probe { from, target })),
        );
    }
    probes
}

#[cfg(test)]
mod tests {
    use podlane_messages::probes::ProbeSource;

    use super::*;

    #[test]
    fn a_sample_has_the_size_asked_for_and_is_spread() {
        assert_eq!(sample((0..10).collect(), 3), [0, 4, 7]);
        assert_eq!(sample((0..1000).collect::<Vec<_>>(), 12).len(), 12);
        assert_eq!(sample(vec![0, 1], 12), [0, 1]);
    }

    #[test]
    fn every_eni_of_the_next_node_is_pinged_and_one_of_each_other_node() {
        let node = |number: u8| {
            let source = |eni| ProbeSource {
                address: [10, 0, number, eni].into(),
                eni: String::new(),
                pod: None,
            };
            (
                number.to_string(),
                ProbeSources { sources: vec![source(1), source(2)], pods: 2, firewall_rule: None },
            )
        };
        let to = Destinations { service: Vec::new(), dns: Vec::new(), outside: None };
        let probes = probes(&[node(1), node(2), node(3)].into(), "3", &to);
        let targets: Vec<_> = probes.iter().map(|it| it.1.target.address().to_string()).collect();
        assert_eq!(targets, ["10.0.1.1", "10.0.1.2", "10.0.2.1"].repeat(2));
    }
}
