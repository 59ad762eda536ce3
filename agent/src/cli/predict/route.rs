//! The way that a packet would take once its server is known, and the address that it would get.

use std::net::IpAddr;

use ipnet::Ipv4Net;
use podlane_abi::{Holder, NO_ENI};
use podlane_messages::predictions::{End, Packet, Step};

use super::{Arrival, Node, Origin, frontend::Translation};
use crate::{report::PodReport, settings::EnforcingMode};

impl Node<'_> {
    pub(super) fn route(
        &self,
        arrival: &Arrival,
        translation: &Translation,
        steps: &mut Vec<Step>,
    ) -> End {
        let (client, server) = (arrival.packet.source, translation.server);
        let local = self.maps.local(server.ip());
        let holder = local.map_or(Holder::VACANT, |local| local.holder);
        let is_stray = arrival.origin == Origin::OtherHost && translation.step.is_none();
        if local.is_some_and(|local| local.is_unused()) || (is_stray && holder == Holder::VACANT) {
            steps.push(Step::new("Path", "Neither the node nor a pod of it has the address"));
            return if local.is_some() { End::Refused } else { End::Dropped };
        }
        let is_from_strict = self.is_strict(client);
        if is_from_strict && local.is_some_and(|it| it.holder == Holder::NODE && it.eni == NO_ENI) {
            let text =
                "Strict security groups keep the pod from the node's addresses outside the VPC";
            steps.push(Step::new("Path", text));
            return End::Dropped;
        }
        let range = self.maps.range(server.ip());
        let leaves = holder == Holder::VACANT;
        let is_egress = self.report.pods.iter().any(|pod| pod.egress_address == Some(client));
        let has_snat = leaves && arrival.origin == Origin::Pod && (range.snat != 0 || is_egress);
        let enters_strict =
            arrival.origin == Origin::OtherHost && !is_stray && self.is_strict(server.ip());
        let is_hidden = (has_snat || translation.masquerades || enters_strict)
            && holder != Holder::NODE
            && !is_from_strict;
        if !self.permits(arrival, server, steps)
            || !self.remote_end_permits(arrival, translation, is_hidden, steps)
        {
            return End::Dropped;
        }
        steps.push(Step::new("Path", self.path(arrival, translation, holder)));

        let source = if is_hidden { arrival.config.node } else { client };
        if source != client {
            steps.push(Step::new("SNAT", format!("It takes the node's address, {source}")));
        }
        let packet = Packet { source, destination: server, ..arrival.packet };
        if leaves {
            let (eni, mtu) = (self.eni_of(source), range.mtu.min(self.report.datapath.pod_mtu));
            steps.push(Step::new("ENI", format!("It leaves by {eni}, with an MTU of {mtu}")));
            let is_exempt = is_aws_service(server.ip(), &self.report.instance.vpc_ranges);
            if is_exempt {
                steps.push(Step::new("Security groups", "AWS applies none to this address"));
            }
            return End::Leaves { packet, eni: (!is_exempt).then_some(eni) };
        }
        let has_detour =
            !is_stray && (is_from_strict || self.is_strict(server.ip())) && client != server.ip();
        End::Delivered {
            packet,
            detour: has_detour.then(|| [source, server.ip()].map(|it| self.eni_of(it))),
        }
    }

    fn path(&self, arrival: &Arrival, translation: &Translation, holder: Holder) -> String {
        let cause = if arrival.origin == Origin::Node || holder == Holder::NODE {
            Some("the node itself is one of its ends".to_owned())
        } else {
            let by_kube_proxy =
                translation.is_by_kube_proxy.then(|| "kube-proxy translates it".to_owned());
            self.obstacle_to_fast_path(arrival, translation.server.ip()).or(by_kube_proxy)
        };
        cause.map_or("The fast path, which skips the kernel's stack".to_owned(), |cause| {
            format!("The kernel's stack, because {cause}")
        })
    }

    pub(super) fn obstacle_to_fast_path(
        &self,
        arrival: &Arrival,
        server: IpAddr,
    ) -> Option<String> {
        let ends = [arrival.packet.source, server];
        let takes_stack =
            |end: &IpAddr| self.maps.local(*end).is_some_and(|it| it.holder == Holder::STACK_POD);
        let is_within_node = ends.iter().all(|&end| self.pod(end).is_some());
        if arrival.config.fast_path == 0 {
            let rule = self.report.datapath.foreign_rule.as_ref();
            Some(rule.map_or("datapath.fastPath is false".to_owned(), |rule| {
                format!("{rule}. That rule may stop it, which is not checked here")
            }))
        } else if ends.iter().any(takes_stack) {
            Some("an annotation of the pod asks for that, or limits its bandwidth".to_owned())
        } else if is_within_node && ends.iter().any(|&end| self.is_strict(end)) {
            Some("strict security groups send it through the VPC".to_owned())
        } else {
            let listed = ends.iter().find(|&&end| self.maps.is_stack_range(end))?;
            Some(format!("{listed} is link-local, or in datapath.stackRanges"))
        }
    }

    pub(super) fn pod(&self, address: IpAddr) -> Option<&PodReport> {
        self.report.pods.iter().find(|pod| pod.addresses.contains(&address))
    }

    fn is_strict(&self, address: IpAddr) -> bool {
        let branch = self.pod(address).and_then(|pod| pod.branch.as_ref());
        branch.is_some_and(|branch| branch.mode == EnforcingMode::Strict)
    }

    /// The ENI that has an address. A pod's IPv6 address is on the primary ENI, unless it has a branch.
    pub(super) fn eni_of(&self, address: IpAddr) -> String {
        let pod = self.pod(address).filter(|pod| address.is_ipv4() || pod.branch.is_some());
        let own =
            || self.report.pool.enis.iter().find(|eni| address == eni.address).map(|eni| &eni.id);
        let eni = pod.and_then(|pod| pod.eni.as_ref()).or_else(own);
        eni.unwrap_or(&self.report.instance.primary.id).to_string()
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
