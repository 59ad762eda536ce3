//! Between the SDK's types, in which every field is optional, and the planner's.

use std::{collections::BTreeMap, net::Ipv4Addr, str::FromStr};

use aws_sdk_ec2::{
    primitives::{DateTime, DateTimeFormat},
    types::{
        AttachmentStatus, ConnectionTrackingSpecificationRequest, EnaSrdSpecification,
        EnaSrdUdpSpecification, Filter, FlexibleEnaQueuesSupport, InstanceTypeHypervisor,
        InstanceTypeInfo, Ipv4PrefixSpecification, NetworkInfo, NetworkInterface,
        NetworkInterfaceType, ResourceType, Subnet, Tag, TagSpecification,
    },
};
use ipnet::Ipv4Net;
use podlane_ipam::{
    Attachment, EnaExpress, EniKind, EniView, Failure, Features, Limits, NetworkCard, SubnetView,
    TrackingTimeouts, tags,
};

/// A reply that cannot be read says nothing about what the call did.
fn lacks(what: &str) -> Failure {
    Failure::Unreachable(format!("the reply has no valid {what}"))
}

pub(super) fn parse<T: FromStr>(text: Option<&str>, what: &str) -> Result<T, Failure> {
    text.and_then(|text| text.parse().ok()).ok_or_else(|| lacks(what))
}

fn number<N, T: TryFrom<N>>(number: Option<N>, what: &str) -> Result<T, Failure> {
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| lacks(what))
}

pub(super) fn signed(number: u32) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

pub(super) fn filter(name: &str, value: &str) -> Filter {
    Filter::builder().name(name).values(value).build()
}

fn tag_map(tags: &[Tag]) -> BTreeMap<String, String> {
    let pair =
        |tag: &Tag| Some((tag.key()?.to_owned(), tag.value().unwrap_or_default().to_owned()));
    tags.iter().filter_map(pair).collect()
}

pub(super) fn eni_tags(map: &BTreeMap<String, String>, created_at: u64) -> TagSpecification {
    let time = DateTime::from_secs(created_at.cast_signed()).fmt(DateTimeFormat::DateTime).ok();
    let mut all = map.clone();
    all.extend(time.map(|time| (tags::CREATED_AT.to_owned(), time)));
    TagSpecification::builder()
        .resource_type(ResourceType::NetworkInterface)
        .set_tags(Some(tag_list(&all)))
        .build()
}

pub(super) fn tag_list(map: &BTreeMap<String, String>) -> Vec<Tag> {
    map.iter().map(|(key, value)| Tag::builder().key(key).value(value).build()).collect()
}

pub(super) fn blocks<'a>(
    addresses: impl Iterator<Item = Option<&'a str>>,
    prefixes: &[Ipv4PrefixSpecification],
) -> Result<Vec<Ipv4Net>, Failure> {
    let singles = addresses.map(|text| parse::<Ipv4Addr>(text, "address").map(Ipv4Net::from));
    singles.chain(prefixes.iter().map(|prefix| parse(prefix.ipv4_prefix(), "prefix"))).collect()
}

pub(super) fn eni(eni: &NetworkInterface, subnet: Ipv4Net) -> Result<EniView, Failure> {
    let own = eni.private_ip_address();
    let listed = eni.private_ip_addresses().iter().map(|entry| entry.private_ip_address());
    let groups = eni.groups().iter().map(|group| parse(group.group_id(), "security group"));
    let ipv6_prefixes = eni.ipv6_prefixes().iter().map(|it| parse(it.ipv6_prefix(), "IPv6 prefix"));
    let tags = tag_map(eni.tag_set());
    let created_at = tags.get(tags::CREATED_AT).and_then(|text| {
        DateTime::from_str(text, DateTimeFormat::DateTimeWithOffset).ok()?.secs().try_into().ok()
    });
    let tracking = eni.connection_tracking_configuration().map(|timeouts| TrackingTimeouts {
        tcp_established: timeouts.tcp_established_timeout(),
        udp_stream: timeouts.udp_stream_timeout(),
        udp: timeouts.udp_timeout(),
    });
    Ok(EniView {
        id: parse(eni.network_interface_id(), "ENI id")?,
        mac: parse(eni.mac_address(), "MAC address")?,
        // An EFA-only interface has none.
        address: own.map_or(Ok(Ipv4Addr::UNSPECIFIED), |_| parse(own, "primary address"))?,
        subnet_id: parse(eni.subnet_id(), "subnet id")?,
        subnet,
        blocks: blocks(listed.filter(|&address| address != own), eni.ipv4_prefixes())?,
        security_groups: groups.collect::<Result<_, _>>()?,
        tracking: tracking.unwrap_or_default(),
        express: express(eni).unwrap_or_default(),
        attachment: attachment(eni)?,
        tags,
        created_at,
        kind: match eni.interface_type() {
            None | Some(NetworkInterfaceType::Interface) => EniKind::Plain,
            Some(NetworkInterfaceType::Efa) => EniKind::Efa,
            Some(NetworkInterfaceType::Trunk) => EniKind::Trunk,
            Some(_) => EniKind::Special,
        },
        card: number(eni.attachment().and_then(|it| it.network_card_index).or(Some(0)), "card")?,
        ipv6_prefixes: ipv6_prefixes.collect::<Result<_, _>>()?,
    })
}

