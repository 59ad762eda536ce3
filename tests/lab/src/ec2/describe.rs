//! The describe calls: each is a listing, with the same selection, filters and paging.

use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::{query::Query, routes};
use crate::cloud::{
    ACCOUNT, Allow, Cloud, Eni, Phase, Refusal, VPC_ID, attached_to, options, refuse,
};
use crate::{InstanceType, Tags};

pub struct Listing {
    pub action: &'static str,
    /// The parameter that selects items, the field that it names, and the error for a missing one.
    pub ids: (&'static str, &'static str, &'static str),
    /// The element that holds the items.
    set: &'static str,
    /// Each filter, with the path of the field that it tests.
    filters: &'static [(&'static str, &'static str)],
    items: fn(&Cloud) -> Vec<Value>,
}

pub const LISTINGS: [Listing; 9] = [
    Listing {
        action: "DescribeNetworkInterfaces",
        ids: ("NetworkInterfaceId", "networkInterfaceId", "InvalidNetworkInterfaceID.NotFound"),
        set: "networkInterfaceSet",
        filters: &[
            ("addresses.private-ip-address", "privateIpAddressesSet/privateIpAddress"),
            ("attachment.attachment-id", "attachment/attachmentId"),
            ("attachment.delete-on-termination", "attachment/deleteOnTermination"),
            ("attachment.device-index", "attachment/deviceIndex"),
            ("attachment.instance-id", "attachment/instanceId"),
            ("attachment.status", "attachment/status"),
            ("availability-zone", "availabilityZone"),
            ("description", "description"),
            ("group-id", "groupSet/groupId"),
            ("interface-type", "interfaceType"),
            ("mac-address", "macAddress"),
            ("network-interface-id", "networkInterfaceId"),
            ("private-ip-address", "privateIpAddress"),
            ("status", "status"),
            ("subnet-id", "subnetId"),
            ("tag-key", "tagSet/key"),
            ("vpc-id", "vpcId"),
        ],
        items: |cloud| cloud.described().values().map(|eni| interface(cloud, eni)).collect(),
    },
    Listing {
        action: "DescribeInstances",
        ids: ("InstanceId", "instancesSet/instanceId", "InvalidInstanceID.NotFound"),
        set: "reservationSet",
        filters: &[
            ("instance-id", "instancesSet/instanceId"),
            ("instance-type", "instancesSet/instanceType"),
        ],
        items: reservations,
    },
    Listing {
        action: "DescribeInstanceTypes",
        ids: ("InstanceType", "instanceType", "InvalidInstanceType"),
        set: "instanceTypeSet",
        filters: &[("instance-type", "instanceType"), ("hypervisor", "hypervisor")],
        items: |_| InstanceType::ALL.iter().map(instance_type).collect(),
    },
    Listing {
        action: "DescribeSubnets",
        ids: ("SubnetId", "subnetId", "InvalidSubnetID.NotFound"),
        set: "subnetSet",
        filters: &[
            ("availability-zone", "availabilityZone"),
            ("cidr-block", "cidrBlock"),
            ("state", "state"),
            ("subnet-id", "subnetId"),
            ("tag-key", "tagSet/key"),
            ("vpc-id", "vpcId"),
        ],
        items: subnets,
    },
    Listing {
        action: "DescribeSecurityGroups",
        ids: ("GroupId", "groupId", "InvalidGroup.NotFound"),
        set: "securityGroupInfo",
        filters: &[
            ("group-id", "groupId"),
            ("group-name", "groupName"),
            ("tag-key", "tagSet/key"),
            ("vpc-id", "vpcId"),
        ],
        items: |cloud| cloud.security_groups.iter().map(|it| security_group(cloud, it)).collect(),
    },
    Listing {
        action: "DescribeRouteTables",
        ids: ("RouteTableId", "routeTableId", "InvalidRouteTableID.NotFound"),
        set: "routeTableSet",
        filters: &[
            ("association.main", "associationSet/main"),
            ("association.subnet-id", "associationSet/subnetId"),
            ("vpc-id", "vpcId"),
        ],
        items: routes::route_tables,
    },
    Listing {
        action: "DescribeNatGateways",
        ids: ("NatGatewayId", "natGatewayId", "NatGatewayNotFound"),
        set: "natGatewaySet",
        filters: &[("state", "state"), ("subnet-id", "subnetId"), ("vpc-id", "vpcId")],
        items: routes::nat_gateways,
    },
    Listing {
        action: "DescribePrefixLists",
        ids: ("PrefixListId", "prefixListId", "InvalidPrefixListID.NotFound"),
        set: "prefixListSet",
        filters: &[("prefix-list-id", "prefixListId"), ("prefix-list-name", "prefixListName")],
        items: routes::prefix_lists,
    },
    Listing {
        action: "DescribeTags",
        ids: ("", "", ""),
        set: "tagSet",
        filters: &[
            ("key", "key"),
            ("resource-id", "resourceId"),
            ("resource-type", "resourceType"),
            ("value", "value"),
        ],
        items: all_tags,
    },
];

/// A group that was made without rules admits everything, and every group lets everything out.
fn security_group(cloud: &Cloud, (id, name): (&String, &String)) -> Value {
    let everything = json!([{"ipProtocol": "-1", "ipRanges": [{"cidrIp": "0.0.0.0/0"}], "ipv6Ranges": [{"cidrIpv6": "::/0"}]}]);
    let permission = |Allow { source, port }: &Allow| {
        let (set, item) = match cloud.group(source) {
            Some(group) => ("groups", json!({"groupId": group})),
            None if source.contains(':') => ("ipv6Ranges", json!({"cidrIpv6": source})),
            None => ("ipRanges", json!({"cidrIp": source})),
        };
        json!({"ipProtocol": "tcp", "fromPort": port, "toPort": port, set: [item]})
    };
    let ingress = cloud.group_rules.get(id).map(|rules| rules.iter().map(permission).collect());
    json!({
        "groupId": id, "groupName": name, "vpcId": VPC_ID, "ownerId": ACCOUNT,
        "ipPermissions": ingress.unwrap_or(everything.clone()), "ipPermissionsEgress": everything,
    })
}

impl Listing {
    pub fn answer(
        &self,
        cloud: &Cloud,
        query: Query,
        longest_page: usize,
    ) -> Result<Value, Refusal> {
        let mut items = self.select((self.items)(cloud), query)?;
        for (index, name) in query.column::<String>("Filter", ".Name")?.iter().enumerate() {
            self.filter(
                &mut items,
                name,
                &query.list::<String>(&format!("Filter.{}.Value", index + 1))?,
            )?;
        }
        let most = if self.action == "DescribeRouteTables" { 100 } else { 1000 };
        let size = match query.optional::<usize>("MaxResults")? {
            None => usize::MAX,
            Some(size) if (5..=most).contains(&size) => size.min(longest_page),
            Some(size) => {
                return refuse(
                    "InvalidParameterValue",
                    format!("MaxResults is {size}, not 5 to {most}"),
                );
            }
        };
        let start =
            match query.0.get("NextToken").map(|token| token.strip_prefix("from-")?.parse().ok()) {
                None => 0,
                Some(Some(start)) => start,
                Some(None) => {
                    return refuse("InvalidPaginationToken", "The pagination token is not valid");
                }
            };
        let rest = items.get(start..).unwrap_or_default();
        let next = (rest.len() > size).then(|| format!("from-{}", start + size));
        Ok(json!({self.set: rest[..size.min(rest.len())], "nextToken": next}))
    }

