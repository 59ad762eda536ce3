//! Whether each pod is on its network, and whether each network's subnets lead anywhere.

use podlane_abi::IpFamily;
use podlane_ipam::{Exit, NetworkName, SubnetId};
use podlane_messages::{output::joined, report::Placement};

use super::{Finding, ok, together, warn};
use crate::{
    cloud::Cloud,
    report::{NodeReport, Report},
    vpc_routes::VpcRoutes,
};

pub(super) async fn examine(
    report: &Report,
    node: &NodeReport,
    cloud: Option<&Cloud>,
    routes: &VpcRoutes<'_>,
) -> Finding {
    let mut findings = vec![placement(report, node)];
    let in_zone = match cloud {
        Some(cloud) => cloud.subnets(&node.instance).await.map_err(|failure| failure.to_string()),
        None => Err("EC2 cannot be asked".to_owned()),
    };
    let in_zone = match in_zone {
        Ok(subnets) => subnets,
        Err(cause) => {
            return together(
                findings
                    .into_iter()
                    .chain([warn(format!("the networks' subnets were not checked: {cause}"))]),
                "",
            );
        }
    };
    let families =
        [(IpFamily::V4, report.ip_family.has_ipv4()), (IpFamily::V6, report.ip_family.has_ipv6())];
    for (name, wanted) in
        node.networks.iter().filter_map(|it| Some((it.name, it.subnets.as_ref()?)))
    {
        let own: Vec<_> =
            in_zone.iter().filter(|it| wanted.include(&it.id, &it.tags)).map(|it| &it.id).collect();
        if own.is_empty() {
            let zone = &node.instance.zone;
            findings.push(warn(format!(
                "the network {name} has no subnet in {zone}, so none of its pods can start here"
            )));
        }
        for subnet in own {
            for (family, _) in families.into_iter().filter(|&(_, is_used)| is_used) {
                findings.push(way_out(
                    name,
                    subnet,
                    family,
                    routes.exit(subnet, family.any()).await,
                ));
            }
        }
    }
    together(findings, "")
}

fn placement(report: &Report, node: &NodeReport) -> Finding {
    let pods = |placement| -> Vec<_> {
        node.pods.iter().filter(|pod| pod.placement == placement).map(|pod| &pod.pod).collect()
    };
    let (outdated, unknown) = (pods(Placement::Outdated), pods(Placement::Unknown));
    let are_labels_old =
        report.watches.iter().any(|watch| watch.kind == "Namespace" && !watch.current);
    let findings = [
        (!outdated.is_empty()).then(|| format!("these pods started before their network changed, so replace them: {}", joined(outdated))),
        (are_labels_old || !unknown.is_empty())
            .then(|| "it is not known whether each pod is on its network, because the API server has not confirmed the namespaces' labels".to_owned()),
    ];
    together(findings.into_iter().flatten().map(warn), "every pod is on its network")
}

fn way_out(
    name: NetworkName,
    subnet: &SubnetId,
    family: IpFamily,
    exit: Result<Exit, String>,
) -> Finding {
    match exit {
        Ok(Exit::Nat { addresses, .. }) => {
            ok(format!("the outside sees the network {name} in {subnet} as {}", joined(addresses)))
        }
        Ok(Exit::Routed) => ok(format!(
            "{family} of the network {name} leaves {subnet} with its pods' own addresses"
        )),
        Ok(Exit::None(cause)) => {
            let gateway = family.pick("a NAT gateway", "an egress-only internet gateway");
            warn(format!(
                "the network {name} has no way out in {family}, because {subnet} has {cause}; route it to {gateway}"
            ))
        }
        Err(cause) => warn(format!("the {family} routes of {subnet} were not checked: {cause}")),
    }
}
