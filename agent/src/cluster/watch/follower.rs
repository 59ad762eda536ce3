//! One watch: a list, then a stream of changes, and the way back after every failure.
//!
//! kube's own watcher is not used, because one object that it cannot parse stops it, and because it
//! does not say when it has caught up.
//!
//! A stream has no mark for "nothing further has happened". A *probe* shows that a watch has caught up:
//! it waits until the server's cache has the latest version, and then takes a stream of one second from
//! that cache, which must reach that version or fall silent. For a small collection there is a quicker
//! proof: a list with the versions that are known already.

use std::{collections::BTreeMap, io, mem, ops::Range, sync::Arc, time::Duration};

use futures::{
    AsyncBufReadExt, StreamExt,
    stream::{self, BoxStream},
};
use kube::{Client, core::Status};
use podlane_messages::api_object;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::debug;

use super::{
    Change, Changes, Collection, Failure, Name,
    collection::HttpRequest,
    header::Header,
    health::{Demand, Progress},
    list,
    request::{self, LONGEST_PATIENCE, PATIENCE},
};
use crate::heap;

/// How long a stream lasts. kube-proxy's last half as long, and it has fewer.
const STREAM_SECONDS: Range<u32> = 600..1200;
const PROBE_SECONDS: u32 = 1;
/// A probe that has been silent for this long at its end has no backlog.
const PROBE_SILENCE: Duration = Duration::from_millis(500);
/// The server sends a bookmark each minute. A stream that is silent for longer is probed.
const LONGEST_SILENCE: Duration = Duration::from_secs(75);
/// The pause after a failure doubles up to this, so that a missed change binds soon after an outage.
const PAUSES: Range<Duration> = Duration::from_millis(400)..Duration::from_secs(3);
/// Above this much metadata, a probe is kinder to the server than a list.
const MOST_COMPARED_BYTES: usize = 1 << 20;
const NOT_FOUND: u16 = 404;
/// The statuses for a resource version that the server no longer has, and does not have yet.
const TOO_OLD: u16 = 410;
const TOO_NEW: u16 = 504;

type Digest<T> = Arc<dyn Fn(&RawValue) -> serde_json::Result<Option<T>> + Send + Sync>;
/// Each object's resource version, and the length of its metadata.
type Versions = BTreeMap<Name, (u64, usize)>;
/// Has the problems about watches brought up to date.
type Announce = Box<dyn Fn() + Send + Sync>;

/// How a watch is asked about its state, and tells of it.
pub struct Reporting {
    pub announce: Announce,
    pub progress: watch::Sender<Progress>,
    pub demands: watch::Receiver<Option<Demand>>,
}

/// The watches of one kind try again one at a time, so that a server in trouble does not meet one
/// request for each namespace. This holds when one of them last succeeded.
#[derive(Default)]
pub struct RetryQueue {
    turn: tokio::sync::Mutex<()>,
    last_success: watch::Sender<Option<Instant>>,
}

pub struct Follower<T> {
    client: Client,
    collection: Collection,
    digest: Digest<T>,
    announce: Announce,
    progress: watch::Sender<Progress>,
    demands: watch::Receiver<Option<Demand>>,
    queue: Arc<RetryQueue>,
    stage: Stage,
    /// The resource version of the last change that was passed on.
    version: u64,
    /// Empty unless the collection is often confirmed.
    versions: Versions,
    pause: Duration,
    list_patience: Duration,
}

enum Stage {
    Listing,
    /// The reader has taken a list that was asked for at this time.
    Listed {
        at: Instant,
        is_served: bool,
    },
    /// The cluster does not serve the kind, although it may later.
    Unserved,
    Connecting,
    /// The next stream is to be a probe.
    Probing,
    Streaming(Stream),
}

struct Stream {
    lines: BoxStream<'static, io::Result<String>>,
    ends_at: Instant,
    heard_at: Instant,
    probe: Option<Probe>,
}