    fn select(&self, mut items: Vec<Value>, query: Query) -> Result<Vec<Value>, Refusal> {
        let (parameter, path, not_found) = self.ids;
        let ids: Vec<String> = query.list(parameter)?;
        if ids.is_empty() {
            return Ok(items);
        }
        if query.0.contains_key("MaxResults") {
            return refuse(
                "InvalidParameterCombination",
                format!("{parameter} cannot be used with MaxResults"),
            );
        }
        items.retain(|item| values(item, path).iter().any(|id| ids.contains(id)));
        match ids.iter().find(|id| !items.iter().any(|item| values(item, path).contains(id))) {
            Some(id) => refuse(not_found, format!("The ID '{id}' does not exist")),
            None => Ok(items),
        }
    }

    fn filter(
        &self,
        items: &mut Vec<Value>,
        name: &str,
        patterns: &[String],
    ) -> Result<(), Refusal> {
        let matches =
            |value: &str| patterns.iter().any(|pattern| WildMatch::new(pattern).matches(value));
        if let Some(key) = name.strip_prefix("tag:") {
            items.retain(|item| {
                let tagged = item.pointer("/instancesSet/0").unwrap_or(item);
                let mut tags = tagged["tagSet"].as_array().into_iter().flatten();
                tags.any(|tag| tag["key"] == key && tag["value"].as_str().is_some_and(matches))
            });
        } else if let Some((_, path)) = self.filters.iter().find(|(known, _)| *known == name) {
            items.retain(|item| values(item, path).iter().any(|value| matches(value)));
        } else {
            return refuse("InvalidParameterValue", format!("The filter '{name}' is invalid"));
        }
        Ok(())
    }
}

/// The values at a path, through any arrays on the way.
fn values(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().flat_map(|item| values(item, path)).collect(),
        Value::Object(_) => {
            let (field, rest) = path.split_once('/').unwrap_or((path, ""));
            values(&value[field], rest)
        }
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

fn tag_set(tags: &Tags) -> Value {
    tags.iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}

pub fn interface(cloud: &Cloud, eni: &Eni) -> Value {
    let attachment = eni.attachment.as_ref().map(|attachment| {
        json!({
            "attachmentId": attachment.id,
            "instanceId": attachment.instance,
            "instanceOwnerId": ACCOUNT,
            "deviceIndex": attachment.device_index,
            "networkCardIndex": attachment.card,
            "deleteOnTermination": attachment.delete_on_termination,
            "enaQueueCount": attachment.options.get(options::QUEUES),
            "enaSrdSpecification": attachment.options.get(options::EXPRESS).map(|is_on| json!({
                "enaSrdEnabled": is_on,
                "enaSrdUdpSpecification": {"enaSrdUdpEnabled": attachment.options.get(options::EXPRESS_UDP)},
            })),
            "status": match attachment.phase {
                Phase::Attaching(_) => "attaching",
                Phase::Attached => "attached",
                Phase::Detaching(_) => "detaching",
            },
        })
    });
    let address =
        |address| json!({"privateIpAddress": address, "primary": address == &eni.primary_ip});
    let group = |id: &String| json!({"groupId": id, "groupName": cloud.security_groups[id]});
    let own_ipv4 = (!eni.lacks_ipv4).then_some(&eni.primary_ip);
    let timeouts = &eni.tracking_timeouts;
    json!({
        "networkInterfaceId": eni.id,
        "subnetId": eni.subnet,
        "vpcId": VPC_ID,
        "ownerId": ACCOUNT,
        "availabilityZone": cloud.subnets[&eni.subnet].zone,
        "description": eni.description,
        "interfaceType": eni.interface_type,
        "status": if attachment.is_some() || eni.branch.is_some() { "in-use" } else { "available" },
        "attachment": attachment,
        "macAddress": eni.mac,
        "requesterManaged": false,
        "sourceDestCheck": true,
        "privateIpAddress": own_ipv4,
        "ipv6AddressesSet": eni.ipv6.iter().map(|address| json!({"ipv6Address": address})).collect::<Value>(),
        "ipv6PrefixSet": eni.ipv6_prefixes.iter().map(|prefix| json!({"ipv6Prefix": prefix})).collect::<Value>(),
        "privateIpAddressesSet": own_ipv4.into_iter().chain(&eni.addresses).map(address).collect::<Value>(),
        "ipv4PrefixSet": eni.prefixes.iter().map(|prefix| json!({"ipv4Prefix": prefix})).collect::<Value>(),
        "groupSet": eni.security_groups.iter().map(group).collect::<Value>(),
        "tagSet": tag_set(&eni.tags),
        "connectionTrackingConfiguration": (!timeouts.is_empty()).then(|| json!({
            "tcpEstablishedTimeout": timeouts.get("TcpEstablishedTimeout"),
            "udpStreamTimeout": timeouts.get("UdpStreamTimeout"),
            "udpTimeout": timeouts.get("UdpTimeout"),
        })),
    })
}

fn reservations(cloud: &Cloud) -> Vec<Value> {
    let described = cloud.instances.iter().map(|instance| {
        let mut enis: Vec<_> =
            attached_to(cloud.described(), &instance.id).into_iter().map(|eni| interface(cloud, eni)).collect();
        // An instance's description leaves out the tags of its ENIs.
        for eni in &mut enis {
            eni["tagSet"].take();
        }
        json!({"reservationId": instance.id.replace("i-", "r-"), "ownerId": ACCOUNT, "instancesSet": [{
            "instanceId": instance.id,
            "instanceType": instance.limits.name,
            "instanceState": {"code": 16, "name": "running"},
            "placement": {"availabilityZone": instance.zone},
            "privateIpAddress": instance.primary_ip,
            "subnetId": enis[0]["subnetId"],
            "groupSet": enis[0]["groupSet"],
            "vpcId": VPC_ID,
            "networkInterfaceSet": enis,
            "tagSet": tag_set(&instance.tags),
        }]})
    });
    described.collect()
}

fn instance_type(limits: &InstanceType) -> Value {
    let card = |index| json!({"networkCardIndex": index, "maximumNetworkInterfaces": limits.enis_per_card, "maximumEnaQueueCountPerInterface": limits.most_queues});
    json!({
        "instanceType": limits.name,
        "hypervisor": limits.hypervisor,
        "bareMetal": limits.hypervisor.is_none(),
        "vCpuInfo": {"defaultVCpus": limits.vcpus},
        "memoryInfo": {"sizeInMiB": limits.memory_mib},
        "networkInfo": {
            "maximumNetworkInterfaces": limits.network_cards * limits.enis_per_card,
            "maximumNetworkCards": limits.network_cards,
            "defaultNetworkCardIndex": 0,
            "networkCards": (0..limits.network_cards).map(card).collect::<Value>(),
            "ipv4AddressesPerInterface": limits.ips_per_eni,
            "enaSrdSupported": limits.has_ena_express,
            "flexibleEnaQueuesSupport": if limits.most_queues.is_some() { "supported" } else { "unsupported" },
            "encryptionInTransitSupported": limits.encrypts,
            "connectionTrackingConfiguration": {"defaultTcpEstablishedTimeout": limits.tcp_timeout},
        },
    })
}

fn subnets(cloud: &Cloud) -> Vec<Value> {
    let described = cloud.subnets.values().map(|subnet| {
        json!({
            "subnetId": subnet.id,
            "vpcId": VPC_ID,
            "ownerId": ACCOUNT,
            "state": "available",
            "cidrBlock": subnet.cidr,
            "availabilityZone": subnet.zone,
            "availabilityZoneId": format!("usw2-az{}", subnet.zone.bytes().last().unwrap_or(b'a') % 32),
            "ipv6CidrBlockAssociationSet": subnet.ipv6.map(|range| [json!({"ipv6CidrBlock": range, "ipv6CidrBlockState": {"state": "associated"}})]),
            "availableIpAddressCount": cloud.free(subnet).0.len(),
            "tagSet": tag_set(&subnet.tags),
        })
    });
    described.collect()
}

fn all_tags(cloud: &Cloud) -> Vec<Value> {
    let instances =
        cloud.instances.iter().map(|instance| ("instance", &instance.id, &instance.tags));
    let enis = cloud.described().values().map(|eni| ("network-interface", &eni.id, &eni.tags));
    let subnets = cloud.subnets.values().map(|subnet| ("subnet", &subnet.id, &subnet.tags));
    let described = instances.chain(enis).chain(subnets).flat_map(|(kind, id, tags)| {
        tags.iter().map(move |(key, value)| json!({"resourceType": kind, "resourceId": id, "key": key, "value": value}))
    });
    described.collect()
}
