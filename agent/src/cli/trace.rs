//! `podlane trace`: what the programs decide, packet by packet.

use std::{
    fs::{File, TryLockError},
    io,
    net::IpAddr,
    os::fd::OwnedFd,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use podlane_abi::{
    DropReason,
    wide::{Denial, FlowKey, TraceEvent},
};
use serde::Serialize;
use tokio::{
    io::unix::AsyncFd,
    signal::ctrl_c,
    time::{interval, sleep},
};

use super::{
    output::{self, Output},
    report_or_warn,
    selection::Selection,
};
use crate::{
    clock,
    datapath::{Denials, TraceRing, TraceSwitch},
    host::files::STATE,
    inspect::flows,
    names::{End, Names, protocol_name},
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
    let names = Names::of(&report_or_warn());
    let filter = args.selection.resolve(&names)?;
    let mut switch = TraceSwitch::open()?;
    let lock = File::create(Path::new(STATE).join("trace.lock"))
        .context("cannot take the trace's lock")?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another trace is running on this node");
    }
    let rings = TraceRing::open_all()?;

    let outcome = tokio::select! {
        outcome = keep_on(&mut switch, filter.addresses.first().map_or(&[], Vec::as_slice)) => outcome,
        outcome = relay(rings, args, &filter, &names) => outcome,
        () = sleep(Duration::from_secs(args.seconds)) => Ok(()),
        _ = ctrl_c() => Ok(()),
    };
    switch.set(&[], 0)?;
    outcome
}

/// The programs stop by themselves within seconds if this process is killed.
async fn keep_on(switch: &mut TraceSwitch, addresses: &[IpAddr]) -> Result<()> {
    let mut renew = || switch.set(addresses, clock::second() + 5);
    renew()?;
    eprintln!("tracing");
    let mut ticks = interval(Duration::from_secs(1));
    loop {
        ticks.tick().await;
        renew()?;
    }
}

async fn next_event(ring: &mut TraceRing, news: &AsyncFd<OwnedFd>) -> io::Result<TraceEvent> {
    loop {
        // Under a flood the ring is never empty, and the timers must still get their turn.
        tokio::task::consume_budget().await;
        let mut ready = news.readable().await?;
        match ring.take() {
            Some(event) => return Ok(event),
            None => ready.clear_ready(),
        }
    }
}

async fn relay(
    rings: Vec<TraceRing>,
    args: &Args,
    filter: &flows::Selection,
    names: &Names,
) -> Result<()> {
    let follow = |ring| {
        let news = readable::watch(&ring)?;
        let step =
            async |(mut ring, news)| Some((next_event(&mut ring, &news).await, (ring, news)));
        io::Result::Ok(stream::unfold((ring, news), step).boxed_local())
    };
    let mut events =
        stream::select_all(rings.into_iter().map(follow).collect::<Result<Vec<_>, _>>()?);
    let (denials, mut causes, mut left) = (Denials::open()?, Causes::default(), args.count);
    while left > 0
        && let Some(event) = events.next().await.transpose()?
    {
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
    let of_reply = || denials.of(&FlowKey { tuple: event.left.reversed(), ..event.arrived });
    let Some(Denial { cause, .. }) = denials.of(&event.arrived).or_else(of_reply).filter(is_this)
    else {
        return Ok(None);
    };
    if !causes.has(cause.ruling) {
        *causes = Causes::read()?;
    }
    Ok(Some(causes.name(cause.ruling)))
}
