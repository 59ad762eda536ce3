//! The calls that change something.

use serde_json::{Value, json};

use super::describe::interface;
use super::query::Query;
use crate::cloud::{AddressRequest, Cloud, NewEni, Refusal, options, refuse};

type Outcome = Result<Value, Refusal>;

pub struct Mutation {
    pub action: &'static str,
    /// The parameters that the action accepts. Any other is refused. As in EC2, assigning and
    /// unassigning have no dry run.
    pub parameters: &'static str,
    pub apply: fn(&mut Cloud, Query) -> Outcome,
}

pub const MUTATIONS: [Mutation; 9] = [
    Mutation {
        action: "CreateNetworkInterface",
        parameters: "DryRun ClientToken SubnetId Description InterfaceType SecurityGroupId TagSpecification \
                     ConnectionTrackingSpecification SecondaryPrivateIpAddressCount Ipv4PrefixCount Ipv6PrefixCount",
        apply: create,
    },
    Mutation {
        action: "AttachNetworkInterface",
        parameters: "DryRun NetworkInterfaceId InstanceId DeviceIndex NetworkCardIndex EnaSrdSpecification EnaQueueCount",
        apply: attach,
    },
    Mutation {
        action: "DetachNetworkInterface",
        parameters: "DryRun AttachmentId Force",
        apply: detach,
    },
    Mutation {
        action: "DeleteNetworkInterface",
        parameters: "DryRun NetworkInterfaceId",
        apply: delete,
    },
    Mutation {
        action: "AssignPrivateIpAddresses",
        parameters: "NetworkInterfaceId SecondaryPrivateIpAddressCount Ipv4PrefixCount PrivateIpAddress Ipv4Prefix",
        apply: assign,
    },
    Mutation {
        action: "AssignIpv6Addresses",
        parameters: "NetworkInterfaceId Ipv6PrefixCount Ipv6Addresses",
        apply: assign_ipv6,
    },
    Mutation {
        action: "UnassignPrivateIpAddresses",
        parameters: "NetworkInterfaceId PrivateIpAddress Ipv4Prefix",
        apply: unassign,
    },
    Mutation {
        action: "ModifyNetworkInterfaceAttribute",
        parameters: "DryRun NetworkInterfaceId Attachment SecurityGroupId Description ConnectionTrackingSpecification EnaSrdSpecification",
        apply: modify,
    },
    Mutation { action: "CreateTags", parameters: "DryRun ResourceId Tag", apply: create_tags },
];

fn done() -> Value {
    json!({"return": true})
}

fn eni_id(query: Query) -> Result<String, Refusal> {
    query.required("NetworkInterfaceId")
}

/// A call asks for addresses or for prefixes, by count or by name, and in one way only.
fn wanted(query: Query) -> Result<Option<AddressRequest>, Refusal> {
    let count =
        |name| Ok::<_, Refusal>(query.optional::<std::num::NonZeroUsize>(name)?.map(usize::from));
    let ways = [
        count("SecondaryPrivateIpAddressCount")?.map(AddressRequest::AddressCount),
        count("Ipv4PrefixCount")?.map(AddressRequest::PrefixCount),
        Some(query.list("PrivateIpAddress")?)
            .filter(|list| !list.is_empty())
            .map(AddressRequest::Addresses),
        Some(query.list("Ipv4Prefix")?)
            .filter(|list| !list.is_empty())
            .map(AddressRequest::Prefixes),
    ];
    let mut ways = ways.into_iter().flatten();
    match (ways.next(), ways.next()) {
        (wanted, None) => Ok(wanted),
        _ => refuse(
            "InvalidParameterCombination",
            "Specify one of addresses, prefixes, or a count of either",
        ),
    }
}

fn create(cloud: &mut Cloud, query: Query) -> Outcome {
    if query
        .0
        .get("TagSpecification.1.ResourceType")
        .is_some_and(|kind| kind != "network-interface")
    {
        return refuse(
            "InvalidParameterValue",
            "Only a network-interface can be tagged by this call",
        );
    }
    let description: String = query.optional("Description")?.unwrap_or_default();
    if description.len() > 255 {
        return refuse("InvalidParameterValue", "The description is longer than 255 characters");
    }
    options::check_timeouts(&query.fields("ConnectionTrackingSpecification"), None)?;
    let ipv6_prefixes = query.optional("Ipv6PrefixCount")?.unwrap_or(0);
    let subnet = cloud.subnets.get(&query.required::<String>("SubnetId")?);
    if ipv6_prefixes > 0 && subnet.is_some_and(|it| it.ipv6.is_none()) {
        return refuse("InvalidParameterValue", "The subnet has no IPv6 CIDR block");
    }
    let id = cloud.create(NewEni {
        subnet: query.required("SubnetId")?,
        interface_type: query.optional("InterfaceType")?.unwrap_or_else(|| "interface".into()),
        description,
        wants_ipv6: false,
        security_groups: query.list("SecurityGroupId")?,
        tracking_timeouts: query.fields("ConnectionTrackingSpecification"),
        tags: query.tags("TagSpecification.1.Tag")?,
        wanted: wanted(query)?.unwrap_or(AddressRequest::AddressCount(0)),
    })?;
    cloud.add_ipv6_prefixes(&id, ipv6_prefixes);
    let mut described = interface(cloud, &cloud.enis[&id]);
    described["status"] = "pending".into();
    Ok(json!({"networkInterface": described, "clientToken": query.0.get("ClientToken")}))
}

