//! Reads the VPC's subnets and routes, by which traffic is put into classes.

use std::collections::BTreeMap;

use aws_sdk_ec2::types as ec2;
use podlane_ipam::{
    Api, Failure, Gateway, GatewayService, Millis, PrefixList, RouteTable, Topology, VpcRoute,
    VpcSubnet,
};

use super::{
    Cloud,
    calls::{PAGE_SIZE, more},
    convert::filter,
};

/// EC2 takes no larger page of route tables.
const ROUTE_TABLES_PAGE_SIZE: i32 = 100;

/// The items of every page of a description.
macro_rules! all_pages {
    ($cloud:ident, $api:ident, $request:expr, $items:ident) => {
        async {
            let (request, mut all, mut token) = ($request, Vec::new(), None);
            loop {
                let page =
                    $cloud.call(Api::$api, request.clone().set_next_token(token).send()).await?;
                all.extend(page.$items.unwrap_or_default());
                token = more(page.next_token);
                if token.is_none() {
                    return Ok::<_, Failure>(all);
                }
            }
        }
    };
}

impl Cloud {
    /// The VPC as it is now, for a command that must not go by the agent's older copy.
    pub async fn current_topology(&self, vpc: &str) -> Result<Topology, Failure> {
        let mut topology = Topology::default();
        Box::pin(self.read_topology(vpc, &mut topology, 0)).await.map(|()| topology)
    }

    /// Brings `known` up to date. What IAM denies is left out, and any other failure ends the reading.
    pub async fn read_topology(
        &self,
        vpc: &str,
        known: &mut Topology,
        now: Millis,
    ) -> Result<(), Failure> {
        let (ec2, in_vpc, failures) = (&self.ec2, || filter("vpc-id", vpc), &mut known.failures);
        let request = ec2.describe_subnets().filters(in_vpc()).max_results(PAGE_SIZE);
        let subnets = all_pages!(self, DescribeSubnets, request, subnets).await;
        let subnets = subnets.map(|all| all.into_iter().filter_map(subnet).collect());
        store(Api::DescribeSubnets, subnets, &mut known.subnets, failures)?;

        let request =
            ec2.describe_route_tables().filters(in_vpc()).max_results(ROUTE_TABLES_PAGE_SIZE);
        let tables = all_pages!(self, DescribeRouteTables, request, route_tables).await;
        let tables = tables.map(|all| all.iter().map(route_table).collect());
        store(Api::DescribeRouteTables, tables, &mut known.route_tables, failures)?;

        // A NAT gateway never moves.
        let is_new_gateway = |route: &VpcRoute| matches!(&route.gateway, Gateway::Nat(id) if !known.nat_gateways.contains_key(id));
        if known.routes().any(is_new_gateway) {
            let request = ec2.describe_nat_gateways().filter(in_vpc()).max_results(PAGE_SIZE);
            let gateways = all_pages!(self, DescribeNatGateways, request, nat_gateways).await;
            known.nat_addresses.extend(gateways.iter().flatten().filter_map(nat_addresses));
            let with_subnet = |it: ec2::NatGateway| Some((it.nat_gateway_id?, it.subnet_id));
            let gateways = gateways.map(|all| all.into_iter().filter_map(with_subnet).collect());
            store(
                Api::DescribeNatGateways,
                gateways,
                &mut known.nat_gateways,
                &mut known.failures,
            )?;
        }
        let are_lists_old =
            known.prefix_lists_read_at.is_none_or(|at| now > at + Topology::PREFIX_LIST_LIFETIME);
        if are_lists_old && !known.route_tables.is_empty() {
            let request = ec2.describe_prefix_lists().max_results(PAGE_SIZE);
            let lists = all_pages!(self, DescribePrefixLists, request, prefix_lists).await;
            known.prefix_lists_read_at = lists.is_ok().then_some(now);
            let lists = lists.map(|all| all.iter().filter_map(prefix_list).collect());
            store(Api::DescribePrefixLists, lists, &mut known.prefix_lists, &mut known.failures)?;
        }
        known.read_at = Some(now);
        Ok(())
    }
}

