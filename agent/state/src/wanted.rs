//! The links, routes and map entries that the node should have, as a value.
//!
//! It follows from the ledger, the settings and the instance, and from which links exist. The
//! adapters compare it with the kernel, so start-up, normal work and repair are the same code.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_abi::{
    Holder, Hook, IpFamily, LAST_VLAN, Local, NO_ENI, NO_TRUNK, PRIMARY_ENI, TRUNK_ENI, link_kind,
    wide,
};
use podlane_ipam::{Eni, EniId, PrefixEni, PrimaryEni, router};

use super::{Configuration, Inventory, Trunk, ipv6, owners_routing, ranges::ranges};
use crate::{
    datapath::{Options, Ranges, WayOut},
    firewall::{Exemptions, FastTraffic, Ruleset},
    host::{self, Link, Snapshot, SourceRule, UPLINK_TABLES},
    nat::{NatRules, NodeNat, PodNat, snat_ranges},
    pod::{Interface, egress_range},
    settings::{FastPath, ServiceMode},
};

/// Loopback and link-local addresses, and those of the metadata service and its like.
const ALWAYS_ON_STACK: [&str; 5] =
    ["127.0.0.0/8", "169.254.0.0/16", "::1/128", "fe80::/10", "fd00:ec2::/32"];

pub struct Wanted<'a> {
    /// The primary comes first.
    pub uplinks: Vec<Uplink<'a>>,
    /// False until EC2 has described the instance, when only the primary is known.
    pub knows_every_uplink: bool,
    pub uplink_mtu: u16,
    pub pod_links: Vec<(PodLink<'a>, &'a Link)>,
    /// The kinds of the networks' ENIs and of their pods' veths, by the links' indexes.
    pub network_links: BTreeMap<u32, u8>,
    /// The IPv6 prefixes that pods' addresses come from.
    pub prefixes: Vec<IpNet>,
    /// The links that must go on accepting router advertisements. `None` on a node without IPv6.
    pub advertised_links: Option<Vec<&'a str>>,
    /// The links that are not podlane's. They get programs for SNAT and host ports, and nothing else.
    pub other_links: Vec<(&'a Link, &'static [Hook])>,
    /// The subnets that pods reach by their own ENIs, although the node has a route by another.
    pub shadowed_subnets: Vec<IpNet>,
    pub vpc: Vec<IpNet>,
    pub ranges: Ranges,
    pub stack_ranges: Vec<IpNet>,
    /// The firewall's rule that the fast path would skip, if it has one.
    pub foreign_rule: Option<String>,
    pub exemptions: Exemptions,
    pub nat: NatRules,
    /// Who has each address on the node.
    pub locals: BTreeMap<IpAddr, Local>,
    pub options: Options,
}

/// A link by which pods' packets leave the instance.
pub struct Uplink<'a> {
    pub id: EniId,
    pub kind: UplinkKind,
    /// Its place in the map of uplinks, which for an ENI is its device index.
    pub index: u8,
    pub address: IpAddr,
    pub gateway: IpAddr,
    pub link: &'a Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UplinkKind {
    /// The operating system gives it its address. The stack's routes lead through it.
    PrimaryEni,
    /// podlane gives it its address, and a routing table for its pods.
    SecondaryEni,
}

/// One address of a pod's interface, with the uplink that its packets take.
#[derive(Clone, Copy)]
pub struct PodLink<'a> {
    pub interface: &'a Interface,
    pub address: IpAddr,
    uplink: u8,
}

impl<'a> PodLink<'a> {
    pub fn all_of(
        interface: &'a Interface,
        inventory: &Inventory,
    ) -> impl Iterator<Item = Self> + use<'a> {
        let link =
            |address| Self { interface, address, uplink: inventory.uplink_of(interface, address) };
        interface.addresses.all().map(link).collect::<Vec<_>>().into_iter()
    }

    /// The MAC of the pod's end of its veth.
    pub fn mac(&self) -> [u8; 6] {
        let (_, inherited) = self.interface.link_of(self.address);
        inherited.map_or(host::pod_mac(self.interface.addresses.first), |mac| mac.0)
    }

    /// The kind of its veth, if it is a network's pod.
    pub fn network_kind(&self) -> Option<u8> {
        self.interface.carrier.network().map(|_| link_kind::of_network(self.uplink))
    }

    /// The rule that gives it its uplink's table. A pod on the primary ENI needs none.
    pub fn source_rule(&self) -> Option<SourceRule> {
        // Every branch leaves by the trunk.
        let table = UPLINK_TABLES.start + u32::from(self.uplink.min(TRUNK_ENI));
        (![PRIMARY_ENI, NO_ENI].contains(&self.uplink))
            .then_some(SourceRule::FromPod { pod: self.address, table })
    }

    /// Its entry in the map of the node's addresses. `link` is the host's end of its veth.
    pub fn local(&self, link: &Link) -> Local {
        let veth = &self.interface.veth;
        Local {
            macs: [self.mac(), link.mac],
            ifindex: link.index,
            since: 0,
            mtu: link.mtu.try_into().unwrap_or(u16::MAX),
            eni: self.uplink,
            holder: if veth.shaped || veth.exceptions.takes_stack {
                Holder::STACK_POD
            } else {
                Holder::POD
            },
        }
    }
}

