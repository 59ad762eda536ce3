//! `podlane traffic`: the bytes of the node's workloads.

use std::cmp::Reverse;

use anyhow::Result;
use podlane_messages::traffic::TrafficRow;

use super::{
    output::{Output, plain, table},
    report_or_warn,
};
use crate::traffic;

/// Show the bytes that each workload has sent and received on this node, by where the other end is
#[derive(clap::Args)]
pub struct Args {
    /// Only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let mut report = traffic::report(args.namespace.as_deref(), &report_or_warn().services)?;
    report.traffic.sort_by_key(|row| Reverse(row.volume.total()));
    report.limitations.iter().for_each(|text| eprintln!("note: {}", plain(text)));
    args.output
        .print(&report, |it| table(TrafficRow::HEADER, it.traffic.iter().map(TrafficRow::cells)))
}
