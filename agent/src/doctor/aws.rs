//! The checks of IMDS, IAM and the subnet.

use anyhow::{Context, Result};
use podlane_ipam::{EniState, Failure, Housekeeping, Instance, Limit};
use podlane_messages::output::joined;

use super::{Checks, Finding, fail, hop_limit, ok, together, warn};
use crate::{
    cloud::{Cloud, Permission, PermissionVerdict},
    report::{NodeReport, Report},
    settings::{Environment, IpFamilies},
};

/// Fewer free addresses than a prefix has are reason to act.
const LOW: u32 = 16;
/// A busy account is no fault of the node's.
const THROTTLED: &str = "could not be tried, because EC2 is throttling this account";

/// Returns the connection, if EC2 answers on it.
pub(super) async fn examine(checks: &mut Checks, report: &Report) -> Option<Cloud> {
    let node = report.node.as_ref();
    let connect = async {
        let region = node.map(|node| node.instance.region.as_str());
        anyhow::Ok(Cloud::connect(&Environment::from_process()?, region).await?)
    };
    let cloud =
        connect.await.map_err(|error| checks.add("imds", fail(format!("{error:#}")))).ok()?;
    let advice = "the agent needs IMDSv2 to start: turn the instance's metadata endpoint on";
    let answer = cloud.instance_type().await;
    let is_there = answer.is_ok();
    checks.add(
        "imds",
        answer.map_or_else(
            |error| fail(format!("{error}; {advice}")),
            |kind| ok(format!("IMDSv2 answers, for an instance of type {kind}")),
        ),
    );
    if is_there {
        checks.add("imds-hop-limit", hop_limit::examine());
    }

    if cloud.is_imds_only {
        return None;
    }
    let instance = match node {
        Some(node) => node.instance.clone(),
        None => cloud
            .instance()
            .await
            .map_err(|error| checks.add("iam", fail(error.to_string())))
            .ok()?,
    };
    let housekeeping = node.map_or_else(Housekeeping::default, |node| node.housekeeping.clone());
    // A network's ENIs take the rights for IPv4, whatever family their pods have.
    let makes_enis = node.is_some_and(|node| !node.networks.is_empty());
    let families = if makes_enis && !report.ip_family.has_ipv4() {
        IpFamilies::Dual
    } else {
        report.ip_family
    };
    checks.add("iam", iam(cloud.probe_permissions(&instance, &housekeeping, families).await));
    if report.ip_family.has_ipv6() {
        checks.add("ipv6", ipv6(&instance, node));
    }
    if !report.ip_family.has_ipv4() {
        return Some(cloud);
    }
    let room = subnet(&cloud, &instance, node).await;
    let answers = room.is_ok();
    checks.attempt("subnet", room);
    answers.then_some(cloud)
}

fn ipv6(instance: &Instance, node: Option<&NodeReport>) -> Finding {
    let prefixes = node.and_then(|node| Some(&node.pool.ipv6.as_ref()?.prefixes));
    match (instance.obstacle_to_ipv6(), prefixes) {
        (Some(obstacle), _) => fail(obstacle),
        (None, None) => ok("the instance and its subnet can give pods IPv6 addresses"),
        (None, Some(prefixes)) if prefixes.is_empty() => {
            fail("the primary ENI has no IPv6 prefix yet; see `podlane status`")
        }
        (None, Some(prefixes)) => ok(format!("{} has an address for every pod", joined(prefixes))),
    }
}

fn iam(permissions: Vec<Permission>) -> Finding {
    let findings =
        permissions.into_iter().filter_map(|Permission { api, verdict }| match verdict {
            PermissionVerdict::Allowed => None,
            PermissionVerdict::Denied(_) => Some(fail(format!(
                "IAM denies ec2:{api}; add it to the policy of the agent's role"
            ))),
            PermissionVerdict::Throttled => Some(ok(format!("ec2:{api} {THROTTLED}"))),
            PermissionVerdict::Unknown(detail) | PermissionVerdict::Unanswered(detail)
                if api.mutates() =>
            {
                Some(ok(format!("ec2:{api} could not be tried ({detail})")))
            }
            PermissionVerdict::Unknown(detail) | PermissionVerdict::Unanswered(detail) => {
                Some(fail(format!(
                    "cannot call ec2:{api}: {detail}; check the credentials and the route to EC2"
                )))
            }
        });
    together(findings, "IAM allows every action that the agent needs")
}

async fn subnet(cloud: &Cloud, instance: &Instance, node: Option<&NodeReport>) -> Result<Finding> {
    let mut subnets = match cloud.subnets(instance).await {
        Err(Failure::Throttled) => return Ok(ok(format!("listing the subnets {THROTTLED}"))),
        listed => listed.context("cannot list the subnets")?,
    };
    let enis = node.iter().flat_map(|node| &node.pool.enis);
    let in_use: Vec<_> =
        enis.filter(|eni| eni.state == EniState::Ready).map(|eni| &eni.subnet_id).collect();
    subnets.retain(|subnet| {
        in_use.contains(&&subnet.id)
            || (in_use.is_empty() && subnet.id == instance.primary.subnet_id)
    });
    let room = joined(
        subnets.iter().map(|subnet| format!("{} has {} free addresses", subnet.id, subnet.free)),
    );
    let advice = "free some, or add a subnet tagged kubernetes.io/role/cni";
    Ok(match (subnets.iter().map(|subnet| subnet.free).sum(), node.map(|node| &node.pool.room)) {
        (_, Some(room))
            if room.pods == 0
                && matches!(room.limit, Limit::NoSubnet { .. } | Limit::NoEniConfig) =>
        {
            fail(room.limit.to_string())
        }
        (0, _) => fail(format!("{room}; {advice}")),
        (..LOW, _) => warn(format!("{room}, which is few; {advice}")),
        _ => ok(room),
    })
}