impl<'a> Wanted<'a> {
    pub fn of(
        configuration: &Configuration,
        inventory: &'a Inventory,
        snapshot: &'a Snapshot,
        firewall: &Ruleset,
        families: &[IpFamily],
    ) -> Result<Self> {
        let (settings, instance) = (configuration.settings(), &configuration.cache().instance);
        let mut uplinks = vec![primary_uplink(&instance.primary, snapshot)?];
        let secondary = inventory.sources().secondary_enis();
        uplinks.extend(secondary.filter_map(|(eni, index)| secondary_uplink(eni, index, snapshot)));
        for eni in inventory.sources().prefix().iter().flat_map(|it| it.elsewhere().values()) {
            let is_new = uplinks.iter().all(|uplink| uplink.id != eni.id);
            uplinks.extend(prefix_uplink(eni, snapshot).filter(|_| is_new));
        }
        uplinks.extend(inventory.trunking.trunk.iter().filter_map(|it| trunk_uplink(it, snapshot)));
        let interfaces = inventory.pods().interfaces();
        let pod_links = interfaces.flat_map(|(_, interface)| PodLink::all_of(interface, inventory));
        let pod_links = pod_links.filter_map(|pod| {
            Some((pod, snapshot.links.get(pod.interface.link_of(pod.address).0)?))
        });
        let pod_links: Vec<_> = pod_links.collect();
        let (primary, veth_prefix) = (&uplinks[0], &settings.cni.veth_prefix);
        let veths = pod_links.iter().map(|&(_, link)| link);
        let managed: Vec<_> = uplinks.iter().map(|uplink| uplink.link).chain(veths).collect();
        let other_links = owners_routing::other_links(snapshot, &managed, veth_prefix);
        let (vpc, has_ipv6) = (instance.all_vpc_ranges(), families.contains(&IpFamily::V6));
        let mut stack_ranges = owners_routing::stack_ranges(snapshot, &managed, &vpc);
        stack_ranges.extend(&settings.datapath.stack_ranges);
        stack_ranges.extend(always_on_stack(has_ipv6));
        let enis: Vec<_> = inventory.sources().main_enis().collect();
        let of_family = |&family: &IpFamily| {
            let links = managed.iter().map(|link| link.name.as_str()).collect();
            let traffic = FastTraffic { family, links, veth_prefix, stack_ranges: &stack_ranges };
            let foreign_rule = firewall.objection(&traffic);
            let (node, gateway) = match family {
                IpFamily::V4 => (primary.address, primary.gateway),
                IpFamily::V6 => (
                    ipv6::node_address(&instance.ipv6, primary.link),
                    ipv6::gateway(snapshot, primary.link),
                ),
            };
            let fast_path = match settings.datapath.fast_path {
                FastPath::Auto => foreign_rule.is_none(),
                setting => setting == FastPath::Always,
            };
            let routes_forwarded =
                owners_routing::allows_own_paths(snapshot, primary.link, &enis, gateway);
            (WayOut { node, gateway, fast_path, routes_forwarded }, foreign_rule)
        };
        let (ways_out, foreign_rules): (Vec<_>, Vec<_>) = families.iter().map(of_family).unzip();
        let route_mtus = owners_routing::route_mtus(snapshot, primary.link);
        let ranges = ranges(&vpc, &settings.snat, &settings.mtu, &route_mtus);
        let exemptions =
            Exemptions::of(firewall, |address| snapshot.addresses().any(|own| own == address));
        let options = Options {
            ways_out,
            ports: settings.snat.port_range.clone(),
            keeps_ports: !settings.snat.randomize_ports,
            obeys_firewall: settings.datapath.fast_path != FastPath::Always,
            translates_services: settings.services.mode == ServiceMode::Ebpf,
        };
        let network_links = network_links(inventory, &uplinks, &pod_links);
        let node = NodeNat {
            has_networks: !network_links.is_empty(),
            ..node_nat(&options, &ranges, &uplinks, veth_prefix, &exemptions)
        };
        Ok(Self {
            knows_every_uplink: inventory.knows_every_uplink(),
            uplink_mtu: settings.mtu.eni,
            network_links,
            prefixes: inventory.ipv6_prefixes().chain(inventory.network_prefixes()).collect(),
            advertised_links: has_ipv6.then(|| ipv6::advertised_links(snapshot, primary.link)),
            nat: NatRules { node, pods: PodNat::of(inventory.pods(), veth_prefix) },
            locals: locals(snapshot, inventory, &uplinks, &pod_links),
            shadowed_subnets: owners_routing::subnets_of_other_enis(snapshot, &managed, &enis),
            foreign_rule: foreign_rules.into_iter().flatten().next(),
            vpc,
            ranges,
            exemptions,
            options,
            stack_ranges,
            other_links,
            uplinks,
            pod_links,
        })
    }

