//! The links, routes and map entries that the node should have, as a value.
//!
//! It follows from the ledger, the settings and the instance, and from which links exist. The
//! adapters compare it with the kernel, so start-up, normal work and repair are the same code.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use podlane_abi::{Addr, Backend, FrontendKey, Holder, Hook, Local, NO_ENI, PRIMARY_ENI};
use podlane_ipam::{Eni, EniId, PrimaryEni, router};

use super::{Configuration, Inventory, owners_routing, ranges::ranges};
use crate::{
    datapath::{Options, Ranges, transport_number},
    firewall::{FastTraffic, Ruleset},
    host::{self, GATEWAY, Link, Snapshot},
    pod::{Interface, Pods},
    settings::FastPath,
};

/// Loopback and link-local addresses, among them the metadata service's.
const ALWAYS_ON_STACK: [Ipv4Net; 2] = [
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
];

pub struct Wanted<'a> {
    /// The primary comes first.
    pub uplinks: Vec<Uplink<'a>>,
    /// False until EC2 has described the instance, when only the primary is known.
    pub knows_every_uplink: bool,
    pub uplink_mtu: u16,
    pub pod_links: Vec<(PodLink<'a>, &'a Link)>,
    /// The links that are not podlane's. They get programs for SNAT and host ports, and nothing else.
    pub other_links: Vec<(&'a Link, &'static [Hook])>,
    /// The subnets that pods reach by their own ENIs, although the node has a route by another.
    pub shadowed_subnets: Vec<Ipv4Net>,
    /// Whether forwarded packets take podlane's routes in place of the node's default route.
    pub routes_forwarded: bool,
    pub ranges: Ranges,
    pub stack_ranges: Vec<Ipv4Net>,
    /// The firewall's rule that the fast path would skip, if it has one.
    pub foreign_rule: Option<String>,
    pub host_ports: BTreeMap<FrontendKey, Backend>,
    /// Who has each address on the node.
    pub locals: BTreeMap<Addr, Local>,
    pub options: Options,
}

/// A link by which pods' packets leave the instance.
pub struct Uplink<'a> {
    pub id: EniId,
    pub kind: UplinkKind,
    /// Its place in the map of uplinks, which for an ENI is its device index.
    pub index: u8,
    pub address: Ipv4Addr,
    pub gateway: Ipv4Addr,
    pub link: &'a Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UplinkKind {
    /// The operating system gives it its address. The stack's routes lead through it.
    PrimaryEni,
    /// podlane gives it its address, and no route.
    SecondaryEni,
}

/// A pod's interface, with the uplink that its packets take.
#[derive(Clone, Copy)]
pub struct PodLink<'a> {
    pub interface: &'a Interface,
    uplink: u8,
}

impl<'a> PodLink<'a> {
    pub fn new(interface: &'a Interface, inventory: &Inventory) -> Self {
        Self { interface, uplink: inventory.eni_of(interface).and_then(index).unwrap_or(NO_ENI) }
    }

