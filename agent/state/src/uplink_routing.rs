//! How the stack sends pods' packets out of the ENIs that own their addresses.

use std::collections::BTreeSet;

use ipnet::IpNet;
use podlane_abi::IpFamily;

use crate::{
    host::{Route, SourceRule, UPLINK_TABLES},
    wanted::{Uplink, UplinkKind, Wanted},
};

#[derive(Default)]
pub struct UplinkRouting {
    /// A table for each uplink other than the primary ENI, with each range's path MTU.
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<SourceRule>,
    /// The rules that must stand before a family's pods' own, once it has any.
    pub shared_rules: BTreeSet<SourceRule>,
}

impl UplinkRouting {
    pub fn of(wanted: &Wanted<'_>) -> Self {
        let (mut routing, enis) = (Self::default(), wanted.enis());
        routing.rules.extend(wanted.pod_links.iter().filter_map(|(pod, _)| pod.source_rule()));
        let pods_rules = routing.rules.clone();
        for way in &wanted.options.ways_out {
            let family = IpFamily::of(way.node);
            let is_in_vpc = |range: &IpNet| wanted.vpc.iter().any(|vpc| vpc.contains(range));
            let has_pods = pods_rules.iter().any(|rule| rule.family() == family);
            // Only the trunk and an ENI with a prefix carry IPv6, and the second carries no IPv4.
            let is_used = |uplink: &&Uplink<'_>| {
                let has_ipv4 = !uplink.gateway.is_unspecified();
                let own_table = UPLINK_TABLES.start + u32::from(uplink.index);
                let has_ipv6 = pods_rules.iter().any(|rule| {
                    matches!(rule, SourceRule::FromPod { pod, table } if pod.is_ipv6() && *table == own_table)
                });
                uplink.kind == UplinkKind::SecondaryEni && family.pick(has_ipv4, has_ipv6)
            };
            for uplink in wanted.uplinks.iter().filter(is_used) {
                let gateway = enis[&(family, uplink.index)].gateway;
                let table = UPLINK_TABLES.start + u32::from(uplink.index);
                let direct = Route::direct(gateway, uplink.link.index);
                // A default route of the owner's that leads elsewhere must go on binding every pod.
                let ranges = wanted.ranges.iter().filter(|(range, _)| {
                    family.has(range.addr()) && (way.routes_forwarded || is_in_vpc(range))
                });
                routing.routes.extend(ranges.map(|(&destination, range)| Route {
                    table,
                    destination,
                    gateway: Some(gateway),
                    mtu: Some(range.mtu.into()),
                    ..direct
                }));
            }
            if way.routes_forwarded {
                let vpc = wanted.vpc.iter().filter(|range| family.has(range.addr()));
                let shared = vpc.copied().map(SourceRule::ToVpc);
                let shared = shared.chain([SourceRule::MainWithoutDefault(family)]);
                // The kernel ignores a jump to a priority that no rule has.
                routing.rules.extend(shared.clone().filter(|_| has_pods));
                routing.shared_rules.extend(shared);
            }
        }
        routing
    }
}
