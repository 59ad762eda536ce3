//! Starts the program's watches, and reports how they are doing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::join_all;
use kube::Client;
use podlane_messages::report::WatchReport;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Changes, Collection, Failure,
    follower::{Follower, Reporting, RetryQueue},
    health::{Progress, WatchHandle},
    request::PATIENCE,
};
use crate::notices::{Notices, Problem};

/// Every restart of an API server breaks watches for a moment. That is shown, but is no problem yet.
const TOLERATED_DELAY: Duration = Duration::from_secs(2);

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
        let registry = self.clone();
        let announce = Box::new(move || registry.announce());
        let reporting = Reporting { announce, progress: handle.progress.clone(), demands };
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
