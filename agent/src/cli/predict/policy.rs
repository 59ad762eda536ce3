//! What network policy would say of a packet, at the ends that are on this node.

use std::{collections::BTreeSet, net::SocketAddr};

use kubectl_podlane::survey::predictions::Step;
use podlane_abi::Ruling;
use podlane_policy::Action;

use super::{super::output::joined, Arrival, Node, Origin};
use crate::policy::Causes;

impl Node<'_> {
    /// Adds a step for each end that is a pod of this node. Returns false if one denies the packet.
    pub(super) fn permits(
        &self,
        arrival: &Arrival,
        server: SocketAddr,
        steps: &mut Vec<Step>,
    ) -> bool {
        let (client, protocol) = (arrival.packet.source, arrival.packet.protocol.number());
        let mut ask = |topic, set: Option<u32>, peer, exemption: Option<&str>| {
            let (text, passes) = match (set.filter(|&set| set != 0), exemption) {
                (None, _) => ("No policy restricts it".to_owned(), true),
                (_, Some(exemption)) => (exemption.to_owned(), true),
                (Some(set), None) => {
                    self.describe(set, self.maps.ruling(set, peer, protocol, server.port()))
                }
            };
            steps.push(Step::new(topic, text));
            passes
        };
        let is_for_pod = self.maps.local(server.ip()).is_some_and(|local| local.is_pod());
        let [from, to] = [client, server.ip()].map(|pod| self.maps.subject(pod));
        let to_node =
            (server.ip() == arrival.config.node).then_some("A pod may always reach its node");
        let from_node =
            (arrival.origin == Origin::Node).then_some("A node may always reach its pods");
        (arrival.origin != Origin::Pod
            || ask("Egress policy", from.map(|it| it.egress), server.ip(), to_node))
            && (!is_for_pod || ask("Ingress policy", to.map(|it| it.ingress), client, from_node))
    }

    /// The maps name the policy that denies. For a permission, they only say which policies apply.
    fn describe(&self, set: u32, ruling: Ruling) -> (String, bool) {
        if ruling == Ruling::ALLOW {
            let rules = self.listing.rules(set).filter(|rule| rule.action != Action::Deny);
            let policies: BTreeSet<_> = rules.map(|rule| &rule.policy).collect();
            return (format!("Allowed under {}", joined(policies)), true);
        }
        let cause = Causes::of(&self.listing).name(ruling);
        if self.maps.policy.is_audit == 0 {
            (format!("Denied by {cause}"), false)
        } else {
            (format!("It would be denied by {cause}, but policy.mode is audit"), true)
        }
    }
}
