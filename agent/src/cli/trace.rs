//! `podlane trace`: what the programs decide, packet by packet.

use std::time::Duration;

use anyhow::Result;
use podlane_abi::{DropReason, wide::TraceEvent};
use serde::Serialize;

use super::{
    output::{self, Output},
    report_or_warn,
    selection::Selection,
};
use crate::{
    inspect::trace::{TraceRequest, trace},
    names::{End, Names, protocol_name},
};

/// Stream the datapath's decisions for a pod or an address
///
/// With --output json, each line is an object.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Only packets that are dropped or refused
    #[arg(long)]
    drops: bool,
    /// Stop after this many packets
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Stop after this many seconds
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Line {
    hook: &'static str,
    protocol: String,
    source: End,
    destination: End,
    length: u32,
    path: &'static str,
    translated_source: Option<End>,
    translated_destination: Option<End>,
    /// Where it went, or `dropped`.
    verdict: &'static str,
    reason: Option<&'static str>,
    /// The policy that has denied it, or in an audit would have.
    policy: Option<String>,
}

impl Line {
    fn new(event: &TraceEvent, names: &Names, policy: Option<String>) -> Self {
        let protocol = event.arrived.protocol;
        let [source, destination] = names.ends(&event.arrived.tuple, protocol);
        let [new_source, new_destination] = names.ends(&event.left, protocol);
        let reason = (event.reason != DropReason::NONE).then(|| event.reason.name());
        Self {
            hook: event.hook.name(),
            protocol: protocol_name(protocol),
            translated_source: (reason.is_none() && new_source != source).then_some(new_source),
            translated_destination: (reason.is_none() && new_destination != destination)
                .then_some(new_destination),
            source,
            destination,
            length: event.length,
            path: event.path.name(),
            verdict: reason.map_or(event.exit.name(), |_| "dropped"),
            reason,
            policy,
        }
    }

    fn text(&self) -> String {
        let Self { hook, protocol, source, destination, length, path, verdict, .. } = self;
        let outcome = self
            .reason
            .map_or_else(|| format!("{path}, to {verdict}"), |reason| format!("dropped: {reason}"));
        let from = self
            .translated_source
            .as_ref()
            .map(|end| format!(", now from {end}"))
            .unwrap_or_default();
        let to = self
            .translated_destination
            .as_ref()
            .map(|end| format!(", now for {end}"))
            .unwrap_or_default();
        let verb = if self.reason.is_some() { " by" } else { ", would be denied by" };
        let policy =
            self.policy.as_ref().map(|policy| format!("{verb} {policy}")).unwrap_or_default();
        output::plain(&format!(
            "{hook:<8}  {protocol:<4} {source} > {destination}, {length} bytes: {outcome}{from}{to}{policy}"
        ))
    }
}

pub async fn run(args: &Args) -> Result<()> {
    let names = Names::of(&report_or_warn());
    let request = TraceRequest {
        selection: args.selection.resolve(&names)?,
        only_drops: args.drops,
        count: args.count,
        duration: Duration::from_secs(args.seconds),
    };
    trace(&request, |event, policy| {
        let line = Line::new(event, &names, policy);
        output::print(&if args.output.is_json() {
            serde_json::to_string(&line)?
        } else {
            line.text()
        })
    })
    .await
}