fn express(eni: &NetworkInterface) -> Option<EnaExpress> {
    let setting =
        eni.attachment()?.ena_srd_specification().filter(|it| it.ena_srd_enabled == Some(true))?;
    let has_udp =
        setting.ena_srd_udp_specification().is_some_and(|it| it.ena_srd_udp_enabled == Some(true));
    Some(if has_udp { EnaExpress::TcpAndUdp } else { EnaExpress::Tcp })
}

pub(super) fn express_request(express: EnaExpress) -> EnaSrdSpecification {
    let udp =
        EnaSrdUdpSpecification::builder().ena_srd_udp_enabled(express == EnaExpress::TcpAndUdp);
    EnaSrdSpecification::builder()
        .ena_srd_enabled(express != EnaExpress::Disabled)
        .ena_srd_udp_specification(udp.build())
        .build()
}

pub(super) fn tracking_request(
    timeouts: TrackingTimeouts,
) -> ConnectionTrackingSpecificationRequest {
    ConnectionTrackingSpecificationRequest::builder()
        .set_tcp_established_timeout(timeouts.tcp_established)
        .set_udp_stream_timeout(timeouts.udp_stream)
        .set_udp_timeout(timeouts.udp)
        .build()
}

fn attachment(eni: &NetworkInterface) -> Result<Option<Attachment>, Failure> {
    let leaving = [AttachmentStatus::Detaching, AttachmentStatus::Detached];
    let live =
        eni.attachment().filter(|a| a.status().is_none_or(|status| !leaving.contains(status)));
    let Some(attachment) = live else { return Ok(None) };
    Ok(Some(Attachment {
        id: parse(attachment.attachment_id(), "attachment id")?,
        device_index: number(attachment.device_index(), "device index")?,
        delete_on_termination: attachment.delete_on_termination().unwrap_or(false),
    }))
}

/// `None` for a subnet without IPv4.
pub(super) fn subnet(subnet: &Subnet) -> Option<SubnetView> {
    Some(SubnetView {
        id: subnet.subnet_id()?.parse().ok()?,
        range: subnet.cidr_block()?.parse().ok()?,
        free: subnet.available_ip_address_count()?.try_into().unwrap_or(0),
        tags: tag_map(subnet.tags()),
    })
}

pub(super) fn limits(info: &InstanceTypeInfo) -> Result<Limits, Failure> {
    let network = info.network_info().ok_or_else(|| lacks("network limits"))?;
    let card = network.default_network_card_index().unwrap_or(0);
    let default_card =
        network.network_cards().iter().find(|c| c.network_card_index() == Some(card));
    let enis = default_card.and_then(|card| card.maximum_network_interfaces);
    Ok(Limits {
        enis: number(enis.or(network.maximum_network_interfaces()), "ENI limit")?,
        ips_per_eni: number(network.ipv4_addresses_per_interface(), "address limit")?,
        network_card: number(Some(card), "network card")?,
        prefixes: info.hypervisor() != Some(&InstanceTypeHypervisor::Xen),
        vcpus: number(info.v_cpu_info().and_then(|cpus| cpus.default_v_cpus), "vCPU count")?,
        memory_mib: number(
            info.memory_info().and_then(|memory| memory.size_in_mib),
            "memory size",
        )?,
    })
}

pub(super) fn features(info: &InstanceTypeInfo) -> Option<Features> {
    let network = info.network_info()?;
    let has_flexible_queues =
        network.flexible_ena_queues_support() == Some(&FlexibleEnaQueuesSupport::Supported);
    let queues = network
        .network_cards()
        .iter()
        .filter_map(|card| card.maximum_ena_queue_count_per_interface)
        .min();
    Some(Features {
        ena_express: network.ena_srd_supported == Some(true),
        most_queues: queues.filter(|_| has_flexible_queues).and_then(|it| it.try_into().ok()),
        encrypts: network.encryption_in_transit_supported == Some(true),
        tcp_timeout: network
            .connection_tracking_configuration()
            .and_then(|it| it.default_tcp_established_timeout),
    })
}

/// The network cards apart from the default one.
pub(super) fn other_cards(info: &InstanceTypeInfo, default: u32) -> Vec<NetworkCard> {
    let cards = info.network_info().into_iter().flat_map(NetworkInfo::network_cards);
    let limits = cards.filter_map(|card| {
        Some(NetworkCard {
            index: card.network_card_index?.try_into().ok()?,
            enis: card.maximum_network_interfaces?.try_into().ok()?,
        })
    });
    limits.filter(|card| card.index != default).collect()
}
