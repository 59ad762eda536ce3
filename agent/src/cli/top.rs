//! `podlane top`: what each pod has in the node's tables.

use anyhow::Result;
use podlane_messages::usage::{Ranking, Usage};

use super::{output::Output, report_or_warn};
use crate::inspect::top;

/// Rank the node's pods by connections, SNAT ports, denied connections or dropped packets
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranking: Ranking,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let mut rows = top::list(&report_or_warn())?;
    args.ranking.apply(&mut rows, |usage| usage);
    args.output.list(&rows, Usage::HEADER, Usage::cells)
}
