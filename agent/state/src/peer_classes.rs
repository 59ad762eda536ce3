//! Puts every address into a class of peers, by the VPC's subnets and routes.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use podlane_abi::{Destination, PeerClass, VPC_GROUP};
use podlane_ipam::{Api, Gateway, GatewayService, Instance, RouteTable, Topology};

/// The entries of the programs' trie, by their group and range.
pub type PeerClasses = BTreeMap<(u32, IpNet), Destination>;

/// Where the instance's own services are, such as its metadata and Amazon's DNS. Traffic there is free.
const INSTANCE_SERVICES: [&str; 2] = ["169.254.0.0/16", "fd00:ec2::/32"];

pub fn of(instance: &Instance, topology: &Topology) -> PeerClasses {
    let mut entries = PeerClasses::new();
    let mut in_vpc = |range, class, route_table| {
        entries.insert((VPC_GROUP, range), Destination { class, route_table })
    };
    for range in instance.all_vpc_ranges() {
        in_vpc(range, PeerClass::VPC, 0);
    }
    let resolvers = instance.vpc_ranges.iter().take(1).filter_map(|it| it.hosts().nth(1));
    let own_subnet = instance
        .ipv6
        .subnet_ranges
        .iter()
        .map(|&it| it.into())
        .chain([instance.primary.subnet.into()]);
    let services = INSTANCE_SERVICES.iter().filter_map(|range| range.parse().ok());
    for range in services.chain(resolvers.map(|it| IpAddr::from(it).into())).chain(own_subnet) {
        in_vpc(range, PeerClass::ZONE, 0);
    }

    let zone =
        topology.subnets.get(instance.primary.subnet_id.as_str()).map(|it| it.zone_id.as_str());
    let mut tables = Vec::<&RouteTable>::new();
    for (id, subnet) in topology.subnets.iter().filter(|_| zone.is_some()) {
        let is_near = zone == Some(&subnet.zone_id);
        let group = topology.route_table_of(id).filter(|_| is_near).map(|table| {
            tables.extend((!tables.contains(&table)).then_some(table));
            1 + tables.iter().take_while(|it| **it != table).count()
        });
        for &range in &subnet.ranges {
            let class = if is_near { PeerClass::ZONE } else { PeerClass::OTHER_ZONE };
            in_vpc(range, class, group.and_then(|it| it.try_into().ok()).unwrap_or(0));
        }
    }
    for (group, table) in (1..).zip(tables) {
        let routed = classes_in(table, topology, zone).into_iter();
        entries.extend(
            routed.map(|(range, class)| ((group, range), Destination { class, route_table: 0 })),
        );
    }
    entries
}

fn classes_in(
    table: &RouteTable,
    topology: &Topology,
    zone: Option<&str>,
) -> BTreeMap<IpNet, PeerClass> {
    let mut gateways = BTreeMap::new();
    for route in &table.routes {
        if let Ok(range) = route.destination.parse::<IpNet>() {
            gateways.insert(range, &route.gateway);
        }
        // Of two routes for one range, AWS prefers the one that names no prefix list.
        for &range in topology.prefix_lists.get(&route.destination).iter().flat_map(|it| &it.ranges)
        {
            gateways.entry(range).or_insert(&route.gateway);
        }
    }
    let lists = topology.prefix_lists.values();
    let services: BTreeMap<_, _> =
        lists.flat_map(|list| list.ranges.iter().map(|&it| (it, list.service))).collect();
    let is_far = |gateway: &str| {
        let subnet =
            topology.nat_gateways.get(gateway).and_then(|id| topology.subnets.get(id.as_ref()?));
        subnet.is_some_and(|subnet| zone != Some(&subnet.zone_id))
    };
    let class = |&range: &IpNet| {
        let class = match (narrowest(&gateways, range)?, narrowest(&services, range)) {
            (Gateway::Private, _) => PeerClass::PEERED,
            (Gateway::Nat(id), service) => match (service, is_far(id)) {
                (None, false) => PeerClass::NAT,
                (None, true) => PeerClass::FAR_NAT,
                (Some(GatewayService::S3), false) => PeerClass::NAT_TO_S3,
                (Some(GatewayService::S3), true) => PeerClass::FAR_NAT_TO_S3,
                (Some(GatewayService::Dynamodb), false) => PeerClass::NAT_TO_DYNAMODB,
                (Some(GatewayService::Dynamodb), true) => PeerClass::FAR_NAT_TO_DYNAMODB,
            },
            (_, None) => PeerClass::INTERNET,
            (_, Some(GatewayService::S3)) => PeerClass::S3,
            (_, Some(GatewayService::Dynamodb)) => PeerClass::DYNAMODB,
        };
        Some((range, class))
    };
    gateways.keys().chain(services.keys()).filter_map(class).collect()
}

/// The value of the narrowest range that has all of `range`.
fn narrowest<T: Copy>(values: &BTreeMap<IpNet, T>, range: IpNet) -> Option<T> {
    std::iter::successors(Some(range), IpNet::supernet)
        .find_map(|wider| values.get(&wider).copied())
}