    /// The addresses that the owner or the settings keep off the fast path, and that may have been on it.
    pub fn barred_ranges(&self) -> Vec<IpNet> {
        let closed = self.options.ways_out.iter().filter(|way| !way.fast_path);
        let always = [always_on_stack(false), always_on_stack(true)].concat();
        let ranges = self.stack_ranges.iter().copied().filter(|range| !always.contains(range));
        closed.map(|way| host::everywhere(IpFamily::of(way.node))).chain(ranges).collect()
    }

    /// The entries of the map of uplinks.
    pub fn enis(&self) -> BTreeMap<(IpFamily, u8), wide::Eni> {
        let mut enis = BTreeMap::new();
        for way in &self.options.ways_out {
            let family = IpFamily::of(way.node);
            for Uplink { kind, index, gateway, link, .. } in &self.uplinks {
                let gateway = match kind {
                    UplinkKind::PrimaryEni => way.gateway,
                    UplinkKind::SecondaryEni => family.pick(*gateway, ipv6::VPC_ROUTER),
                };
                // Every branch leaves by the trunk's link.
                let last = if *index == TRUNK_ENI { TRUNK_ENI + LAST_VLAN } else { *index };
                let eni = wide::Eni { ifindex: link.index, gateway };
                enis.extend((*index..=last).map(|index| ((family, index), eni)));
            }
        }
        enis
    }

    /// The trunk's link, as the programs are told it. `None` if that is not known yet.
    pub fn trunk(&self) -> Option<u32> {
        let has_branches =
            self.pod_links.iter().any(|(pod, _)| pod.interface.carrier.branch().is_some());
        match self.uplinks.iter().find(|uplink| uplink.index == TRUNK_ENI) {
            Some(trunk) => Some(trunk.link.index),
            None => self.knows_every_uplink.then_some(if has_branches { NO_TRUNK } else { 0 }),
        }
    }

    /// The pool's addresses that a network manager has copied to an uplink. The stack would keep
    /// their packets for the node.
    pub fn strays(&self, link: &Link) -> impl Iterator<Item = IpAddr> {
        let is_pools = |address: &IpAddr| {
            self.locals.get(address).is_some_and(|local| local.holder != Holder::NODE)
        };
        link.addresses.iter().copied().filter(is_pools)
    }
}

