//! The rules of ENIs' security groups. Only `explain` reads them.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::types::{IpPermission, NetworkInterface};
use podlane_abi::protocol;
use podlane_ipam::{Api, Failure};
use podlane_messages::predictions::{GroupRule, SecurityGroup};

use super::{Cloud, failure};

impl Cloud {
    /// The groups of each of these ENIs.
    pub async fn security_groups(
        &self,
        enis: Vec<String>,
    ) -> Result<BTreeMap<String, Vec<SecurityGroup>>, Failure> {
        let request = self.ec2.describe_network_interfaces().set_network_interface_ids(Some(enis));
        let enis = self.call(Api::DescribeNetworkInterfaces, request.send()).await?;
        let ids_of = |eni: &NetworkInterface| -> Vec<_> {
            eni.groups().iter().filter_map(|group| group.group_id.clone()).collect()
        };
        let ids: BTreeSet<_> = enis.network_interfaces().iter().flat_map(ids_of).collect();
        let request = self.ec2.describe_security_groups().set_group_ids(Some(Vec::from_iter(ids)));
        let described =
            Box::pin(request.send()).await.map_err(|error| failure::classify(&error))?;
        let group = |id: String| {
            let found = described.security_groups().iter().find(|it| it.group_id() == Some(&id))?;
            let [ingress, egress] = [found.ip_permissions(), found.ip_permissions_egress()]
                .map(|permissions| permissions.iter().filter_map(rule).collect());
            Some(SecurityGroup { id, ingress, egress })
        };
        let with_groups = |eni: &NetworkInterface| {
            let groups = ids_of(eni).into_iter().map(group).collect::<Option<_>>()?;
            Some((eni.network_interface_id.clone()?, groups))
        };
        Ok(enis.network_interfaces().iter().filter_map(with_groups).collect())
    }
}

/// `None` for a rule that covers neither TCP nor UDP.
fn rule(permission: &IpPermission) -> Option<GroupRule> {
    let protocol = match permission.ip_protocol()? {
        "-1" => None,
        "tcp" | "6" => Some(protocol::TCP),
        "udp" | "17" => Some(protocol::UDP),
        _ => return None,
    };
    let port = |port: Option<i32>| u16::try_from(port?).ok().filter(|_| protocol.is_some());
    let ipv4 = permission.ip_ranges().iter().map(|range| range.cidr_ip());
    let ipv6 = permission.ipv6_ranges().iter().map(|range| range.cidr_ipv6());
    Some(GroupRule {
        protocol,
        ports: port(permission.from_port).unwrap_or(0)
            ..=port(permission.to_port).unwrap_or(u16::MAX),
        ranges: ipv4.chain(ipv6).filter_map(|range| range?.parse().ok()).collect(),
        groups: permission
            .user_id_group_pairs()
            .iter()
            .filter_map(|it| it.group_id.clone())
            .collect(),
        has_prefix_list: !permission.prefix_list_ids().is_empty(),
    })
}
