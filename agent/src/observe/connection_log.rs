//! The setting `connectionLog`: the agent writes records to its standard output, for a log shipper.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
};

use anyhow::Result;
use podlane_messages::output;
use serde_json::json;
use tracing::warn;

use super::watcher::{INTERVAL, Watcher};
use crate::{
    clock,
    settings::{ConnectionLog, LoggedConnections},
};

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
            thread::spawn(move || keep_writing(&changes));
            sender
        };
        let _ = self.changes.get_or_insert_with(start).send(settings);
    }
}

fn keep_writing(changes: &mpsc::Receiver<ConnectionLog>) {
    let (mut settings, mut watcher, mut is_failing) = (ConnectionLog::default(), None, false);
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
            let outcome = write(settings, &mut watcher);
            if let (Err(error), false) = (&outcome, is_failing) {
                warn!(error = format!("{error:#}"), "cannot write the connection log");
            }
            is_failing = outcome.is_err();
        }
    }
}

/// Writes one second's records up to the limit, and then how many more there were.
fn write(settings: ConnectionLog, watcher: &mut Option<Watcher>) -> Result<()> {
    let Some(watcher) = watcher else {
        *watcher = Some(Watcher::start(settings.records == LoggedConnections::Denied)?);
        return Ok(());
    };
    let (mut room, mut lost) = (settings.per_second, 0);
    watcher.poll(|record| {
        if room == 0 {
            lost += 1;
            return Ok(());
        }
        room -= 1;
        output::print(&serde_json::to_string(&record)?)
    })?;
    lost += watcher.take_missed();
    if lost > 0 {
        output::print(&json!({"time": clock::time()?, "lost": lost}).to_string())?;
    }
    Ok(())
}
