//! The ports of their own node from which cluster-wide rules keep the local pods.
//!
//! The programs judge what a pod addresses to the node. But a connection that kube-proxy leads there meets no
//! program after its DNAT, so netfilter has to be told these verdicts too.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use podlane_abi::{IpFamily, protocol, service};

use crate::{
    budget::Meter,
    facts::Facts,
    labels::Labels,
    policy::{Action, Peer},
    program::Program,
    rule_set::RuleSet,
    tables::set_number,
};

/// Each item is a protocol that a Service can have, and some of its ports.
pub type DeniedPorts = Arc<[(u8, RangeInclusive<u16>)]>;

/// One of the node's addresses, and the labels of the Node that has it.
type OwnAddress = (IpAddr, Option<Labels>);

#[derive(Default)]
pub struct OwnNodeDenials {
    /// The generation and the addresses for which `by_set` holds.
    basis: (u32, Vec<OwnAddress>),
    by_set: BTreeMap<(IpFamily, u32), DeniedPorts>,
}

impl OwnNodeDenials {
    /// What is denied to each pod that is denied anything. `node` has one address of each family.
    pub fn by_pod(
        &mut self,
        program: &Program,
        node: &[IpAddr],
        facts: &Facts,
    ) -> BTreeMap<IpAddr, DeniedPorts> {
        let with_labels = |&address| (address, facts.node_at(address).map(|it| it.labels.clone()));
        let basis = (program.tables.generation, node.iter().map(with_labels).collect());
        if self.basis != basis {
            (self.basis, self.by_set) = (basis, BTreeMap::new());
            for own in &self.basis.1 {
                for (place, set) in program.sets.iter().enumerate() {
                    let key = (IpFamily::of(own.0), set_number(place));
                    self.by_set.extend(denied_ports(set, own).map(|ports| (key, ports)));
                }
            }
        }
        let denied = program.subjects().filter_map(|pod| {
            let ports = self.by_set.get(&(IpFamily::of(pod.address), pod.egress))?;
            Some((pod.address, Arc::clone(ports)))
        });
        denied.collect()
    }
}

/// `None` if there are none.
fn denied_ports(set: &RuleSet, (address, labels): &OwnAddress) -> Option<DeniedPorts> {
    let denials: BTreeSet<_> = set.cluster_wide_egress_denials().collect();
    denials.first()?;
    let matches = |&place: &usize| {
        let rule = &set.steps[place].rule;
        let is_node = |peer: &Peer| match peer {
            // While the labels are unknown, a selector denies and does not allow.
            Peer::Nodes(selector) => {
                labels.as_ref().map_or(rule.action == Action::Deny, |it| selector.matches(it))
            }
            other => other.is_block_with(address),
        };
        rule.peers.as_ref().is_none_or(|it| it.iter().any(is_node))
    };
    let places = (0..set.steps.len()).filter(matches).collect();
    let verdicts = set.verdicts(places, &[], &mut Meter::unlimited()).expect("it has no limit");
    let mut ports = Vec::new();
    for (services, _) in verdicts.iter().filter(|(_, ruling)| denials.contains(ruling)) {
        for number in [protocol::TCP, protocol::UDP, protocol::SCTP] {
            let zero = service(number, 0);
            let first = u16::try_from(services.start.saturating_sub(zero)).ok();
            let last = (services.end - 1).checked_sub(zero);
            let last = last.map(|port| u16::try_from(port).unwrap_or(u16::MAX));
            ports.extend(first.zip(last).map(|(first, last)| (number, first..=last)));
        }
    }
    (!ports.is_empty()).then(|| ports.into())
}
