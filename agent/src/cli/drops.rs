//! `podlane drops`: what the programs have refused, and what to do about it.

use anyhow::Result;
use podlane_messages::drops::describe;

use super::output::Output;
use crate::inspect::drops;

/// Count dropped and refused packets by reason
#[derive(clap::Args)]
pub struct Args {
    /// Also list the reasons that have not occurred; the JSON always does
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let mut rows = drops::count(None)?;
    rows.retain(|row| row.has_occurred() || args.all || args.output.is_json());
    args.output.print(&rows, |rows| describe(rows))
}
