//! Whether each watch is current: the one notion of that for the whole program.
//!
//! A watch is *current* from its first list until it breaks, and again once it has caught up. A stream
//! can also stall without breaking, so whoever must be sure asks the watch to *confirm* that it has
//! passed on every change made so far.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::join_all;
use kube::Client;
pub use podlane_messages::report::WatchReport;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Changes, Collection, Failure, Name, follower::Follower, request::PATIENCE};
use crate::notices::{Notices, Problem};

/// Every restart of an API server breaks watches for a moment. That is shown, but is no problem yet.
const TOLERATED_DELAY: Duration = Duration::from_secs(2);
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

    fn cause(&self) -> &str {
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
    kind: &'static str,
    pub(super) progress: watch::Sender<Progress>,
    /// The watch holds the only receiver.
    demand: watch::Sender<Option<Demand>>,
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

    async fn demand(&self, needs_probe: bool) {
        let (until, mut progress) = (self.ask(needs_probe), self.progress.subscribe());
        tokio::select! {
            () = async { drop(progress.wait_for(|now| now.confirmed >= Some(until)).await) } => {}
            () = self.demand.closed() => {}
        }
    }
}

/// The watches of one kind try again one at a time, so that a server in trouble does not meet one
/// request for each namespace. This holds when one of them last succeeded.
#[derive(Default)]
pub(super) struct RetryQueue {
    pub turn: tokio::sync::Mutex<()>,
    pub last_success: watch::Sender<Option<Instant>>,
}

/// Starts the program's watches, and knows how all of them are doing. Clones share them.
#[derive(Clone)]
pub struct WatchRegistry {
    handles: Arc<Mutex<Vec<WatchHandle>>>,
    queues: Arc<Mutex<BTreeMap<&'static str, Arc<RetryQueue>>>>,
    notices: Notices,
}

impl WatchRegistry {
    pub fn new(notices: Notices) -> Self {
        Self { handles: Arc::default(), queues: Arc::default(), notices }
    }

    /// Follows objects through every error, for as long as the stream is kept. The watch makes
    /// progress only while the stream is polled, so what it confirms has also been read.
    pub fn follow<K: DeserializeOwned, T: Send + 'static>(
        &self,
        client: &Client,
        collection: Collection,
        digest: impl Fn(K) -> Option<T> + Send + Sync + 'static,
    ) -> (Changes<T>, WatchHandle) {
        let (kind, (demand, demands)) = (collection.kind, watch::channel(None));
        let progress = Progress { behind_since: Some(Instant::now()), ..Progress::default() };
        let handle = WatchHandle { kind, progress: watch::Sender::new(progress), demand };
        self.running().push(handle.clone());
        let queue = Arc::clone(lock(&self.queues).entry(kind).or_default());
        let reporting = (self.clone(), handle.progress.clone(), demands);
        (Follower::start(client.clone(), collection, digest, reporting, queue), handle)
    }

    fn running(&self) -> MutexGuard<'_, Vec<WatchHandle>> {
        let mut handles = lock(&self.handles);
        handles.retain(|handle| !handle.demand.is_closed());
        handles
    }

    /// Has each watch that seems current show that its stream works.
    pub async fn probe_all(&self) {
        let (start, handles) = (Instant::now(), self.running().clone());
        let probe = async |handle: WatchHandle| {
            let is_failing = handle.progress.borrow().failure.is_some();
            if !is_failing && timeout(2 * PATIENCE, handle.demand(true)).await.is_err() {
                // The watch may have a better explanation by now.
                handle.progress.send_modify(|progress| {
                    let failure = progress.failure.is_none().then_some(&Failure::Stalled);
                    progress.fall_behind(start, failure);
                });
                handle.suspect();
            }
        };
        join_all(handles.into_iter().map(probe)).await;
        self.announce();
    }

    pub fn reports(&self) -> Vec<WatchReport> {
        let mut reports = BTreeMap::<_, WatchReport>::new();
        for handle in self.running().iter() {
            let progress = handle.progress.borrow();
            let report = WatchReport {
                kind: handle.kind.to_owned(),
                current: progress.behind_since.is_none(),
                behind_seconds: progress.behind_since.map(|since| since.elapsed().as_secs()),
                cause: progress.behind_since.map(|_| progress.cause().to_owned()),
            };
            let worst = reports.entry(handle.kind).or_insert_with(|| report.clone());
            if report.behind_seconds > worst.behind_seconds {
                *worst = report;
            }
        }
        reports.into_values().collect()
    }

    /// Makes the problems about watches stand, or ends them.
    pub fn announce(&self) {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for WatchReport { kind, behind_seconds, cause, .. } in self.reports() {
            if behind_seconds >= Some(TOLERATED_DELAY.as_secs()) {
                by_cause.entry(cause.unwrap_or_default()).or_default().push(kind);
            }
        }
        let behind = by_cause.iter().map(|(cause, kinds)| {
            format!("changes of {} do not reach this node: {cause}", kinds.join(", "))
        });
        let unreadable = |handle: &WatchHandle| {
            let progress = handle.progress.borrow();
            let (name, cause) = progress.unreadable.first_key_value()?;
            Some(format!("the {} {name} cannot be read: {cause}", handle.kind))
        };
        let unreadable: Vec<_> = self.running().iter().filter_map(unreadable).collect();
        for (problem, sentences) in
            [(Problem::WatchBehind, behind.collect()), (Problem::ObjectUnreadable, unreadable)]
        {
            let message = (!sentences.is_empty()).then(|| sentences.join("; "));
            self.notices.set_announcing_once(problem, message);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
