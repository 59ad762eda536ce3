//! `podlane flows`: the connections in the flow table.

use anyhow::Result;
use podlane_abi::{
    Side,
    wide::{Denial, Flow, FlowKey, Tuple},
};
use podlane_messages::flows::{End, FlowRow};

use super::{
    output::Output,
    report_or_warn,
    selection::{Among, Selection},
};
use crate::{
    clock,
    datapath::{Denials, FlowTable},
    hosts::Hosts,
    names::{Names, protocol_name},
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
    #[command(flatten)]
    among: Among,
    /// Show at most this many; 0 shows all
    #[arg(long, default_value_t = 1000)]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

/// Puts the entries of the tables into words.
struct Describer {
    names: Names,
    hosts: Hosts,
    causes: Causes,
    now: u32,
}

impl Describer {
    fn ends(&self, tuple: &Tuple, protocol: u8) -> [End; 2] {
        let [source, destination] = self.names.ends(tuple, protocol);
        [source, End { host: self.hosts.names(tuple).into_iter().next(), ..destination }]
    }

    fn admitted(&self, key: &FlowKey, flow: &Flow) -> FlowRow {
        let [source, destination] = self.ends(&key.tuple, key.protocol);
        let [new_source, new_destination] = self.names.ends(&flow.tuple, key.protocol);
        let differs = |new: &End, old: &End| (new.address, new.port) != (old.address, old.port);
        FlowRow {
            protocol: protocol_name(key.protocol),
            translated_source: Some(new_source).filter(|new| differs(new, &source)),
            translated_destination: Some(new_destination).filter(|new| differs(new, &destination)),
            source,
            destination,
            state: flow.state.name().into(),
            path: flow.path.name().into(),
            from: key.side.name().into(),
            to: flow.exit.name().into(),
            expires_in_seconds: flow.expires - self.now,
            policy: None,
            lookup: None,
        }
    }

    fn denied(&self, key: &FlowKey, denial: &Denial) -> FlowRow {
        let [source, destination] = self.ends(&denial.connection, key.protocol);
        FlowRow {
            protocol: protocol_name(key.protocol),
            source,
            destination,
            translated_source: None,
            translated_destination: None,
            state: if denial.cause.is_audit == 0 { "denied" } else { "audited" }.into(),
            path: "none".into(),
            from: "none".into(),
            to: "none".into(),
            expires_in_seconds: (denial.at + podlane_abi::Denial::LIFETIME)
                .saturating_sub(self.now),
            policy: Some(self.causes.name(denial.cause.ruling)),
            lookup: self.hosts.finding(key, denial),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (names, among) = (Names::of(&report_or_warn()), args.among.read()?);
    let filter = args.selection.resolve(&names)?;
    let is_wanted = |tuples: [&Tuple; 2]| {
        let mut ends = tuples.iter().flat_map(|tuple| [&tuple.src, &tuple.dst]);
        filter.admits(tuples) && among.as_ref().is_none_or(|all| ends.any(|end| all.contains(end)))
    };
    let words =
        Describer { names, hosts: Hosts::open()?, causes: Causes::read()?, now: clock::second() };
    let flows = FlowTable::connections(|key, flow| is_wanted([&key.tuple, &flow.tuple]))?;
    let is_open =
        |key: &FlowKey| Side::ALL.iter().any(|&side| flows.contains_key(&FlowKey { side, ..*key }));
    let mut denials = Denials::open()?
        .recent_or(|key, it| words.causes.is_standing_audit(it.cause) && is_open(key))?;
    denials.retain(|key, denial| is_wanted([&key.tuple, &denial.connection]));
    let total = denials.len() + flows.len();
    let shown = if args.limit == 0 { total } else { args.limit };
    let denied = denials.iter().map(|(key, denial)| words.denied(key, denial));
    let admitted = flows.iter().map(|(key, flow)| words.admitted(key, flow));
    let rows: Vec<_> = denied.chain(admitted).take(shown).collect();
    args.output.list(&rows, FlowRow::HEADER, FlowRow::cells)?;
    if total > shown {
        eprintln!("{} more are not shown; narrow the list, or pass --limit 0", total - shown);
    }
    Ok(())
}
