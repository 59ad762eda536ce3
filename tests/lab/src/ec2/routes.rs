//! The descriptions of route tables, NAT gateways and prefix lists.

use serde_json::{Value, json};

use crate::cloud::{ACCOUNT, Cloud, GATEWAY_SERVICES, Subnet, VPC_ID, resource_id, subnet_id};
use crate::{Family, REGION, SubnetRoutes, VPC_IPV6};

const PEERED_RANGE: &str = "10.100.0.0/24";

/// The main table, and one for each subnet whose routes differ from it.
pub fn route_tables(cloud: &Cloud) -> Vec<Value> {
    let special = cloud.subnets.values().filter(|subnet| subnet.routes != SubnetRoutes::default());
    let describe = |subnet: Option<&Subnet>| {
        let id = resource_id("rtb", subnet.map(|it| &it.name));
        let association = json!({"routeTableId": id, "main": subnet.is_none(), "subnetId": subnet.map(|it| &it.id)});
        json!({"routeTableId": id, "vpcId": VPC_ID, "ownerId": ACCOUNT, "associationSet": [association], "routeSet": routes(cloud, subnet)})
    };
    [None].into_iter().chain(special.map(Some)).map(describe).collect()
}

fn routes(cloud: &Cloud, subnet: Option<&Subnet>) -> Vec<Value> {
    let route = |destination: &str, target: &str, id: &str| {
        let kind = match destination {
            list if list.starts_with("pl-") => "destinationPrefixListId",
            range if range.contains(':') => "destinationIpv6CidrBlock",
            _ => "destinationCidrBlock",
        };
        json!({kind: destination, target: id, "state": "active"})
    };
    let own = cloud
        .ranges
        .iter()
        .map(ToString::to_string)
        .chain(cloud.has_ipv6.then(|| VPC_IPV6.to_string()));
    let mut all: Vec<_> = own.map(|range| route(&range, "gatewayId", "local")).collect();
    for family in [Family::V4].into_iter().chain(cloud.has_ipv6.then_some(Family::V6)) {
        let [peered, everything] =
            [PEERED_RANGE, "0.0.0.0/0"].map(|range| family.twin_range(range).to_string());
        all.push(route(&peered, "vpcPeeringConnectionId", &resource_id("pcx", 0)));
        match subnet.and_then(|it| cloud.nat_gateway_of(it)).filter(|_| family == Family::V4) {
            Some(gateway) => all.push(route(&everything, "natGatewayId", &gateway.id)),
            None if subnet.is_some_and(|it| it.routes.isolated) => {}
            None => all.push(route(&everything, "gatewayId", &resource_id("igw", 0))),
        }
    }
    let endpoints =
        GATEWAY_SERVICES.iter().filter(|_| subnet.is_some_and(|it| it.routes.endpoints));
    all.extend(
        endpoints.map(|(name, _)| {
            route(&resource_id("pl", name), "gatewayId", &resource_id("vpce", name))
        }),
    );
    all
}

pub fn nat_gateways(cloud: &Cloud) -> Vec<Value> {
    let described = cloud.nat_gateways.iter().map(|(home, gateway)| {
        json!({
            "natGatewayId": gateway.id, "vpcId": VPC_ID, "subnetId": subnet_id(home), "state": "available", "connectivityType": "public",
            "natGatewayAddressSet": [{"publicIp": gateway.address, "isPrimary": true, "status": "succeeded"}],
        })
    });
    described.collect()
}

pub fn prefix_lists(_: &Cloud) -> Vec<Value> {
    let describe = |(name, range): (&str, &str)| json!({"prefixListId": resource_id("pl", name), "prefixListName": format!("com.amazonaws.{REGION}.{name}"), "cidrSet": [range]});
    GATEWAY_SERVICES.map(describe).into()
}