fn attach(cloud: &mut Cloud, query: Query) -> Outcome {
    let (id, instance) = (eni_id(query)?, query.required::<String>("InstanceId")?);
    let card = query.optional("NetworkCardIndex")?.unwrap_or(0);
    let (timeouts, limits) =
        (cloud.eni(&id)?.tracking_timeouts.clone(), cloud.instance(&instance)?.limits);
    let mut wanted = query.fields("EnaSrdSpecification");
    wanted.extend(query.optional(options::QUEUES)?.map(|count| (options::QUEUES.into(), count)));
    options::check_attachment(&wanted, &limits)?;
    options::check_timeouts(&timeouts, Some(&limits))?;
    let attachment = cloud.attach(&id, &instance, card, query.required("DeviceIndex")?)?;
    attachment.options = wanted;
    Ok(json!({"attachmentId": attachment.id, "networkCardIndex": card}))
}

fn detach(cloud: &mut Cloud, query: Query) -> Outcome {
    let id = cloud.eni_by_attachment(&query.required::<String>("AttachmentId")?)?.id.clone();
    cloud.detach(&id, cloud.now + cloud.timing.detach)?;
    Ok(done())
}

fn delete(cloud: &mut Cloud, query: Query) -> Outcome {
    cloud.delete(&eni_id(query)?)?;
    Ok(done())
}

/// The lab assigns only prefixes. A single address is refused as one outside the subnet would be.
fn assign_ipv6(cloud: &mut Cloud, query: Query) -> Outcome {
    let id = eni_id(query)?;
    if let Some(address) = query.list::<String>("Ipv6Addresses")?.first() {
        return refuse("InvalidParameterValue", format!("Address {address} is not in the subnet"));
    }
    let prefixes = cloud.assign_ipv6_prefixes(&id, query.required("Ipv6PrefixCount")?)?;
    Ok(json!({"networkInterfaceId": id, "assignedIpv6PrefixSet": prefixes}))
}

fn assign(cloud: &mut Cloud, query: Query) -> Outcome {
    let Some(wanted) = wanted(query)? else {
        return refuse("MissingParameter", "Nothing to assign was specified");
    };
    let id = eni_id(query)?;
    let (addresses, prefixes) = cloud.assign(&id, wanted)?;
    Ok(json!({
        "networkInterfaceId": id,
        "assignedPrivateIpAddressesSet": addresses.iter().map(|ip| json!({"privateIpAddress": ip})).collect::<Value>(),
        "assignedIpv4PrefixSet": prefixes.iter().map(|prefix| json!({"ipv4Prefix": prefix})).collect::<Value>(),
        "return": true,
    }))
}

fn unassign(cloud: &mut Cloud, query: Query) -> Outcome {
    let (addresses, prefixes) = (query.list("PrivateIpAddress")?, query.list("Ipv4Prefix")?);
    if addresses.is_empty() && prefixes.is_empty() {
        return refuse("MissingParameter", "Nothing to unassign was specified");
    }
    cloud.unassign(&eni_id(query)?, &addresses, &prefixes)?;
    Ok(done())
}

fn modify(cloud: &mut Cloud, query: Query) -> Outcome {
    let attributes = [
        "Attachment",
        "SecurityGroupId",
        "Description",
        "ConnectionTrackingSpecification",
        "EnaSrdSpecification",
    ];
    let named: Vec<_> =
        attributes.into_iter().filter(|name| !query.fields(name).is_empty()).collect();
    let groups = query.list("SecurityGroupId")?;
    cloud.check_security_groups(&groups)?;
    let instance = cloud.eni(&eni_id(query)?)?.attachment.as_ref().map(|it| it.instance.clone());
    let limits = instance.map(|id| cloud.instance(&id).map(|it| it.limits)).transpose()?;
    let eni = cloud.eni(&eni_id(query)?)?;
    match named[..] {
        ["Attachment"] => {
            let id: String = query.required("Attachment.AttachmentId")?;
            let Some(attachment) = eni.attachment.as_mut().filter(|attachment| attachment.id == id)
            else {
                return refuse(
                    "InvalidAttachmentID.NotFound",
                    format!("Interface attachment '{id}' does not exist"),
                );
            };
            attachment.delete_on_termination = query.required("Attachment.DeleteOnTermination")?;
        }
        ["SecurityGroupId"] => eni.security_groups = groups,
        ["Description"] => eni.description = query.required("Description.Value")?,
        [express @ "EnaSrdSpecification"] => {
            let Some((attachment, limits)) = eni.attachment.as_mut().zip(limits) else {
                return refuse(
                    "InvalidParameterValue",
                    "ENA Express is a setting of an attachment",
                );
            };
            options::check_attachment(&query.fields(express), &limits)?;
            attachment.options.extend(query.fields(express));
        }
        [timeouts] => {
            options::check_timeouts(&query.fields(timeouts), limits.as_ref())?;
            eni.tracking_timeouts = query.fields(timeouts);
        }
        _ => {
            return refuse(
                "InvalidParameterCombination",
                "Exactly one attribute can be modified at a time",
            );
        }
    }
    Ok(done())
}

fn create_tags(cloud: &mut Cloud, query: Query) -> Outcome {
    let (ids, tags) = (query.list::<String>("ResourceId")?, query.tags("Tag")?);
    if ids.is_empty() || tags.is_empty() {
        return refuse("MissingParameter", "The request must contain resources and tags");
    }
    for id in &ids {
        if cloud.eni(id)?.tags.keys().filter(|key| !tags.contains_key(*key)).count() + tags.len()
            > 50
        {
            return refuse("TagLimitExceeded", "A resource has at most 50 tags");
        }
    }
    for id in &ids {
        cloud.eni(id)?.tags.extend(tags.clone());
    }
    Ok(done())
}