/// A probe confirms the changes from before its start, when the cluster had this resource version.
#[derive(Clone, Copy)]
struct Probe {
    started_at: Instant,
    latest: u64,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<T: Send + 'static> Follower<T> {
    pub fn start<K: DeserializeOwned>(
        client: Client,
        collection: Collection,
        digest: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        Reporting { announce, progress, demands }: Reporting,
        queue: Arc<RetryQueue>,
    ) -> Changes<T> {
        let follower = Self {
            client,
            collection,
            digest: Arc::new(move |item| api_object::read(item).map(&digest)),
            announce,
            progress,
            demands,
            queue,
            stage: Stage::Listing,
            version: 0,
            versions: Versions::new(),
            pause: PAUSES.start,
            list_patience: 2 * PATIENCE,
        };
        stream::unfold(follower, async |mut it| Some((it.next().await, it))).boxed()
    }

    async fn next(&mut self) -> Change<T> {
        loop {
            // The reader has come back, so it has taken the last change.
            self.progress.send_modify(|progress| progress.version = self.version);
            let (start, is_listing) = (Instant::now(), matches!(self.stage, Stage::Listing));
            let is_waiting = matches!(self.stage, Stage::Streaming(_));
            match self.step().await {
                Ok(Some(change)) => return change,
                Ok(None) => {}
                Err(failure) => {
                    let must_list = is_listing
                        || matches!(failure, Failure::Unreadable(_) | Failure::UnreadableObject(_))
                        || matches!(failure.code(), Some(NOT_FOUND | TOO_OLD | TOO_NEW));
                    self.stage = if must_list { Stage::Listing } else { Stage::Probing };
                    self.recover(if is_waiting { Instant::now() } else { start }, &failure).await;
                }
            }
        }
    }

    /// Leaves the next stage in `self.stage`, unless it fails.
    async fn step(&mut self) -> Result<Option<Change<T>>, Failure> {
        match mem::replace(&mut self.stage, Stage::Probing) {
            Stage::Listing => return self.list().await.map(|all| Some(Change::All(all))),
            Stage::Listed { at, is_served: false } => {
                self.catch_up(at);
                self.stage = Stage::Unserved;
            }
            // If lists work and streams do not, the watch must not seem to have recovered.
            Stage::Listed { .. } if self.progress.borrow().failure.is_some() => {}
            Stage::Listed { at, .. } => {
                self.catch_up(at);
                self.stage = Stage::Connecting;
            }
            Stage::Unserved => {
                let seconds = if self.collection.is_built_in() { 600..1200 } else { 15..30 };
                let pause = Duration::from_secs(fastrand::u64(seconds));
                let _ = timeout(pause, unmet(&mut self.demands, &self.progress)).await;
                self.stage = Stage::Listing;
            }
            Stage::Connecting => self.connect(None).await?,
            Stage::Probing => self.start_probe().await?,
            Stage::Streaming(stream) => return self.read(stream).await,
        }
        Ok(None)
    }

    /// Notes that the reader has every change from before `moment`, and that the watch works.
    fn catch_up(&mut self, moment: Instant) {
        let was_behind = self.progress.borrow().behind_since.is_some();
        self.progress.send_modify(|progress| {
            (progress.confirmed, progress.behind_since, progress.failure) =
                (Some(moment), None, None);
        });
        if was_behind {
            self.pause = PAUSES.start;
            self.queue.last_success.send_replace(Some(Instant::now()));
            (self.announce)();
        }
    }

    async fn recover(&mut self, since: Instant, failure: &Failure) {
        debug!(kind = self.collection.kind, %failure, "a watch has broken off");
        // Versions expire, and servers restart. Neither shows that something is broken, the first time.
        let is_routine = (failure.code() == Some(TOO_OLD) || matches!(failure, Failure::Ended))
            && self.pause == PAUSES.start;
        self.progress.send_modify(|it| it.fall_behind(since, (!is_routine).then_some(failure)));
        (self.announce)();
        // The jitter spreads the nodes' requests after an outage.
        let pause = self.pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        self.pause = PAUSES.end.min(2 * self.pause);
        let (failed_at, mut successes) = (Instant::now(), self.queue.last_success.subscribe());
        if matches!(failure, Failure::Stalled) {
            return;
        }
        sleep(failure.retry_after().unwrap_or_default()).await;
        tokio::select! {
            () = async { drop(successes.wait_for(|at| *at > Some(failed_at)).await) } => {}
            () = async { let _turn = self.queue.turn.lock().await; sleep(pause).await } => {}
        }
    }

