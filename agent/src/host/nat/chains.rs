//! The chains of podlane's nftables table for one IP family.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use netlink_packet_netfilter::nftables::InetHookNumber;
use podlane_abi::{IpFamily, NODE_ROUTE_BIT, TRANSLATED_MARK, UNREACHABLE_MARK, protocol};
use podlane_state::{
    firewall::NatHook,
    nat::{NETWORK_LINK_GROUP, NatRules},
    pod::egress_range,
};

use super::expressions::{
    LinkName, Part, Rule, accept, add_mark, clear_mark, comes_from, comes_from_group,
    connection_mark_has, connection_mark_lacks, destination_in, destination_port_is, dnat, go_to,
    goes_to, has_had_dnat, is_answered_at, is_for_node, is_reply, is_untracked,
    leaves_by_another_link, loopback, mark_has, mark_is, protocol_is, rule, snat, source_in,
    source_port_above,
};
use crate::host::nftables::{BaseChain, NewChain};

const HOST_PORTS: &str = "host-ports";
const POD_ROUTE: &str = "pod-route";
const NODE_ROUTE: &str = "node-route";
const POD_SOURCE: &str = "pod-source";
const NODE_SOURCE: &str = "node-source";
const POD_EXEMPTIONS: &str = "pod-exemptions";

const KUBE_PROXY_MASQUERADE_BIT: u32 = 0x4000;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// `node` is the address that the family's translated connections take. With `defers_snat`, pods'
/// connections leave netfilter untranslated.
pub fn chains(rules: &NatRules, node: IpAddr, defers_snat: bool) -> Vec<NewChain> {
    let table = Table { rules, node, family: IpFamily::of(node) };
    let chain = NewChain::regular;
    // Each comes just after the owner's chains of its kind.
    let base = |name: &str, kind, hook, priority: i32, rules| NewChain {
        name: name.into(),
        base: Some(BaseChain { kind, hook, priority: priority + 1 }),
        rules,
    };
    let (before, after) = (libc::NF_IP_PRI_NAT_DST, libc::NF_IP_PRI_NAT_SRC);
    let mut chains = vec![
        base(
            "postrouting",
            "nat",
            InetHookNumber::PostRouting,
            after,
            table.postrouting(defers_snat),
        ),
        chain(POD_SOURCE, table.pod_source()),
        chain(NODE_SOURCE, table.node_source()),
        base("route", "filter", InetHookNumber::PreRouting, before, table.route()),
        chain(POD_ROUTE, table.pod_route()),
        chain(NODE_ROUTE, vec![add_mark(NODE_ROUTE_BIT)]),
    ];
    if rules.node.may_skip_snat {
        let for_pods = table.for_pods(POD_EXEMPTIONS);
        chains.extend([
            base("exemptions", "filter", InetHookNumber::PostRouting, after + 1, for_pods),
            chain(POD_EXEMPTIONS, table.pod_exemptions()),
        ]);
    }
    let host_ports = table.host_ports();
    if !host_ports.is_empty() {
        chains.extend([
            base("prerouting", "nat", InetHookNumber::PreRouting, before, table.prerouting()),
            base("output", "nat", InetHookNumber::LocalOut, before, table.output()),
            chain(HOST_PORTS, host_ports),
        ]);
    }
    chains
}

struct Table<'a> {
    rules: &'a NatRules,
    node: IpAddr,
    family: IpFamily,
}