    /// Its entry in the map of the node's addresses. `link` is the host's end of its veth.
    pub fn local(&self, link: &Link) -> Local {
        let Interface { addresses, veth, .. } = self.interface;
        Local {
            macs: [veth.inherited_mac.map_or(host::pod_mac(addresses.ipv4), |mac| mac.0), link.mac],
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
    ) -> Result<Self> {
        let (settings, instance) = (configuration.settings(), &configuration.cache().instance);
        let mut uplinks = vec![primary_uplink(&instance.primary, snapshot)?];
        let secondary = inventory.pool.links().filter(|eni| eni.id != instance.primary.id);
        uplinks.extend(secondary.filter_map(|eni| secondary_uplink(eni, snapshot)));
        let pod_links = inventory.pods().interfaces().filter_map(|(_, interface)| {
            Some((PodLink::new(interface, inventory), snapshot.links.get(&interface.veth.link)?))
        });
        let pod_links: Vec<_> = pod_links.collect();
        let (primary, veth_prefix) = (&uplinks[0], &settings.cni.veth_prefix);
        let veths = pod_links.iter().map(|&(_, link)| link);
        let managed: Vec<_> = uplinks.iter().map(|uplink| uplink.link).chain(veths).collect();
        let other_links = owners_routing::other_links(snapshot, &managed, veth_prefix);
        let mut stack_ranges =
            owners_routing::stack_ranges(snapshot, &managed, &instance.vpc_ranges);
        stack_ranges.extend(settings.datapath.stack_ranges.iter().chain(&ALWAYS_ON_STACK));
        let links = managed.iter().map(|link| link.name.as_str()).collect();
        let traffic = FastTraffic { links, veth_prefix, stack_ranges: &stack_ranges };
        let foreign_rule = firewall.objection(&traffic);
        let enis: Vec<_> = inventory.pool.ledger().enis().collect();
        let route_mtus = owners_routing::route_mtus(snapshot, primary.link);
        Ok(Self {
            knows_every_uplink: inventory.pool.links().next().is_some(),
            uplink_mtu: settings.mtu.eni,
            routes_forwarded: owners_routing::allows_own_paths(
                snapshot,
                primary.link,
                primary.gateway,
            ),
            ranges: ranges(&instance.vpc_ranges, &settings.snat, &settings.mtu, &route_mtus),
            host_ports: host_ports(inventory.pods()),
            locals: locals(snapshot, inventory, &uplinks, &pod_links),
            options: Options {
                node: primary.address,
                ports: settings.snat.port_range.clone(),
                keeps_ports: !settings.snat.randomize_ports,
                fast_path: match settings.datapath.fast_path {
                    FastPath::Auto => foreign_rule.is_none(),
                    setting => setting == FastPath::Always,
                },
            },
            shadowed_subnets: owners_routing::subnets_of_other_enis(snapshot, &managed, &enis),
            foreign_rule,
            stack_ranges,
            other_links,
            uplinks,
            pod_links,
        })
    }

    /// The pool's addresses that a network manager has copied to an uplink. The stack would keep
    /// their packets for the node.
    pub fn strays(&self, link: &Link) -> impl Iterator<Item = Ipv4Addr> {
        let is_pools = |address: &Ipv4Addr| {
            self.locals.get(&(*address).into()).is_some_and(|local| local.holder != Holder::NODE)
        };
        link.addresses.iter().copied().filter(is_pools)
    }
}

fn index(eni: &Eni) -> Option<u8> {
    eni.device_index()?.try_into().ok()
}

/// It is known before EC2 has answered. If its link has lost the instance's address, it has
/// whichever of its subnet the link has now.
fn primary_uplink<'a>(primary: &PrimaryEni, snapshot: &'a Snapshot) -> Result<Uplink<'a>> {
    let link = (snapshot.link_with(primary.mac))
        .with_context(|| format!("no link has the primary ENI's MAC {}", primary.mac))?;
    let within = |range: Ipv4Net| link.addresses.iter().copied().find(|a| range.contains(a));
    let address = within(primary.address.into()).or_else(|| within(primary.subnet));
    Ok(Uplink {
        id: primary.id.clone(),
        kind: UplinkKind::PrimaryEni,
        index: PRIMARY_ENI,
        address: address.unwrap_or(primary.address),
        gateway: router(primary.subnet),
        link,
    })
}

/// `None` until its link has appeared.
fn secondary_uplink<'a>(eni: &Eni, snapshot: &'a Snapshot) -> Option<Uplink<'a>> {
    Some(Uplink {
        id: eni.id.clone(),
        kind: UplinkKind::SecondaryEni,
        index: index(eni)?,
        address: eni.address,
        gateway: eni.gateway(),
        link: snapshot.link_with(eni.mac)?,
    })
}

fn locals(
    snapshot: &Snapshot,
    inventory: &Inventory,
    uplinks: &[Uplink<'_>],
    pod_links: &[(PodLink<'_>, &Link)],
) -> BTreeMap<Addr, Local> {
    let node = |eni| Local { holder: Holder::NODE, eni, ..Local::default() };
    let unused = inventory.pool.unused_addresses().filter_map(|(address, eni)| {
        Some((
            address.into(),
            Local { holder: Holder::VACANT, eni: index(eni)?, ..Local::default() },
        ))
    });
    let mut locals: BTreeMap<_, _> = unused.chain([(GATEWAY.into(), node(NO_ENI))]).collect();
    for link in snapshot.links.values() {
        let uplink = uplinks.iter().find(|uplink| uplink.link.index == link.index);
        let owner = node(uplink.map_or(NO_ENI, |uplink| uplink.index));
        for &address in &link.addresses {
            // A pool address stays the pool's although a network manager has copied it here.
            locals.entry(address.into()).or_insert(owner);
        }
    }
    locals.extend(uplinks.iter().map(|uplink| (uplink.address.into(), node(uplink.index))));
    let pods = pod_links.iter();
    locals.extend(pods.map(|(pod, link)| (pod.interface.addresses.ipv4.into(), pod.local(link))));
    locals
}

pub fn host_ports(pods: &Pods) -> BTreeMap<FrontendKey, Backend> {
    let entries = pods.interfaces().flat_map(|(_, interface)| {
        interface.veth.host_ports.iter().filter_map(|port| {
            let host = match port.host_ip {
                None => Addr::ANY,
                Some(IpAddr::V4(host)) => host.into(),
                Some(IpAddr::V6(_)) => return None,
            };
            let key = FrontendKey::new(host, port.host_port, transport_number(port.protocol));
            Some((key, Backend::new(interface.addresses.ipv4.into(), port.pod_port)))
        })
    });
    entries.collect()
}

#[cfg(test)]
mod tests;