    async fn list(&mut self) -> Result<BTreeMap<Name, T>, Failure> {
        let (at, patience) = (Instant::now(), self.list_patience);
        let body = match request::stream(&self.client, self.collection.list(), patience).await {
            Err(failure) if failure.code() == Some(NOT_FOUND) && self.collection.is_optional => {
                self.stage = Stage::Listed { at, is_served: false };
                return Ok(BTreeMap::new());
            }
            Err(Failure::Stalled) => {
                self.list_patience = LONGEST_PATIENCE.min(2 * patience);
                return Err(Failure::Stalled);
            }
            answer => answer?,
        };
        let (digest, has_versions) = (Arc::clone(&self.digest), self.collection.is_often_confirmed);
        let nothing = (BTreeMap::new(), Versions::new(), BTreeMap::new());
        let keep =
            move |kept: &mut (BTreeMap<_, _>, Versions, BTreeMap<_, _>), header, item: &_| {
                let (Header { name, version, metadata_bytes }, (all, versions, unreadable)) =
                    (header, kept);
                versions.extend(has_versions.then(|| (name.clone(), (version, metadata_bytes))));
                match digest(item) {
                    Ok(digested) => all.extend(digested.map(|digested| (name, digested))),
                    Err(error) => unreadable.extend([(name, error.to_string())]),
                }
            };
        let (version, (all, versions, unreadable)) =
            list::read(body, patience, nothing, keep).await?;
        heap::trim();
        self.progress.send_modify(|progress| progress.unreadable = unreadable);
        (self.announce)();
        self.check_readable()?;
        (self.version, self.versions) = (version, versions);
        self.stage = Stage::Listed { at, is_served: true };
        Ok(all)
    }

    async fn read_versions(&mut self, request: HttpRequest) -> Result<(u64, Versions), Failure> {
        let body = request::stream(&self.client, request, PATIENCE).await?;
        let keep = |versions: &mut Versions, header: Header, _: &RawValue| {
            versions.insert(header.name, (header.version, header.metadata_bytes));
        };
        Ok(list::read(body, PATIENCE, Versions::new(), keep).await?)
    }

    async fn start_probe(&mut self) -> Result<(), Failure> {
        let started_at = Instant::now();
        let (latest, _) = self.read_versions(self.collection.read_latest_version()).await?;
        // If etcd has been restored from a backup, or the cache lags, a stream would stay silent.
        if latest >= self.version && self.await_cache(latest).await? {
            return self.connect(Some(Probe { started_at, latest })).await;
        }
        self.progress.send_modify(|progress| progress.failure = None);
        self.stage = Stage::Listing;
        Ok(())
    }

    /// Returns whether the server's cache has reached a version in time.
    ///
    /// The server waits 3 s for that, and an older etcd tells a quiet kind's cache of its progress only every 5 s. A
    /// large collection is worth a second wait, since the alternative is to list it for every ADD.
    async fn await_cache(&mut self, version: u64) -> Result<bool, Failure> {
        for _ in 0..=u8::from(self.is_too_large_to_compare()) {
            match self.read_versions(self.collection.await_cache(version)).await {
                Err(failure) if failure.code() == Some(TOO_NEW) => {}
                answer => return answer.map(|_| true),
            }
        }
        Ok(false)
    }

    fn is_too_large_to_compare(&self) -> bool {
        self.versions.values().map(|(_, bytes)| bytes).sum::<usize>() > MOST_COMPARED_BYTES
    }

    async fn connect(&mut self, probe: Option<Probe>) -> Result<(), Failure> {
        let seconds = if probe.is_some() { PROBE_SECONDS } else { fastrand::u32(STREAM_SECONDS) };
        let request = self.collection.watch(self.version, seconds);
        // The server's clock may run a little fast.
        let ends_at = Instant::now() + Duration::from_secs(seconds.into()).mul_f32(0.99);
        let lines = request::stream(&self.client, request, PATIENCE).await?.lines().boxed();
        self.stage = Stage::Streaming(Stream { lines, ends_at, heard_at: Instant::now(), probe });
        Ok(())
    }

