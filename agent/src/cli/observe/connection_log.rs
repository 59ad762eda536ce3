//! The setting `connectionLog`: the agent writes records to its standard output, for a log shipper.

use std::{
    sync::{OnceLock, mpsc},
    thread,
};

use anyhow::Result;
use serde_json::json;
use tracing::warn;

use super::{
    super::output,
    watcher::{self, INTERVAL, Watcher},
};
use crate::settings::{ConnectionLog, LoggedConnections};

/// Its thread starts only once the log is turned on, and sleeps while it is off again.
pub fn configure(settings: ConnectionLog) {
    static WRITER: OnceLock<mpsc::Sender<ConnectionLog>> = OnceLock::new();
    if settings.records == LoggedConnections::None && WRITER.get().is_none() {
        return;
    }
    let start = || {
        let (sender, changes) = mpsc::channel();
        thread::spawn(move || keep_writing(&changes));
        sender
    };
    let _ = WRITER.get_or_init(start).send(settings);
}

fn keep_writing(changes: &mpsc::Receiver<ConnectionLog>) {
    let (mut settings, mut watcher, mut is_failing) = (ConnectionLog::default(), None, false);
    loop {
        let is_off = settings.records == LoggedConnections::None;
        let change = if is_off { changes.recv().ok() } else { changes.recv_timeout(INTERVAL).ok() };
        if let Some(new) = change {
            watcher = watcher.filter(|_| new.records == settings.records);
            settings = new;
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
        output::print(&json!({"time": watcher::time()?, "lost": lost}).to_string())?;
    }
    Ok(())
}
