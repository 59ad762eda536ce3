//! `podlane flows`: the connections in the flow table.

use anyhow::Result;
use podlane_messages::flows::FlowRow;

use super::{output::Output, report_or_warn, selection::Selection};
use crate::{audience::Audience, inspect::flows, names::Names};

/// List connections, with their translation, state and path
///
/// One that crosses the kernel's stack is listed twice: into the stack, and out of it.
/// Connections that network policy has denied in the last two minutes come first.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Show at most this many; 0 shows all
    #[arg(long, default_value_t = 1000)]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    let selection = args.selection.resolve(&Names::of(&report))?;
    let (rows, more) = flows::list(&report, &selection, args.limit, &Audience::Operator)?;
    args.output.list(&rows, FlowRow::HEADER, FlowRow::cells)?;
    if more > 0 {
        eprintln!("{more} more are not shown; narrow the list, or pass --limit 0");
    }
    Ok(())
}
