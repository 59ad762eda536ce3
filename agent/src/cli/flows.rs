//! `podlane flows`: the connections in the flow table.

use anyhow::Result;
use podlane_abi::wide::{Denial, Flow, FlowKey};
use serde::Serialize;

use super::{
    output::{Output, duration, joined},
    report_or_warn,
    selection::Selection,
};
use crate::{
    clock,
    datapath::{Denials, FlowTable},
    names::{End, Names, protocol_name},
    policy::Causes,
};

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

#[derive(Serialize)]
struct Row {
    protocol: String,
    source: End,
    destination: End,
    translated_source: Option<End>,
    translated_destination: Option<End>,
    state: &'static str,
    path: &'static str,
    from: &'static str,
    to: &'static str,
    expires_in_seconds: u32,
    /// The policy that denies it, or in an audit would.
    policy: Option<String>,
}

impl Row {
    fn new(key: &FlowKey, flow: &Flow, names: &Names, now: u32) -> Self {
        let [source, destination] = names.ends(&key.tuple, key.protocol);
        let [new_source, new_destination] = names.ends(&flow.tuple, key.protocol);
        Self {
            protocol: protocol_name(key.protocol),
            translated_source: (new_source != source).then_some(new_source),
            translated_destination: (new_destination != destination).then_some(new_destination),
            source,
            destination,
            state: flow.state.name(),
            path: flow.path.name(),
            from: key.side.name(),
            to: flow.exit.name(),
            expires_in_seconds: flow.expires - now,
            policy: None,
        }
    }

    fn denied(key: &FlowKey, denial: &Denial, names: &Names, causes: &Causes, now: u32) -> Self {
        let [source, destination] = names.ends(&denial.connection, key.protocol);
        Self {
            protocol: protocol_name(key.protocol),
            source,
            destination,
            translated_source: None,
            translated_destination: None,
            state: if denial.cause.is_audit == 0 { "denied" } else { "audited" },
            path: "none",
            from: "none",
            to: "none",
            expires_in_seconds: (denial.at + podlane_abi::Denial::LIFETIME).saturating_sub(now),
            policy: Some(causes.name(denial.cause.ruling)),
        }
    }

    fn cells(&self) -> [String; 7] {
        let source = self.translated_source.iter().map(|end| format!("from {end}"));
        let destination = self.translated_destination.iter().map(|end| format!("to {end}"));
        [
            self.protocol.clone(),
            self.source.to_string(),
            self.destination.to_string(),
            joined(source.chain(destination)),
            self.state.to_owned(),
            self.policy
                .clone()
                .unwrap_or_else(|| format!("{} ({} to {})", self.path, self.from, self.to)),
            duration(self.expires_in_seconds.into()),
        ]
    }
}

pub fn run(args: &Args) -> Result<()> {
    let names = Names::of(&report_or_warn());
    let (filter, now) = (args.selection.resolve(&names)?, clock::second());
    let flows = FlowTable::connections(|key, flow| filter.admits([&key.tuple, &flow.tuple]))?;
    let (mut denials, causes) = (Denials::open()?.recent()?, Causes::read()?);
    denials.retain(|key, denial| filter.admits([&key.tuple, &denial.connection]));
    let total = denials.len() + flows.len();
    let shown = if args.limit == 0 { total } else { args.limit };
    let denied = denials.iter().map(|(key, denial)| Row::denied(key, denial, &names, &causes, now));
    let admitted = flows.iter().map(|(key, flow)| Row::new(key, flow, &names, now));
    let rows: Vec<_> = denied.chain(admitted).take(shown).collect();
    args.output.list(
        &rows,
        ["PROTO", "SOURCE", "DESTINATION", "NAT", "STATE", "PATH", "EXPIRES"],
        Row::cells,
    )?;
    if total > shown {
        eprintln!("{} more are not shown; narrow the list, or pass --limit 0", total - shown);
    }
    Ok(())
}
