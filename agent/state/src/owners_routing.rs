//! What the node's owner has set up: other links, routes and rules.
//!
//! The programs ask the kernel where a new connection would go. This works out what that question
//! does not tell: routes' MTUs, and whether podlane's own rules would hide the owner's.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use podlane_abi::{Hook, IpFamily};
use podlane_ipam::Eni;

use crate::host::{self, Framing, Link, MAIN, OWN_PRIORITIES, Route, Rule, Snapshot};

/// A link's own addresses are listed only so that firewall rules for them count as harmless. IPVS
/// gives one link an address for every Service, and those would not fit.
const MOST_ADDRESSES: usize = 16;

fn unmanaged<'a>(snapshot: &'a Snapshot, managed: &[&Link]) -> impl Iterator<Item = &'a Link> {
    snapshot.links.values().filter(|link| managed.iter().all(|own| own.index != link.index))
}

/// The links that are neither in `managed` nor some pod's, each with the hooks that it needs.
///
/// A bridge's packets are taken in at its ports. With `bridge-nf-call-iptables`, conntrack sees them
/// there, and must not see an address that SNAT has lent.
pub fn other_links<'a>(
    snapshot: &'a Snapshot,
    managed: &[&Link],
    veth_prefix: &str,
) -> Vec<(&'a Link, &'static [Hook])> {
    // aws-node's SNAT spares `vlan` links too. `bwp` links are the bandwidth plugin's queues.
    let is_pods = |link: &Link| {
        host::is_our_veth(link)
            || [veth_prefix, "vlan", "bwp"].iter().any(|prefix| link.name.starts_with(prefix))
    };
    let is_bridge =
        |index| snapshot.links.values().any(|link| link.index == index && link.is_bridge);
    let hooks = |link: &Link| -> Option<&[Hook]> {
        match link.master {
            Some(master) => is_bridge(master).then_some(&[Hook::FROM_LINK]),
            None if link.is_bridge => Some(&[Hook::TO_LINK]),
            // The program for the replies comes first, so that none is missed.
            None => Some(&[Hook::FROM_LINK, Hook::TO_LINK]),
        }
    };
    let usable = unmanaged(snapshot, managed)
        .filter(|link| link.framing != Framing::Other && link.is_up && !is_pods(link));
    usable.filter_map(|link| Some((link, hooks(link)?))).collect()
}

/// The ranges that always take the stack because of the owner's routing: those on other links, and
/// those to which a policy route gives an MTU.
pub fn stack_ranges(snapshot: &Snapshot, managed: &[&Link], vpc: &[IpNet]) -> Vec<IpNet> {
    // A link that is down counts too: node-local DNS keeps its addresses on one.
    let other_links: Vec<_> = unmanaged(snapshot, managed).collect();
    let is_on_other_link = |route: &Route| {
        // The route of the user's own ENI covers a subnet that pods reach by theirs.
        let is_outside = !vpc
            .iter()
            .any(|vpc| vpc.contains(&route.destination) || route.destination.contains(vpc));
        route.table == MAIN
            && route.gateway.is_none()
            && is_outside
            && other_links.iter().any(|link| link.index == route.link)
    };
    let has_policy_mtu = |route: &Route| route.table != MAIN && route.mtu.is_some();
    let routes = snapshot.routes.iter().filter(|route| route.is_owners());
    let diverting = routes.filter(|route| is_on_other_link(route) || has_policy_mtu(route));
    let own = other_links.iter().flat_map(|link| link.addresses.iter().take(MOST_ADDRESSES));
    let own = own.map(|&address| IpNet::from(address));
    diverting.map(|route| route.destination).chain(own).collect()
}

/// The VPC's subnets that the main table reaches only by the user's own ENIs. The VPC would drop
/// a pod's packet that left by one of those. A subnet with further routes inside it is left alone.
pub fn subnets_of_other_enis(snapshot: &Snapshot, managed: &[&Link], enis: &[&Eni]) -> Vec<IpNet> {
    let main = || snapshot.routes.iter().filter(|route| route.table == MAIN);
    let is_managed = |route: &Route| managed.iter().any(|link| link.index == route.link);
    let is_by_other_eni = |route: &&Route| {
        let leads_there = |eni: &&Eni| {
            IpNet::from(eni.subnet) == route.destination
                && snapshot.link_with(eni.mac).is_some_and(|link| link.index == route.link)
        };
        !is_managed(route) && enis.iter().any(leads_there)
    };
    let is_alone = |route: &&Route| {
        let is_pods = |other: &Route| is_managed(other) && other.is_direct(other.link);
        main().all(|other| {
            other == *route || is_pods(other) || !route.destination.contains(&other.destination)
        })
    };
    main().filter(is_by_other_eni).filter(is_alone).map(|route| route.destination).collect()
}

/// The main table's routes by the primary ENI, each with its MTU. Empty if none has one.
pub fn route_mtus(snapshot: &Snapshot, primary: &Link) -> BTreeMap<IpNet, Option<u16>> {
    let routes =
        snapshot.routes.iter().filter(|route| route.table == MAIN && route.link == primary.index);
    // Routes are sorted by their metric, and here the last one stays.
    let mtus: BTreeMap<_, _> = routes
        .rev()
        .map(|route| (route.destination, route.mtu.and_then(|mtu| mtu.try_into().ok())))
        .collect();
    if mtus.values().any(Option::is_some) { mtus } else { BTreeMap::new() }
}

/// Whether podlane's table may stand in for the default route of forwarded packets. It may not if
/// that leads anywhere but to the VPC's router, or if the owner has a rule that podlane's would hide.
pub fn allows_own_paths(
    snapshot: &Snapshot,
    primary: &Link,
    enis: &[&Eni],
    router: IpAddr,
) -> bool {
    let family = IpFamily::of(router);
    let default =
        snapshot.routes.iter().find(|route| route.is_default() && route.family() == family);
    let is_nodes_own = |source: IpNet| snapshot.addresses().any(|address| source == address.into());
    // cloud-init has such a rule for each address of a secondary ENI, and the programs do its job.
    let links = enis.iter().filter_map(|eni| snapshot.link_with(eni.mac)).map(|link| link.index);
    let secondary: Vec<_> = links.filter(|&link| link != primary.index).collect();
    let chooses_eni = |rule: &Rule| {
        let mut table = snapshot.routes.iter().filter(|route| route.table == rule.table());
        rule.source().is_some_and(|source| source.prefix_len() == source.max_prefix_len())
            && rule.table() != 0
            && table.all(|route| secondary.contains(&route.link))
    };
    let mut hidden = snapshot
        .rules
        .iter()
        .filter(|rule| rule.family() == family)
        .filter(|rule| OWN_PRIORITIES.contains(&rule.priority()) && !rule.is_podlanes());
    default.is_none_or(|route| (route.link, route.gateway) == (primary.index, Some(router)))
        && hidden.all(|rule| rule.source().is_some_and(is_nodes_own) || chooses_eni(rule))
}
