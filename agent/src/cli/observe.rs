//! `podlane observe`: connections as they open, close or are denied.

use std::{
    io, process,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use podlane_messages::record::{Record, RecordFilter};

use super::output::{self, Output};
use crate::observe::{INTERVAL, Watcher};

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
    /// End when standard input does, and write an empty line in each second that has no record
    #[arg(long, hide = true)]
    for_kubectl: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    // A container runtime does not end a command whose caller has gone, but closes its input.
    if args.for_kubectl {
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(0)
        });
    }
    let (mut watcher, start) = (Watcher::start(args.filter.is_for_denials())?, Instant::now());
    print_round(args, |visit| watcher.list_open(visit))?;
    while args.seconds.is_none_or(|limit| start.elapsed() < Duration::from_secs(limit.into())) {
        sleep(INTERVAL);
        print_round(args, |visit| watcher.poll(visit))?;
    }
    Ok(())
}

/// Prints the records that `look` finds and the filter admits.
fn print_round(
    args: &Args,
    look: impl FnOnce(&mut dyn FnMut(Record) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let mut lines = Vec::new();
    look(&mut |record| {
        if args.filter.admits(&record, args.namespace.as_deref()) {
            let is_json = args.output.is_json();
            lines.push(if is_json { serde_json::to_string(&record)? } else { record.to_string() });
        }
        Ok(())
    })?;
    if args.for_kubectl || !lines.is_empty() {
        output::print(&lines.join("\n"))?;
    }
    Ok(())
}