/// After a failure that may pass, the last description stays.
fn store<T: Default + PartialEq>(
    api: Api,
    described: Result<T, Failure>,
    place: &mut T,
    failures: &mut BTreeMap<Api, String>,
) -> Result<(), Failure> {
    match described {
        Ok(items) => {
            *place = items;
            failures.remove(&api);
        }
        Err(Failure::Denied(_)) => {
            *place = T::default();
            failures.insert(api, format!("IAM denies ec2:{api}"));
        }
        Err(failure) => {
            failures.extend(
                (*place == T::default()).then(|| (api, format!("ec2:{api} fails ({failure})"))),
            );
            return Err(failure);
        }
    }
    Ok(())
}

fn subnet(subnet: ec2::Subnet) -> Option<(String, VpcSubnet)> {
    let associations = subnet.ipv6_cidr_block_association_set().iter().filter(|it| {
        it.ipv6_cidr_block_state().and_then(|it| it.state())
            == Some(&ec2::SubnetCidrBlockStateCode::Associated)
    });
    let ranges =
        subnet.cidr_block().into_iter().chain(associations.filter_map(|it| it.ipv6_cidr_block()));
    let ranges = ranges.filter_map(|range| range.parse().ok()).collect();
    let zone = subnet.availability_zone?;
    let zone_id = subnet.availability_zone_id.unwrap_or_else(|| zone.clone());
    Some((subnet.subnet_id?, VpcSubnet { zone, zone_id, ranges }))
}

/// A private gateway has no public address.
fn nat_addresses(gateway: &ec2::NatGateway) -> Option<(String, Vec<std::net::IpAddr>)> {
    let addresses = gateway
        .nat_gateway_addresses()
        .iter()
        .filter_map(|it| it.public_ip().or(it.private_ip())?.parse().ok());
    Some((gateway.nat_gateway_id.clone()?, addresses.collect()))
}

fn route_table(table: &ec2::RouteTable) -> RouteTable {
    let associations = || table.associations().iter();
    RouteTable {
        is_main: associations().any(|it| it.main == Some(true)),
        subnets: associations().filter_map(|it| it.subnet_id.clone()).collect(),
        routes: table.routes().iter().filter_map(route).collect(),
    }
}

fn route(route: &ec2::Route) -> Option<VpcRoute> {
    let range = route.destination_cidr_block().or(route.destination_ipv6_cidr_block());
    let private = [
        route.vpc_peering_connection_id(),
        route.transit_gateway_id(),
        route.core_network_arn(),
        route.local_gateway_id(),
    ];
    let gateway = match (route.nat_gateway_id(), route.gateway_id()) {
        (_, Some("local")) => return None,
        _ if route.state() == Some(&ec2::RouteState::Blackhole) => Gateway::Blackhole,
        (Some(id), _) => Gateway::Nat(id.to_owned()),
        (_, Some(id)) if id.starts_with("vgw-") => Gateway::Private,
        (_, Some(id)) if id.starts_with("igw-") => Gateway::Internet,
        _ if private.iter().any(Option::is_some) => Gateway::Private,
        _ => Gateway::Other,
    };
    Some(VpcRoute {
        destination: range.or(route.destination_prefix_list_id())?.to_owned(),
        gateway,
    })
}

/// Its name is like `com.amazonaws.us-west-2.s3`.
fn prefix_list(list: &ec2::PrefixList) -> Option<(String, PrefixList)> {
    let service = match list.prefix_list_name()?.rsplit('.').next()? {
        "s3" | "s3express" => GatewayService::S3,
        "dynamodb" => GatewayService::Dynamodb,
        _ => return None,
    };
    let ranges = list.cidrs().iter().filter_map(|range| range.parse().ok()).collect();
    Some((list.prefix_list_id.clone()?, PrefixList { service, ranges }))
}
