//! How pods reach each range of destinations: with which MTU, and with whose address.

use std::collections::BTreeMap;

use ipnet::IpNet;
use podlane_abi::{IpFamily, Range};

use crate::{
    datapath::Ranges,
    host::everywhere,
    settings::{Mtu, Snat},
};

/// What an internet gateway carries.
const OUTSIDE_MTU: u16 = 1500;

/// Folds the lists of ranges into one, in which the longest match alone gives the whole answer.
/// `routes` are the node's own, which can only lower an MTU.
pub fn ranges(
    vpc: &[IpNet],
    snat: &Snat,
    mtu: &Mtu,
    routes: &BTreeMap<IpNet, Option<u16>>,
) -> Ranges {
    let everything = IpFamily::BOTH.map(everywhere);
    let describe = |range: IpNet| {
        let within = |list: &[IpNet]| list.iter().any(|outer| outer.contains(&range));
        let by_default = vpc
            .iter()
            .map(|&outer| (outer, mtu.eni))
            .chain(everything.map(|all| (all, OUTSIDE_MTU)));
        let (_, path_mtu) = by_default
            .chain(mtu.paths.iter().map(|(&outer, &mtu)| (outer, mtu)))
            .filter(|(outer, _)| outer.contains(&range))
            // Of equals the last wins, and that is the operator's.
            .max_by_key(|(outer, _)| outer.prefix_len())
            .unwrap_or_default();
        let route = routes
            .iter()
            .filter(|(outer, _)| outer.contains(&range))
            .max_by_key(|(outer, _)| outer.prefix_len());
        let path_mtu = route.and_then(|(_, &mtu)| mtu).map_or(path_mtu, |mtu| mtu.min(path_mtu));
        // A pod's IPv6 address is good everywhere.
        let is_translated =
            snat.enabled && range.addr().is_ipv4() && !within(vpc) && !within(&snat.exclude);
        (range.trunc(), Range { mtu: path_mtu.min(mtu.eni), snat: is_translated.into() })
    };
    let listed =
        vpc.iter().chain(&snat.exclude).chain(mtu.paths.keys()).chain(routes.keys()).copied();
    listed.chain(everything).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::settings;

    fn towards(yaml: &str, destination: &str) -> (u16, bool) {
        let settings = settings(yaml);
        let routes = [("198.51.100.0/24", Some(1300)), ("198.51.100.0/28", None)];
        let routes = routes.map(|(range, mtu)| (range.parse().unwrap(), mtu)).into();
        let ranges =
            ranges(&["10.0.0.0/16".parse().unwrap()], &settings.snat, &settings.mtu, &routes);
        let destination: std::net::IpAddr = destination.parse().unwrap();
        let matches = ranges.iter().filter(|(range, _)| range.contains(&destination));
        let (_, range) = matches.max_by_key(|(range, _)| range.prefix_len()).unwrap();
        (range.mtu, range.snat != 0)
    }

    #[test]
    fn only_the_vpc_is_reached_untranslated_and_with_jumbo_frames() {
        assert_eq!(towards("{}", "10.0.3.4"), (9001, false));
        assert_eq!(towards("{}", "10.1.3.4"), (1500, true));
    }

    #[test]
    fn a_routes_mtu_holds_wherever_that_route_is_the_longest_match() {
        assert_eq!(towards("{}", "198.51.100.99"), (1300, true));
        assert_eq!(towards("{}", "198.51.100.1"), (1500, true));
        assert_eq!(towards("mtu: {eni: 1200}", "198.51.100.99"), (1200, true));
    }

    #[test]
    fn an_exclusion_and_a_path_mtu_apply_whichever_is_the_wider() {
        let yaml = "{snat: {exclude: [10.64.0.0/10, 172.16.1.0/24]}, mtu: {paths: {10.100.0.0/16: 8500, 172.16.0.0/12: 1300}}}";
        assert_eq!(towards(yaml, "10.100.0.1"), (8500, false));
        assert_eq!(towards(yaml, "10.101.0.1"), (1500, false));
        assert_eq!(towards(yaml, "172.16.1.1"), (1300, false));
        assert_eq!(towards(yaml, "172.16.2.1"), (1300, true));
    }

    #[test]
    fn a_path_mtu_for_everything_spares_the_vpc_and_none_exceeds_the_eni() {
        let yaml = "{snat: {enabled: false}, mtu: {paths: {0.0.0.0/0: 8500}}}";
        assert_eq!(towards(yaml, "8.8.8.8"), (8500, false));
        assert_eq!(towards(yaml, "10.0.0.9"), (9001, false));
        assert_eq!(towards("mtu: {eni: 1400}", "8.8.8.8"), (1400, true));
    }
}
