//! `podlane trace`: what the programs decide, packet by packet.

use std::{
    fs::{File, TryLockError},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, MapData, RingBuf};
use podlane_abi::{Addr, Denial, DropReason, TraceEvent, TraceFilter};
use serde::Serialize;
use tokio::{
    signal::ctrl_c,
    time::{interval, sleep},
};

use super::{
    names::{End, Filter, Names, Selection, protocol_name},
    output::{self, Output},
    source,
};
use crate::{
    clock,
    datapath::{self, Denials},
    host::files::STATE,
    policy::Causes,
    readable,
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
    let names = Names::of(&source::report_or_warn());
    let filter = args.selection.resolve(&names)?;
    let mut switch: Array<MapData, TraceFilter> = datapath::open("trace_filter")?;
    let lock = File::create(Path::new(STATE).join("trace.lock"))
        .context("cannot take the trace's lock")?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another trace is running on this node");
    }
    let mut ring: RingBuf<MapData> = datapath::open("trace")?;
    while ring.next().is_some() {}

    let outcome = tokio::select! {
        outcome = keep_on(&mut switch, filter.addresses.first().copied().unwrap_or(Addr::ANY)) => outcome,
        outcome = relay(ring, args, &filter, &names) => outcome,
        () = sleep(Duration::from_secs(args.seconds)) => Ok(()),
        _ = ctrl_c() => Ok(()),
    };
    switch.set(0, TraceFilter::default(), 0)?;
    outcome
}

/// The programs stop by themselves within seconds if this process is killed.
async fn keep_on(switch: &mut Array<MapData, TraceFilter>, address: Addr) -> Result<()> {
    let mut renew = || switch.set(0, TraceFilter { address, until: clock::second() + 5 }, 0);
    renew()?;
    eprintln!("tracing");
    let mut ticks = interval(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        renew()?;
    }
}

async fn relay(
    mut ring: RingBuf<MapData>,
    args: &Args,
    filter: &Filter,
    names: &Names,
) -> Result<()> {
    let (events, mut left) = (readable::watch(&ring)?, args.count);
    let (denials, mut causes) = (Denials::open()?, Causes::default());
    while left > 0 {
        // Under a flood the ring is never empty, and the timers must still get their turn.
        tokio::task::consume_budget().await;
        let mut ready = events.readable().await?;
        let Some(event) = ring.next().and_then(|bytes| datapath::record::<TraceEvent>(&bytes))
        else {
            ready.clear_ready();
            continue;
        };
        if filter.admits([&event.arrived.tuple, &event.left])
            && (event.reason != DropReason::NONE || !args.drops)
        {
            let line = Line::new(&event, names, blame(&event, &denials, &mut causes)?);
            output::print(&if args.output.is_json() {
                serde_json::to_string(&line)?
            } else {
                line.text()
            })?;
            left -= 1;
        }
    }
    Ok(())
}

/// The policy that has denied a packet just now. `causes` is read again if it lacks that.
fn blame(event: &TraceEvent, denials: &Denials, causes: &mut Causes) -> Result<Option<String>> {
    let is_this = |denial: &Denial| {
        event.reason == DropReason::POLICY_DENIED
            || (denial.cause.is_audit != 0 && clock::second() <= denial.at + 1)
    };
    let Some(Denial { cause, .. }) = denials.of(&event.arrived).filter(is_this) else {
        return Ok(None);
    };
    if !causes.has(cause.ruling) {
        *causes = Causes::read()?;
    }
    Ok(Some(causes.name(cause.ruling)))
}
