//! Whether each pod is on its network, and whether each network's subnets lead anywhere.

use podlane_abi::IpFamily;
use podlane_ipam::{Exit, Failure};
use podlane_messages::output::joined;

use super::{Finding, ok, together, warn};
use crate::{cloud::Cloud, report::NodeReport, settings::IpFamilies};

pub(super) async fn examine(
    node: &NodeReport,
    families: IpFamilies,
    cloud: Option<&Cloud>,
) -> Finding {
    let misplaced: Vec<_> =
        node.pods.iter().filter(|pod| pod.on_wrong_network).map(|pod| &pod.pod).collect();
    let placement = if misplaced.is_empty() {
        ok("every pod is on its network")
    } else {
        warn(format!(
            "these pods started before their network changed, so replace them: {}",
            joined(misplaced)
        ))
    };
    let subnets = match cloud {
        Some(cloud) => subnets(node, families, cloud).await.map_err(|failure| failure.to_string()),
        None => Err("EC2 cannot be asked".to_owned()),
    };
    let subnets = subnets.unwrap_or_else(|cause| {
        vec![warn(format!("the networks' subnets were not checked: {cause}"))]
    });
    together([placement].into_iter().chain(subnets), "")
}

async fn subnets(
    node: &NodeReport,
    families: IpFamilies,
    cloud: &Cloud,
) -> Result<Vec<Finding>, Failure> {
    let in_zone = cloud.subnets(&node.instance).await?;
    let topology = cloud.current_topology(&node.instance.vpc_id).await?;
    let family = if families.has_ipv4() { IpFamily::V4 } else { IpFamily::V6 };
    let mut findings = Vec::new();
    for (name, wanted) in
        node.networks.iter().filter_map(|it| Some((it.name, it.subnets.as_ref()?)))
    {
        let own: Vec<_> =
            in_zone.iter().filter(|it| wanted.include(&it.id, &it.tags)).map(|it| &it.id).collect();
        if own.is_empty() {
            findings.push(warn(format!(
                "the network {name} has no subnet in {}, so none of its pods can start here",
                node.instance.zone
            )));
        }
        findings.extend(own.into_iter().map(|subnet| match topology.exit(subnet.as_str(), family.any()) {
            Some(Exit::Nat { addresses, .. }) => ok(format!("the outside sees the network {name} in {subnet} as {}", joined(addresses))),
            Some(Exit::Routed) => ok(format!("the network {name} leaves {subnet} with its pods' own addresses")),
            Some(Exit::None(cause)) => warn(format!("the network {name} has no way out, because {subnet} has {cause}; route it to a NAT gateway")),
            None => warn(format!("the routes of {subnet} were not checked: {}", joined(topology.failures.values()))),
        }));
    }
    Ok(findings)
}
