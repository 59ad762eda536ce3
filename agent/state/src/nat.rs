//! What netfilter does for pods' connections that cross the stack: SNAT, host ports, and telling the
//! routing rules which packets are to leave as the node's own.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;
use podlane_abi::{
    IpFamily, protocol,
    wide::{Backend, FrontendKey, Tuple},
};

use crate::{
    datapath::{Ranges, transport_number},
    firewall::NatHook,
    pod::Pods,
};

/// The link group of the veths of networks' pods. One rule covers them all, so that no ADD has to change the rules.
pub const NETWORK_LINK_GROUP: u32 = 0x706c_6e65;

/// All that podlane's nftables tables are made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NatRules {
    pub node: NodeNat,
    pub pods: PodNat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeNat {
    /// The veths in [`NETWORK_LINK_GROUP`] keep their pods' addresses.
    pub has_networks: bool,
    /// The address that translated connections take, for each family that the node carries.
    pub addresses: Vec<IpAddr>,
    pub ports: RangeInclusive<u16>,
    pub keeps_ports: bool,
    /// Whether pods reach each range through SNAT. The first that contains an address applies.
    pub ranges: Vec<(IpNet, bool)>,
    pub veth_prefix: String,
    /// The uplinks whose names begin with that prefix too.
    pub namesakes: Vec<String>,
    /// Where a chain of iptables may accept a connection, which podlane's markers then tell.
    pub accepting: BTreeSet<(IpFamily, NatHook)>,
    /// Some connections may rightly go without SNAT, and the programs must be told which.
    pub may_skip_snat: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNat {
    pub host_ports: BTreeMap<FrontendKey, Backend>,
    /// The veths whose names do not begin with the prefix.
    pub other_veths: Vec<String>,
    /// The veths of the pods with strict security groups, which keep their addresses.
    pub strict_veths: Vec<String>,
}

impl PodNat {
    pub fn of(pods: &Pods, veth_prefix: &str) -> Self {
        let mut nat = Self { host_ports: host_ports(pods), ..Self::default() };
        for (_, interface) in pods.interfaces() {
            let veth = &interface.veth;
            let links = veth.egress_link.iter().map(|egress| &egress.link).chain([&veth.link]);
            nat.other_veths.extend(links.filter(|name| !name.starts_with(veth_prefix)).cloned());
            if interface.carrier.branch().is_some_and(|branch| branch.is_strict) {
                nat.strict_veths.push(veth.link.clone());
            }
        }
        nat
    }
}

/// A port without an address is open in each family that its pod has an address of.
pub fn host_ports(pods: &Pods) -> BTreeMap<FrontendKey, Backend> {
    let mut entries = BTreeMap::new();
    for (_, interface) in pods.interfaces() {
        for port in &interface.veth.host_ports {
            for pod in interface.addresses.own() {
                let family = IpFamily::of(pod);
                let host = port.host_ip.unwrap_or(family.any());
                let key = FrontendKey::new(host, port.host_port, transport_number(port.protocol));
                entries.extend(family.has(host).then_some((key, Backend::new(pod, port.pod_port))));
            }
        }
    }
    entries
}

/// Orders the ranges from the narrowest to the widest, and leaves out those that only repeat what the
/// next wider one says.
pub fn snat_ranges(ranges: &Ranges) -> Vec<(IpNet, bool)> {
    let wider = |range: &IpNet| {
        std::iter::successors(range.supernet(), IpNet::supernet).find_map(|it| ranges.get(&it))
    };
    let mut list: Vec<_> = (ranges.iter())
        .filter(|(range, way)| wider(range).map_or(0, |wider| wider.snat) != way.snat)
        .map(|(&range, way)| (range, way.snat != 0))
        .collect();
    list.sort_by_key(|(range, _)| std::cmp::Reverse(range.prefix_len()));
    list
}

impl NodeNat {
    fn needs_snat(&self, destination: IpAddr) -> bool {
        self.ranges.iter().find(|(range, _)| range.contains(&destination)).is_some_and(|it| it.1)
    }
}

impl NatRules {
    /// Whether conntrack may hold a translation that these rules would not make, although `old` did.
    pub fn outdate_connections_of(&self, old: &Self) -> bool {
        (&self.node.addresses, &self.node.ranges) != (&old.node.addresses, &old.node.ranges)
            || self.pods.host_ports != old.pods.host_ports
    }

    /// Whether `old` has given a connection another translation than these rules would. Conntrack keeps
    /// that for as long as a UDP client goes on sending.
    pub fn outdate(&self, old: &Self, ip_protocol: u8, original: &Tuple, reply: &Tuple) -> bool {
        let has_lost_address = reply.dst != original.src
            && old.node.addresses.contains(&reply.dst)
            && !self.node.addresses.contains(&reply.dst);
        let host_port = |rules: &Self| {
            let at = |address| FrontendKey::new(address, original.dst_port, ip_protocol);
            let keys = [original.dst, IpFamily::of(original.dst).any()].map(at);
            keys.iter().find_map(|key| rules.pods.host_ports.get(key)).copied()
        };
        has_lost_address
            || (ip_protocol == protocol::UDP
                && (host_port(self) != host_port(old)
                    || self.node.needs_snat(reply.src) != old.node.needs_snat(reply.src)))
    }
}

#[cfg(test)]
mod tests {
    use podlane_abi::Range;

    use super::*;

    #[test]
    fn only_the_ranges_that_change_the_answer_are_listed_and_the_narrowest_first() {
        let ranges = [
            ("0.0.0.0/0", 1),
            ("10.0.0.0/8", 0),
            ("10.0.0.0/16", 0),
            ("10.9.0.0/16", 1),
            ("198.51.100.0/24", 1),
            ("::/0", 0),
        ];
        let ranges =
            ranges.map(|(range, snat)| (range.parse().unwrap(), Range { mtu: 1500, snat }));
        let expected = [("10.9.0.0/16", true), ("10.0.0.0/8", false), ("0.0.0.0/0", true)];
        assert_eq!(snat_ranges(&ranges.into()), expected.map(|it| (it.0.parse().unwrap(), it.1)));
    }
}
