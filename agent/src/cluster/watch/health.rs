//! Whether each watch is current: the one notion of that for the whole program.
//!
//! A watch is *current* from its first list until it breaks, and again once it has caught up. A stream
//! can also stall without breaking, so whoever must be sure asks the watch to *confirm* that it has
//! passed on every change made so far.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Failure, Name};

/// How long a working watch takes at most to bring a change that is known to have been made.
const USUAL_DELAY: Duration = Duration::from_millis(500);

/// What a watch says of itself.
#[derive(Default)]
pub(super) struct Progress {
    /// Absent while it is current.
    pub behind_since: Option<Instant>,
    /// The last failure since it was current.
    pub failure: Option<String>,
    /// Every change from before this moment has been passed on.
    pub confirmed: Option<Instant>,
    /// Every change up to this resource version has been passed on.
    pub version: u64,
    /// The objects that cannot be read, and why they cannot.
    pub unreadable: BTreeMap<Name, String>,
}

impl Progress {
    pub fn fall_behind(&mut self, since: Instant, failure: Option<&Failure>) {
        self.behind_since.get_or_insert(since);
        self.failure = failure.map(ToString::to_string).or(self.failure.take());
    }

    pub fn cause(&self) -> &str {
        self.failure.as_deref().unwrap_or("it has not caught up yet")
    }
}

/// A request that a watch confirm all changes from before some moment.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub until: Instant,
    /// The stream itself must be shown to work, even if it has missed nothing yet.
    pub needs_probe: bool,
}

/// A way to ask about one watch. It does not keep the watch running.
#[derive(Clone)]
pub struct WatchHandle {
    pub(super) kind: &'static str,
    pub(super) progress: watch::Sender<Progress>,
    /// The watch holds the only receiver.
    pub(super) demand: watch::Sender<Option<Demand>>,
}

impl WatchHandle {
    pub fn kind(&self) -> &'static str {
        self.kind
    }

    pub fn is_current(&self) -> bool {
        self.progress.borrow().behind_since.is_none()
    }

    /// Calls `report` with the watch's failure, or `None`, after each change of its state.
    pub async fn report_failures(self, mut report: impl FnMut(Option<&str>)) {
        let mut progress = self.progress.subscribe();
        while progress.changed().await.is_ok() {
            let failure = progress.borrow_and_update().failure.clone();
            report(failure.as_deref());
        }
    }

    /// Returns once the watch's reader has taken every change that was made before this call, or
    /// nobody reads the watch any more. The caller sets the deadline.
    pub async fn confirm(&self) {
        self.demand(false).await;
    }

    /// Returns once the reader has taken the change that has this resource version.
    pub async fn reach(&self, version: u64) {
        let mut progress = self.progress.subscribe();
        let reached = async { drop(progress.wait_for(|now| now.version >= version).await) };
        if timeout(USUAL_DELAY, reached).await.is_err() {
            self.confirm().await;
        }
    }

    /// Has the watch find out whether it has stalled, and does not wait for the outcome.
    pub fn suspect(&self) {
        self.ask(true);
    }

    fn ask(&self, needs_probe: bool) -> Instant {
        let (until, confirmed) = (Instant::now(), self.progress.borrow().confirmed);
        self.demand.send_modify(|demand| {
            let unmet = demand.filter(|earlier| confirmed < Some(earlier.until));
            let needs_probe = needs_probe || unmet.is_some_and(|earlier| earlier.needs_probe);
            *demand = Some(Demand { until, needs_probe });
        });
        until
    }

    pub(super) async fn demand(&self, needs_probe: bool) {
        let (until, mut progress) = (self.ask(needs_probe), self.progress.subscribe());
        tokio::select! {
            () = async { drop(progress.wait_for(|now| now.confirmed >= Some(until)).await) } => {}
            () = self.demand.closed() => {}
        }
    }
}
