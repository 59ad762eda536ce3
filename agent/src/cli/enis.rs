//! `podlane enis`.

use anyhow::Result;
use podlane_ipam::{EniSummary, Ipv6Summary, Owner};

use super::{
    output::{Output, joined},
    source,
};

/// List the node's ENIs; the JSON has each one's addresses and prefixes
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let (_, pool) = source::pods_and_pool(&source::report_or_warn())?;
    let header = [
        "ENI", "DEVICE", "ADDRESS", "SUBNET", "OWNER", "STATE", "USED", "COOLING", "FREE", "SLOTS",
    ];
    args.output.list(&pool.enis, header, |eni| {
        [
            eni.id.to_string(),
            joined(eni.device_index),
            eni.address.to_string(),
            format!("{} ({})", eni.subnet_id, eni.subnet),
            format!("{:?}", eni.owner).to_lowercase(),
            eni.state.to_string(),
            eni.used.to_string(),
            eni.cooling.to_string(),
            eni.free.to_string(),
            slots(eni, pool.ipv6.as_ref().filter(|_| eni.owner == Owner::Primary)),
        ]
    })
}

fn slots(eni: &EniSummary, ipv6: Option<&Ipv6Summary>) -> String {
    let taken = eni.addresses.len() + eni.prefixes.len();
    let ipv4 = (eni.slots > 0 || ipv6.is_none()).then(|| format!("{taken} of {}", eni.slots));
    let prefixes = ipv6.iter().flat_map(|ipv6| &ipv6.prefixes).map(ToString::to_string);
    joined(ipv4.into_iter().chain(prefixes))
}
