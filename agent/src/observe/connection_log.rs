//! The setting `connectionLog`: the agent writes records to its standard output for a log shipper, or sends them
//! to a collector.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
};

use anyhow::Result;
use podlane_messages::output;
use tokio::runtime::Handle;
use tracing::warn;

use super::{INTERVAL, Interest, Watcher, otlp::Exporter};
use crate::settings::{ConnectionLog, LoggedConnections};

/// The handle of the thread that writes the log. The thread starts only once the log is turned on,
/// sleeps while it is off again, and ends with its handle.
#[derive(Default)]
pub struct ConnectionLogger {
    changes: Option<mpsc::Sender<ConnectionLog>>,
}

impl ConnectionLogger {
    pub fn configure(&mut self, settings: ConnectionLog) {
        if settings.records == LoggedConnections::None && self.changes.is_none() {
            return;
        }
        let start = || {
            let (sender, changes) = mpsc::channel();
            // It asks the API server for the names of other nodes' pods.
            let runtime = Handle::current();
            thread::spawn(move || {
                let _context = runtime.enter();
                keep_writing(&changes);
            });
            sender
        };
        let _ = self.changes.get_or_insert_with(start).send(settings);
    }
}

fn keep_writing(changes: &mpsc::Receiver<ConnectionLog>) {
    let (mut settings, mut watcher, mut is_failing) = (ConnectionLog::default(), None, false);
    let mut exporter = Exporter::new();
    loop {
        let is_off = settings.records == LoggedConnections::None;
        let change = if is_off {
            changes.recv().map_err(RecvTimeoutError::from)
        } else {
            changes.recv_timeout(INTERVAL)
        };
        match change {
            Ok(new) => {
                watcher = watcher.filter(|_| new.records == settings.records);
                settings = new;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if settings.records != LoggedConnections::None {
            let outcome = write(&settings, &mut watcher, &mut exporter);
            if let (Err(error), false) = (&outcome, is_failing) {
                warn!(error = format!("{error:#}"), "cannot write the connection log");
            }
            is_failing = outcome.is_err();
        }
    }
}

/// Writes one second's records up to the limit, and then how many more there were.
fn write(
    settings: &ConnectionLog,
    watcher: &mut Option<Watcher>,
    exporter: &mut Exporter,
) -> Result<()> {
    let Some(watcher) = watcher else {
        let only_denials = settings.records == LoggedConnections::Denied;
        *watcher = Some(Watcher::start(Interest {
            only_denials,
            only_own_clients: true,
            ..Interest::default()
        })?);
        return Ok(());
    };
    let records = watcher.poll()?;
    let lines = watcher.lines(records, settings.per_second as usize)?;
    if lines.is_empty() || settings.collector.as_ref().is_some_and(|it| exporter.export(it, &lines))
    {
        return Ok(());
    }
    lines.iter().try_for_each(|line| output::print(&serde_json::to_string(line)?))
}
