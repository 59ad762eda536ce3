//! `podlane observe`: connections as they open, close or are denied.

use anyhow::Result;
use podlane_messages::record::{Record, RecordFilter};

use super::output::{self, Output};
use crate::{
    inspect::streams,
    observe::{Interest, Watcher},
};

/// Show the open connections, and then connections as they open, close or are denied
///
/// The JSON has one record on each line.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: RecordFilter,
    /// Only the connections of this namespace's pods
    #[arg(short, long)]
    namespace: Option<String>,
    /// End after this long [default: at Ctrl-C]
    #[arg(long)]
    seconds: Option<u32>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let mut watcher = Watcher::start(Interest {
        only_denials: args.filter.is_for_denials(),
        ..Interest::default()
    })?;
    print(args, &watcher.list_open()?)?;
    streams::repeat(args.seconds, || print(args, &watcher.poll()?))
}

fn print(args: &Args, records: &[Record]) -> Result<()> {
    let mut lines = Vec::new();
    for record in records.iter().filter(|it| args.filter.admits(it, args.namespace.as_deref())) {
        lines.push(if args.output.is_json() {
            serde_json::to_string(record)?
        } else {
            record.to_string()
        });
    }
    if lines.is_empty() { Ok(()) } else { output::print(&lines.join("\n")) }
}