    async fn read(&mut self, mut stream: Stream) -> Result<Option<Change<T>>, Failure> {
        let is_probe = stream.probe.is_some();
        let silence = if is_probe { PATIENCE } else { LONGEST_SILENCE };
        let deadline = sleep_until(stream.heard_at + silence);
        let line = tokio::select! {
            biased;
            line = stream.lines.next() => line,
            demand = unmet(&mut self.demands, &self.progress), if !is_probe => {
                return self.confirm(demand, stream).await.map(|()| None);
            }
            () = deadline => return if is_probe { Err(Failure::Stalled) } else { Ok(None) },
        };
        if let Some(line) = line {
            self.stage = Stage::Streaming(Stream { heard_at: Instant::now(), ..stream });
            return self.take(&line.map_err(|error| Failure::connection(&error))?);
        }
        if Instant::now() < stream.ends_at {
            return Err(Failure::Ended);
        }
        if let Some(Probe { started_at, latest }) = stream.probe {
            // The server ends a stream on time, even in the middle of a backlog.
            if self.version < latest && stream.heard_at.elapsed() < PROBE_SILENCE {
                return Ok(None);
            }
            self.catch_up(started_at);
        }
        self.stage = Stage::Connecting;
        Ok(None)
    }

    /// Meets a demand by comparing versions, or by a new list if they differ. It leaves a collection that
    /// is not fit for this to a probe.
    async fn confirm(&mut self, demand: Demand, stream: Stream) -> Result<(), Failure> {
        if demand.needs_probe
            || !self.collection.is_often_confirmed
            || self.is_too_large_to_compare()
        {
            return Ok(());
        }
        let (start, request) = (Instant::now(), self.collection.list_metadata());
        let (_, latest) = self.read_versions(request).await?;
        let version = |(name, &(version, _)): (&Name, &(u64, usize))| (name.clone(), version);
        if latest.iter().map(version).eq(self.versions.iter().map(version)) {
            self.catch_up(start);
            self.stage = Stage::Streaming(stream);
        } else {
            self.stage = Stage::Listing;
        }
        Ok(())
    }

    fn take(&mut self, line: &str) -> Result<Option<Change<T>>, Failure> {
        let Event { r#type, object } = serde_json::from_str(line)?;
        if r#type == "ERROR" {
            let Status { code, message, .. } = serde_json::from_str(object.get())?;
            return Err(Failure::Refused { code, message, retry_after: None });
        }
        let Header { name, version, metadata_bytes } = Header::read(object)?;
        let digested = match r#type {
            "BOOKMARK" => {
                self.version = version;
                return Ok(None);
            }
            "DELETED" => {
                self.versions.remove(&name);
                Ok(None)
            }
            _ => {
                let known = (name.clone(), (version, metadata_bytes));
                self.versions.extend(self.collection.is_often_confirmed.then_some(known));
                (self.digest)(object)
            }
        };
        let is_news = self.progress.send_if_modified(|progress| match &digested {
            Ok(_) => progress.unreadable.remove(&name).is_some(),
            Err(error) => progress.unreadable.insert(name.clone(), error.to_string()).is_none(),
        });
        if is_news {
            (self.announce)();
        }
        self.check_readable()?;
        self.version = version;
        Ok(Some(Change::One(name, digested.ok().flatten())))
    }

    fn check_readable(&self) -> Result<(), Failure> {
        let unreadable = self.progress.borrow().unreadable.keys().next().cloned();
        let fatal = unreadable.filter(|_| self.collection.needs_every_object);
        fatal.map_or(Ok(()), |name| Err(Failure::UnreadableObject(name)))
    }
}

/// The next demand that has not been met.
async fn unmet(
    demands: &mut watch::Receiver<Option<Demand>>,
    progress: &watch::Sender<Progress>,
) -> Demand {
    loop {
        let demand = *demands.borrow_and_update();
        match demand {
            Some(demand) if progress.borrow().confirmed < Some(demand.until) => return demand,
            // The registry keeps a sender for as long as the watch runs.
            _ => drop(demands.changed().await),
        }
    }
}