impl Table<'_> {
    /// Under `route_localnet`, a neighbour could otherwise reach a port that is open on loopback alone.
    fn prerouting(&self) -> Vec<Rule> {
        vec![
            rule([destination_in(loopback(self.family)), accept()]),
            rule([is_for_node(), self.is_not_exempt(NatHook::Prerouting), go_to(HOST_PORTS)]),
        ]
    }

    /// The kernel routes a loopback source to no pod, so the program on `lo` serves those clients.
    fn output(&self) -> Vec<Rule> {
        let mut rules = vec![rule([source_in(loopback(self.family)), accept()])];
        if self.family == IpFamily::V6 {
            rules.push(rule([destination_in(loopback(self.family)), accept()]));
        }
        rules.push(rule([is_for_node(), go_to(HOST_PORTS)]));
        rules
    }

    /// The ports that are open on every address come last.
    fn host_ports(&self) -> Vec<Rule> {
        let ports = self.rules.pods.host_ports.iter().rev();
        let ports = ports.filter(|(frontend, _)| self.family.has(frontend.address));
        ports
            .map(|(frontend, pod)| {
                let address = Some(frontend.address).filter(|address| !address.is_unspecified());
                rule([
                    address.map_or(Vec::new(), |address| destination_in(address.into())),
                    protocol_is(frontend.protocol),
                    destination_port_is(frontend.port),
                    dnat(pod.address, pod.port),
                ])
            })
            .collect()
    }

    fn veths(&self) -> impl Iterator<Item = LinkName<'_>> {
        let others = self.rules.pods.other_veths.iter().map(|name| LinkName::Whole(name));
        [LinkName::Prefix(&self.rules.node.veth_prefix)].into_iter().chain(others)
    }

    /// With the node's address, a network's pod would pass for the node, so kube-proxy must not masquerade it. That is not
    /// needed either, since the replies come back by this node, unless the pod has been led to itself.
    fn route(&self) -> Vec<Rule> {
        let keep_source = self.rules.node.has_networks.then(|| {
            let is_masqueraded = mark_has(KUBE_PROXY_MASQUERADE_BIT);
            rule([
                comes_from_group(NETWORK_LINK_GROUP),
                is_masqueraded,
                leaves_by_another_link(),
                clear_mark(KUBE_PROXY_MASQUERADE_BIT),
            ])
        });
        keep_source.into_iter().chain(self.for_pods(POD_ROUTE)).collect()
    }

    /// Leads the packets of the pods that may need SNAT to a chain.
    fn for_pods(&self, chain: &str) -> Vec<Rule> {
        let exempt = self.rules.node.namesakes.iter().chain(&self.rules.pods.strict_veths);
        let mut rules = Vec::from(
            [TRANSLATED_MARK, UNREACHABLE_MARK].map(|mark| rule([mark_is(mark), accept()])),
        );
        rules.extend(exempt.map(|name| rule([comes_from(LinkName::Whole(name)), accept()])));
        rules.extend(
            self.rules
                .node
                .has_networks
                .then(|| rule([comes_from_group(NETWORK_LINK_GROUP), accept()])),
        );
        rules.extend(self.veths().map(|veth| rule([comes_from(veth), go_to(chain)])));
        rules
    }

    /// Leads the packets for the ranges that need SNAT to a chain.
    fn for_snat_ranges(&self, chain: &str) -> impl Iterator<Item = Rule> {
        let ranges = self.rules.node.ranges.iter().filter(|it| self.family.has(it.0.addr()));
        ranges.map(move |&(range, needs_snat)| {
            rule([destination_in(range), if needs_snat { go_to(chain) } else { accept() }])
        })
    }

    /// A packet that will leave with one of the node's addresses is routed as the node's own are.
    fn pod_route(&self) -> Vec<Rule> {
        let replies =
            [rule([is_reply(), has_had_dnat(), go_to(NODE_ROUTE)]), rule([is_reply(), accept()])];
        // kube-proxy's masquerade takes the address of whichever link the first packet is routed to.
        let masqueraded = [mark_has(KUBE_PROXY_MASQUERADE_BIT), is_answered_at(self.node)];
        let masqueraded = masqueraded.map(|condition| rule([condition, go_to(NODE_ROUTE)]));
        replies.into_iter().chain(masqueraded).chain(self.for_snat_ranges(NODE_ROUTE)).collect()
    }

    /// A pod that reaches itself by its host port would not answer through the node.
    fn postrouting(&self, defers_snat: bool) -> Vec<Rule> {
        let pods = self.rules.pods.host_ports.values().map(|pod| pod.address);
        let pods: BTreeSet<_> = pods.filter(|&pod| self.family.has(pod)).map(IpNet::from).collect();
        let hairpins = pods
            .into_iter()
            .map(|pod| rule([source_in(pod), destination_in(pod), go_to(NODE_SOURCE)]));
        if defers_snat {
            return hairpins.collect();
        }
        let egress = rule([source_in(egress_range(self.family)), go_to(NODE_SOURCE)]);
        hairpins.chain([egress]).chain(self.for_pods(POD_SOURCE)).collect()
    }

    fn pod_source(&self) -> Vec<Rule> {
        let to_uplinks = self.rules.node.namesakes.iter().map(|name| LinkName::Whole(name));
        let mut rules = Vec::new();
        for uplink in to_uplinks {
            let ranges = self.for_snat_ranges(NODE_SOURCE);
            rules.extend(ranges.map(|range| {
                rule([goes_to(uplink), self.is_not_exempt(NatHook::Postrouting), range])
            }));
        }
        rules.extend(self.veths().map(|veth| rule([goes_to(veth), accept()])));
        let ranges = self.for_snat_ranges(NODE_SOURCE);
        rules.extend(ranges.map(|range| rule([self.is_not_exempt(NatHook::Postrouting), range])));
        rules
    }

    fn has_markers(&self, hook: NatHook) -> bool {
        self.rules.node.accepting.contains(&(self.family, hook))
    }

    fn is_not_exempt(&self, hook: NatHook) -> Part {
        if self.has_markers(hook) { connection_mark_lacks(NODE_ROUTE_BIT) } else { Vec::new() }
    }

    /// Leaves the bit in the mark of just those packets that are exempt from SNAT. The programs translate
    /// any other that comes with a pod's address, as all do once somebody has flushed this table.
    fn pod_exemptions(&self) -> Vec<Rule> {
        let is_accepted =
            self.has_markers(NatHook::Postrouting).then(|| connection_mark_has(NODE_ROUTE_BIT));
        let exempt = is_accepted.into_iter().chain([is_untracked()]);
        let marking = exempt.map(|is_exempt| rule([is_exempt, add_mark(NODE_ROUTE_BIT)]));
        [clear_mark(NODE_ROUTE_BIT)].into_iter().chain(marking).collect()
    }

    fn node_source(&self) -> Vec<Rule> {
        let (ports, is_random) = (&self.rules.node.ports, !self.rules.node.keeps_ports);
        if self.node.is_unspecified() {
            return Vec::new();
        }
        let mut rules = Vec::new();
        if *ports != (FIRST_UNPRIVILEGED_PORT..=u16::MAX) {
            rules.extend([protocol::TCP, protocol::UDP, protocol::SCTP].map(|number| {
                let is_unprivileged = source_port_above(FIRST_UNPRIVILEGED_PORT - 1);
                let action = snat(self.node, Some(ports.clone()), is_random);
                rule([protocol_is(number), is_unprivileged, action])
            }));
        }
        rules.push(snat(self.node, None, is_random));
        rules
    }
}
