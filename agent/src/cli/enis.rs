//! `podlane enis`.

use anyhow::Result;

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
            format!("{} of {}", eni.addresses.len() + eni.prefixes.len(), eni.slots),
        ]
    })
}
