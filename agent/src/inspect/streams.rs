//! The answers that come over time. Each second has at least an empty line, which shows that the node is alive.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use podlane_messages::{
    output,
    record::{Record, RecordFilter},
};
use serde::Serialize;

use crate::{
    audience::Audience,
    names::Names,
    observe::{EdgeTotals, INTERVAL, Interest, Watcher},
    query,
};

/// A node that runs no pod of the namespace can only know of its denials.
pub(super) fn interest(
    audience: Audience,
    namespace: Option<String>,
    only_denials: bool,
) -> Interest {
    let namespace = audience.narrow(namespace);
    let is_inside = |pod: &str, own: &str| pod.split('/').next() == Some(own);
    let has_pods =
        |own| Names::of(&query::report()).interfaces().iter().any(|it| is_inside(&it.pod, own));
    let only_denials = only_denials || !namespace.as_deref().is_none_or(has_pods);
    Interest { audience, namespace, only_denials, ..Interest::default() }
}

/// Calls `look` after each interval, until the time is up.
pub fn repeat(seconds: Option<u32>, mut look: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while seconds.is_none_or(|limit| start.elapsed() < Duration::from_secs(limit.into())) {
        sleep(INTERVAL);
        look()?;
    }
    Ok(())
}

fn print(items: &[impl Serialize]) -> Result<()> {
    output::print(
        &items.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?.join("\n"),
    )
}

pub(super) fn observe(
    interest: Interest,
    filter: &RecordFilter,
    seconds: Option<u32>,
    per_second: usize,
) -> Result<()> {
    let mut watcher = Watcher::start(interest)?;
    let show = |watcher: &mut Watcher, mut records: Vec<Record>, limit| {
        records.retain(|record| filter.admits(record, None));
        print(&watcher.lines(records, limit)?)
    };
    // The open connections may take a minute's share.
    let open = watcher.list_open()?;
    show(&mut watcher, open, per_second.saturating_mul(60))?;
    repeat(seconds, || watcher.poll().and_then(|records| show(&mut watcher, records, per_second)))
}

/// Prints each edge when it is first seen, and again at the end, with its sums.
pub(super) fn edges(interest: Interest, with_labels: bool, seconds: u32) -> Result<()> {
    let (mut watcher, mut totals) =
        (Watcher::start(Interest { with_labels, ..interest })?, EdgeTotals::default());
    print(&totals.add(watcher.list_recent()?, false)?)?;
    repeat(Some(seconds), || print(&totals.add(watcher.poll()?, false)?))?;
    totals.add(watcher.list_open()?, true)?;
    print(&totals.edges())
}
