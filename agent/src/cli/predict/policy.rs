//! What network policy would say of a packet, at the ends that are on this node and at the other.

use std::{collections::BTreeSet, net::SocketAddr};

use podlane_abi::{Holder, Ruling, service};
use podlane_messages::predictions::Step;
use podlane_policy::{Action, Direction};

use super::{super::output::joined, Arrival, Node, Origin, frontend::Translation};

const EGRESS: &str = "Egress policy";
const INGRESS: &str = "Ingress policy";

impl Node<'_> {
    /// Adds a step for each end that is a pod of this node. Returns false if one denies the packet.
    pub(super) fn permits(
        &self,
        arrival: &Arrival,
        server: SocketAddr,
        steps: &mut Vec<Step>,
    ) -> bool {
        let client = arrival.packet.source;
        let service = service(arrival.packet.protocol.number(), server.port());
        let mut ask =
            |topic, set: Option<u32>, peer, exemption: &dyn Fn(Ruling) -> Option<&'static str>| {
                let (text, passes) = match set.filter(|&set| set != 0) {
                    None => ("No policy restricts it".to_owned(), true),
                    Some(set) => {
                        let ruling = self.maps.ruling(set, peer, service);
                        exemption(ruling)
                            .map_or_else(|| self.describe(set, ruling), |it| (it.to_owned(), true))
                    }
                };
                steps.push(Step::new(topic, text));
                passes
            };
        let [from, to] = [client, server.ip()].map(|pod| self.maps.subject(pod));
        let to_node = |ruling| {
            (server.ip() == arrival.config.node && !self.maps.is_cluster_wide(ruling))
                .then_some("A pod may reach its node unless a cluster-wide rule denies that")
        };
        let from_node =
            |_| (arrival.origin == Origin::Node).then_some("A node may always reach its pods");
        (arrival.origin != Origin::Pod
            || ask(EGRESS, from.map(|it| it.egress), server.ip(), &to_node))
            && (!self.is_local_pod(server)
                || ask(INGRESS, to.map(|it| it.ingress), client, &from_node))
    }

    /// Adds a step if the rules of a pod on another node deny the packet here, and then returns false
    /// unless that is an audit. `is_hidden` says that the packet takes the node's address.
    pub(super) fn remote_end_permits(
        &self,
        arrival: &Arrival,
        translation: &Translation,
        is_hidden: bool,
        steps: &mut Vec<Step>,
    ) -> bool {
        let (client, server) = (arrival.packet.source, translation.server);
        let service = service(arrival.packet.protocol.number(), server.port());
        let is_translated = translation.step.is_some();
        let is_for_node = self.maps.local(server.ip()).is_some_and(|it| it.holder == Holder::NODE);
        let (topic, ruling) = match arrival.origin {
            // What kube-proxy leads to the node itself passes no program again.
            _ if is_for_node && translation.is_by_kube_proxy => return true,
            Origin::OtherHost if is_translated => {
                (EGRESS, self.maps.transit_ruling(client, server.ip(), service))
            }
            Origin::OtherHost if self.is_local_pod(server) => (
                EGRESS,
                self.maps.remote_rulings(Direction::Egress, client, server.ip(), service)[0],
            ),
            Origin::Pod if !is_hidden || is_translated => {
                let rulings =
                    self.maps.remote_rulings(Direction::Ingress, server.ip(), client, service);
                (INGRESS, rulings[usize::from(is_hidden)])
            }
            _ => return true,
        };
        if ruling == Ruling::ALLOW {
            return true;
        }
        let (text, passes) = self.describe_denial(ruling);
        steps.push(Step::new(topic, text));
        passes
    }

    fn is_local_pod(&self, server: SocketAddr) -> bool {
        self.maps.local(server.ip()).is_some_and(|local| local.is_pod())
    }

    /// The maps name the policy that denies. For a permission, they only say which policies apply.
    fn describe(&self, set: u32, ruling: Ruling) -> (String, bool) {
        if ruling == Ruling::ALLOW {
            let rules = self.listing.rules(set).filter(|rule| rule.action != Action::Deny);
            let policies: BTreeSet<_> = rules.map(|rule| &rule.policy).collect();
            return (format!("Allowed under {}", joined(policies)), true);
        }
        self.describe_denial(ruling)
    }

    fn describe_denial(&self, ruling: Ruling) -> (String, bool) {
        let cause = self.causes.name(ruling);
        if self.maps.policy.is_audit == 0 {
            (format!("Denied by {cause}"), false)
        } else {
            (format!("It would be denied by {cause}, but policy.mode is audit"), true)
        }
    }
}
