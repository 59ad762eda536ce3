//! `podlane enis`.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use podlane_ipam::{EniId, EniState, EniSummary, Ipv6Summary, Mac, Owner, Summary};
use serde::Serialize;

use super::{
    output::{Output, joined},
    report_or_warn,
};
use crate::{
    query,
    report::{BranchReport, CardReport, PodReport, Report},
    state::Trunk,
};

/// List the node's ENIs; the JSON has each one's addresses and prefixes
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct ListedEni {
    #[serde(flatten)]
    eni: EniSummary,
    /// Absent on the default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    network_card: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    trunk: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<podlane_ipam::NetworkName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<BranchReport>,
}

/// An ENI that EKS's controller has made, and that is in no pool.
fn controllers(trunk: &Trunk, id: EniId, (mac, address): (Mac, Ipv4Addr), used: u32) -> EniSummary {
    EniSummary {
        id,
        mac,
        device_index: None,
        address,
        subnet_id: trunk.subnet_id.clone(),
        subnet: trunk.subnet,
        owner: Owner::Foreign,
        state: EniState::Ready,
        used,
        cooling: 0,
        free: 0,
        slots: 0,
        addresses: Vec::new(),
        prefixes: Vec::new(),
        ena_express: podlane_ipam::EnaExpress::Disabled,
        tcp_timeout: None,
        ipv6_prefix: None,
        is_outdated: false,
    }
}

fn rows(report: &Report, pods: Vec<PodReport>, pool: &Summary) -> Vec<ListedEni> {
    let trunk = report.node.as_ref().and_then(|node| node.trunk.as_ref());
    let row = |eni: EniSummary, network_card, branch| ListedEni {
        trunk: trunk.is_some_and(|it| it.id == eni.id),
        eni,
        network_card,
        network: None,
        branch,
    };
    let mut rows: Vec<_> = pool.enis.iter().map(|eni| row(eni.clone(), None, None)).collect();
    for CardReport { card, pool } in report.node.iter().flat_map(|node| &node.cards) {
        rows.extend(pool.enis.iter().map(|eni| row(eni.clone(), Some(*card), None)));
    }
    for network in report.node.iter().flat_map(|node| &node.networks) {
        let enis = network.pool.iter().flat_map(|pool| &pool.enis);
        rows.extend(
            enis.map(|eni| ListedEni {
                network: Some(network.name),
                ..row(eni.clone(), None, None)
            }),
        );
    }
    let Some(trunk) = trunk else { return rows };
    if rows.iter().all(|row| !row.trunk) {
        rows.push(row(
            controllers(trunk, trunk.id.clone(), (trunk.mac, trunk.address), 0),
            None,
            None,
        ));
    }
    rows.extend(pods.into_iter().filter_map(|pod| {
        let address =
            if let IpAddr::V4(address) = pod.address { address } else { Ipv4Addr::UNSPECIFIED };
        let branch = pod.branch?;
        Some(row(controllers(trunk, pod.eni?, (branch.mac, address), 1), None, Some(branch)))
    }));
    rows
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    let (pods, pool) = query::pods_and_pool(&report)?;
    let header = [
        "ENI", "DEVICE", "ADDRESS", "SUBNET", "OWNER", "STATE", "USED", "COOLING", "FREE", "SLOTS",
    ];
    args.output.list(
        &rows(&report, pods, &pool),
        header,
        |ListedEni { eni, network_card, trunk, network, branch }| {
            let card = network_card.map(|card| format!(" on card {card}")).unwrap_or_default();
            [
                eni.id.to_string(),
                joined(eni.device_index) + &card,
                eni.address.to_string(),
                format!("{} ({})", eni.subnet_id, eni.subnet),
                network.map_or(format!("{:?}", eni.owner).to_lowercase(), |name| {
                    format!("network {name}")
                }),
                eni.state.to_string(),
                eni.used.to_string(),
                eni.cooling.to_string(),
                eni.free.to_string(),
                match branch {
                    Some(branch) => format!("branch: {branch}"),
                    None if *trunk => "trunk".to_owned(),
                    None => slots(eni, pool.ipv6.as_ref().filter(|_| eni.owner == Owner::Primary)),
                },
            ]
        },
    )
}

fn slots(eni: &EniSummary, ipv6: Option<&Ipv6Summary>) -> String {
    let taken = eni.addresses.len() + eni.prefixes.len();
    let ipv4 = (eni.slots > 0 || ipv6.is_none()).then(|| format!("{taken} of {}", eni.slots));
    let prefixes = ipv6.iter().flat_map(|ipv6| &ipv6.prefixes).map(ToString::to_string);
    joined(ipv4.into_iter().chain(prefixes))
}
