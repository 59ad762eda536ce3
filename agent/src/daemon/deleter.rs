//! Deletes pods' veths off the event loop, a few at a time.

use std::sync::Arc;

use podlane_ipam::Key;
use tokio::{
    sync::{Semaphore, mpsc},
    task::spawn_blocking,
};

use super::event::Event;
use crate::host;

/// The kernel deletes one link at a time, so more than this would only wait for its lock.
const AT_ONCE: usize = 3;

/// Who asked for a deletion. Each has its own line, so that a DEL never waits for a long GC.
#[derive(Clone, Copy)]
pub enum Requester {
    Del,
    Gc,
}

pub struct VethDeleter {
    events: mpsc::UnboundedSender<Event>,
    for_dels: Arc<Semaphore>,
    for_gc: Arc<Semaphore>,
}

impl VethDeleter {
    pub fn new(events: mpsc::UnboundedSender<Event>) -> Self {
        let turns = || Arc::new(Semaphore::new(AT_ONCE));
        Self { events, for_dels: turns(), for_gc: turns() }
    }

    /// [`Event::VethDeleted`] tells the outcome.
    pub fn delete(&self, key: Key, link: String, origin: Requester) {
        let turns = Arc::clone(match origin {
            Requester::Del => &self.for_dels,
            Requester::Gc => &self.for_gc,
        });
        let events = self.events.clone();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let report = move |outcome| drop(events.send(Event::VethDeleted(key, outcome)));
            spawn_blocking(move || host::delete_veth(&link, report)).await
        });
    }
}