fn network_links(
    inventory: &Inventory,
    uplinks: &[Uplink<'_>],
    pod_links: &[(PodLink<'_>, &Link)],
) -> BTreeMap<u32, u8> {
    let is_networks = |uplink: &&Uplink<'_>| {
        uplink.kind == UplinkKind::SecondaryEni
            && inventory
                .sources()
                .networks()
                .any(|(_, pool)| pool.ledger().eni(&uplink.id).is_some())
    };
    let enis = uplinks
        .iter()
        .filter(is_networks)
        .map(|it| (it.link.index, link_kind::of_network(it.index)));
    enis.chain(pod_links.iter().filter_map(|(pod, link)| Some((link.index, pod.network_kind()?))))
        .collect()
}

fn node_nat(
    options: &Options,
    ranges: &Ranges,
    uplinks: &[Uplink<'_>],
    veth_prefix: &str,
    exemptions: &Exemptions,
) -> NodeNat {
    let names = uplinks.iter().map(|uplink| &uplink.link.name);
    NodeNat {
        has_networks: false,
        addresses: options.ways_out.iter().map(|way| way.node).collect(),
        ports: options.ports.clone(),
        keeps_ports: options.keeps_ports,
        ranges: snat_ranges(ranges),
        veth_prefix: veth_prefix.to_owned(),
        namesakes: names.filter(|name| name.starts_with(veth_prefix)).cloned().collect(),
        accepting: exemptions.accepting.iter().map(|chain| (chain.family, chain.hook)).collect(),
        may_skip_snat: exemptions.may_skip_snat(),
    }
}

/// IPv4's egress addresses are link-local, and yet are pods'.
fn always_on_stack(may_have_egress: bool) -> Vec<IpNet> {
    let egress = egress_range(IpFamily::V4);
    let without_egress = |range: IpNet| match range.subnets(egress.prefix_len()) {
        Ok(parts) if may_have_egress && range.contains(&egress) => {
            IpNet::aggregate(&parts.filter(|&part| part != egress).collect())
        }
        _ => vec![range],
    };
    ALWAYS_ON_STACK.iter().filter_map(|range| range.parse().ok()).flat_map(without_egress).collect()
}

/// It is known before EC2 has answered. If its link has lost the instance's address, it has
/// whichever of its subnet the link has now.
fn primary_uplink<'a>(primary: &PrimaryEni, snapshot: &'a Snapshot) -> Result<Uplink<'a>> {
    let link = (snapshot.link_with(primary.mac))
        .with_context(|| format!("no link has the primary ENI's MAC {}", primary.mac))?;
    let own = IpAddr::from(primary.address);
    let within = |range: IpNet| link.addresses.iter().copied().find(|a| range.contains(a));
    let address = within(own.into()).or_else(|| within(primary.subnet.into()));
    Ok(Uplink {
        id: primary.id.clone(),
        kind: UplinkKind::PrimaryEni,
        index: PRIMARY_ENI,
        address: address.unwrap_or(own),
        gateway: router(primary.subnet).into(),
        link,
    })
}

/// `None` until its link has appeared.
fn secondary_uplink<'a>(eni: &Eni, index: u8, snapshot: &'a Snapshot) -> Option<Uplink<'a>> {
    Some(Uplink {
        id: eni.id.clone(),
        kind: UplinkKind::SecondaryEni,
        index,
        address: eni.address.into(),
        gateway: eni.gateway().into(),
        link: snapshot.link_with(eni.mac)?,
    })
}

/// It carries no IPv4, so its gateway in that family is never used.
fn prefix_uplink<'a>(eni: &PrefixEni, snapshot: &'a Snapshot) -> Option<Uplink<'a>> {
    Some(Uplink {
        id: eni.id.clone(),
        kind: UplinkKind::SecondaryEni,
        index: eni.device_index,
        address: eni.address.into(),
        gateway: IpFamily::V4.any(),
        link: snapshot.link_with(eni.mac)?,
    })
}

fn trunk_uplink<'a>(trunk: &Trunk, snapshot: &'a Snapshot) -> Option<Uplink<'a>> {
    Some(Uplink {
        id: trunk.id.clone(),
        kind: UplinkKind::SecondaryEni,
        index: TRUNK_ENI,
        address: trunk.address.into(),
        gateway: router(trunk.subnet).into(),
        link: snapshot.link_with(trunk.mac)?,
    })
}

fn locals(
    snapshot: &Snapshot,
    inventory: &Inventory,
    uplinks: &[Uplink<'_>],
    pod_links: &[(PodLink<'_>, &Link)],
) -> BTreeMap<IpAddr, Local> {
    let node = |eni| Local { holder: Holder::NODE, eni, ..Local::default() };
    let unused = inventory.sources().unused_addresses().map(|(address, eni)| {
        (address.into(), Local { holder: Holder::VACANT, eni, ..Local::default() })
    });
    let mut locals: BTreeMap<_, _> =
        unused.chain([(host::gateway(IpFamily::V4), node(NO_ENI))]).collect();
    for link in snapshot.links.values() {
        let uplink = uplinks.iter().find(|uplink| uplink.link.index == link.index);
        let owner = node(uplink.map_or(NO_ENI, |uplink| uplink.index));
        for &address in &link.addresses {
            // A pool address stays the pool's although a network manager has copied it here.
            locals.entry(address).or_insert(owner);
        }
    }
    locals.extend(uplinks.iter().map(|uplink| (uplink.address, node(uplink.index))));
    let pods = pod_links.iter();
    locals.extend(pods.map(|(pod, link)| (pod.address, pod.local(link))));
    locals
}

#[cfg(test)]
mod tests;