/// Says which classes are wider than they could be, and why.
pub fn limitations(topology: &Topology) -> Vec<String> {
    let failures = topology.failures.iter().map(|(api, failure)| {
        let effect = match api {
            Api::DescribeSubnets => {
                "other subnets count as `vpc`, and all outside the VPC as `internet`"
            }
            Api::DescribeRouteTables => "all outside the VPC counts as `internet`",
            Api::DescribeNatGateways => "a NAT gateway in another zone is not noticed",
            _ => "S3 and DynamoDB count as whatever else is on their way",
        };
        format!("{failure}, so {effect}")
    });
    let is_unknown_list =
        |it: &&String| it.starts_with("pl-") && !topology.prefix_lists.contains_key(*it);
    let unknown = topology.routes().map(|route| &route.destination).find(is_unknown_list);
    let unknown = unknown.filter(|_| topology.failures.is_empty()).map(|list| {
        format!("the ranges of the prefix list {list} are not read, so they count as what a wider route leads to")
    });
    let unread = (topology.read_at.is_none() && topology.failures.is_empty())
        .then(|| "the VPC has not been read from EC2, so other subnets count as `vpc`, and all outside it as `internet`".to_owned());
    failures.chain(unknown).chain(unread).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::configuration;

    /// The instance is in the subnet `home`. Another account calls its zone `b`.
    fn vpc() -> (Instance, Topology) {
        let mut instance = configuration("{}").cache().instance.clone();
        instance.vpc_ranges = vec!["10.0.0.0/16".parse().unwrap()];
        instance.primary.subnet = "10.0.0.0/24".parse().unwrap();
        let home = instance.primary.subnet_id.to_string();
        let subnet = |zone: &str, id: &str, third: u8| json!({"zone": zone, "zone_id": id, "ranges": [format!("10.0.{third}.0/24")]});
        let route =
            |destination: &str, gateway| json!({"destination": destination, "gateway": gateway});
        let topology = json!({
            "subnets": {&home: subnet("a", "az1", 0), "pods": subnet("b", "az1", 1), "far": subnet("a", "az2", 2)},
            "route_tables": [
                {"is_main": true, "subnets": [], "routes": [route("0.0.0.0/0", json!("other"))]},
                {"is_main": false, "subnets": [&home], "routes": [
                    route("0.0.0.0/0", json!({"nat": "nat-far"})),
                    route("198.18.1.128/25", json!({"nat": "nat-near"})),
                    route("172.16.0.0/12", json!("private")),
                    route("pl-dynamodb", json!("other")),
                ]},
            ],
            "nat_gateways": {"nat-far": "far", "nat-near": "pods"},
            "prefix_lists": {
                "pl-s3": {"service": "s3", "ranges": ["198.18.1.0/24"]},
                "pl-dynamodb": {"service": "dynamodb", "ranges": ["198.18.2.0/24"]},
            },
            "read_at": 0,
        });
        (instance, serde_json::from_value(topology).unwrap())
    }

    /// Looks an address up as the programs do.
    fn class(entries: &PeerClasses, from: &str, to: &str) -> &'static str {
        let find = |group: u32, address: &str| {
            let own = entries
                .iter()
                .filter(|((it, _), _)| *it == group)
                .map(|(&(_, range), &it)| (range, it));
            narrowest(&own.collect(), address.parse::<IpAddr>().unwrap().into())
        };
        let table = find(VPC_GROUP, from).map(|it| it.route_table).filter(|&it| it != 0);
        let found = find(VPC_GROUP, to).or_else(|| find(table?.into(), to));
        found.map_or(PeerClass::INTERNET, |it| it.class).name()
    }

    #[test]
    fn a_class_follows_from_the_zones_ids_and_the_senders_route_table() {
        let (instance, topology) = vpc();
        let entries = of(&instance, &topology);
        for (from, to, expected) in [
            ("10.0.0.9", "10.0.1.9", "zone"),
            ("10.0.0.9", "10.0.2.9", "other-zone"),
            ("10.0.0.9", "10.0.3.9", "vpc"),
            ("10.0.0.9", "169.254.169.253", "zone"),
            ("10.0.0.9", "172.16.0.1", "peered"),
            ("10.0.0.9", "203.0.113.1", "far-nat"),
            ("10.0.0.9", "198.18.1.1", "far-nat-to-s3"),
            ("10.0.0.9", "198.18.1.129", "nat-to-s3"),
            ("10.0.0.9", "198.18.2.1", "dynamodb"),
            ("10.0.1.9", "203.0.113.1", "internet"),
            ("10.0.1.9", "198.18.1.1", "s3"),
        ] {
            assert_eq!(class(&entries, from, to), expected, "{from} to {to}");
        }
        assert_eq!(limitations(&topology), [""; 0]);
    }

    #[test]
    fn what_is_not_known_is_in_a_wider_class_and_is_said() {
        let (instance, mut topology) = vpc();
        topology.prefix_lists.remove("pl-dynamodb");
        assert!(limitations(&topology)[0].contains("pl-dynamodb"));
        let entries = of(&instance, &Topology::default());
        let classes =
            ["10.0.0.8", "10.0.2.9", "172.16.0.1"].map(|to| class(&entries, "10.0.0.9", to));
        assert_eq!(classes, ["zone", "vpc", "internet"]);
        assert!(limitations(&Topology::default())[0].contains("has not been read"));
    }
}
