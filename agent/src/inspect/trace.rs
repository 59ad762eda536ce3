//! Has the programs report their decision about each packet, for `podlane trace`.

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
use tokio::{
    io::unix::AsyncFd,
    signal::ctrl_c,
    time::{interval, sleep},
};

use super::flows::Selection;
use crate::{
    clock,
    datapath::{Denials, TraceRing, TraceSwitch},
    host::files::STATE,
    policy::Causes,
    readable,
};

pub struct TraceRequest {
    pub selection: Selection,
    pub only_drops: bool,
    /// The trace ends after this many packets, after `duration`, or at Ctrl-C.
    pub count: u32,
    pub duration: Duration,
}

/// Calls `show` with each selected packet, and with the policy that has denied it.
pub async fn trace(
    request: &TraceRequest,
    show: impl FnMut(&TraceEvent, Option<String>) -> Result<()>,
) -> Result<()> {
    let mut switch = TraceSwitch::open()?;
    let lock = File::create(Path::new(STATE).join("trace.lock"))
        .context("cannot take the trace's lock")?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another trace is running on this node");
    }
    let rings = TraceRing::open_all()?;

    let addresses = request.selection.addresses.first().map_or(&[][..], Vec::as_slice);
    let outcome = tokio::select! {
        outcome = keep_on(&mut switch, addresses) => outcome,
        outcome = relay(rings, request, show) => outcome,
        () = sleep(request.duration) => Ok(()),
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
    request: &TraceRequest,
    mut show: impl FnMut(&TraceEvent, Option<String>) -> Result<()>,
) -> Result<()> {
    let follow = |ring| {
        let news = readable::watch(&ring)?;
        let step =
            async |(mut ring, news)| Some((next_event(&mut ring, &news).await, (ring, news)));
        io::Result::Ok(stream::unfold((ring, news), step).boxed_local())
    };
    let mut events =
        stream::select_all(rings.into_iter().map(follow).collect::<Result<Vec<_>, _>>()?);
    let (denials, mut causes, mut left) = (Denials::open()?, Causes::default(), request.count);
    while left > 0
        && let Some(event) = events.next().await.transpose()?
    {
        if request.selection.admits([&event.arrived.tuple, &event.left])
            && (event.reason != DropReason::NONE || !request.only_drops)
        {
            show(&event, denying_policy(&event, &denials, &mut causes)?)?;
            left -= 1;
        }
    }
    Ok(())
}

/// The policy that has denied a packet just now. `causes` is read again if it lacks that.
fn denying_policy(
    event: &TraceEvent,
    denials: &Denials,
    causes: &mut Causes,
) -> Result<Option<String>> {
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
