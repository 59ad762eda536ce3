//! Lists and watches. Each object is cut down at once to the little that podlane uses of it.

use std::{collections::BTreeMap, fmt::Debug, mem, ops::Range, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    Api, Client, Error, Resource,
    api::{
        ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, VersionMatch,
        WatchEvent, WatchParams,
    },
    core::Request,
    runtime::watcher::DefaultBackoff,
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, warn};

use super::list;
use crate::heap;

/// How long a watch lasts. kube-proxy's last half as long, and it has fewer.
const WATCH_SECONDS: Range<u32> = 600..1200;
/// How long the server may take over a request, or overrun the end of a watch.
const PATIENCE: Duration = Duration::from_secs(90);
/// As a resource version, this asks for whatever the API server's cache holds.
const ANY_VERSION: &str = "0";
/// The statuses for a resource version that the server no longer has, and does not have yet.
const TOO_OLD: u16 = 410;
const TOO_NEW: u16 = 504;

/// A kind of object that can be listed and watched.
pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watchable for K {}

/// Lets a struct with a field `metadata` be listed and watched in place of a namespaced kind's own type.
macro_rules! stands_for {
    ($ours:ty, $theirs:ty) => {
        impl k8s_openapi::Resource for $ours {
            type Scope = k8s_openapi::NamespaceResourceScope;

            const API_VERSION: &str = <$theirs>::API_VERSION;
            const GROUP: &str = <$theirs>::GROUP;
            const KIND: &str = <$theirs>::KIND;
            const VERSION: &str = <$theirs>::VERSION;
            const URL_PATH_SEGMENT: &str = <$theirs>::URL_PATH_SEGMENT;
        }

        impl k8s_openapi::Metadata for $ours {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use stands_for;

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

pub fn name(metadata: &ObjectMeta) -> Name {
    let name = metadata.name.as_deref().unwrap_or_default();
    match &metadata.namespace {
        Some(namespace) => format!("{namespace}/{name}").into(),
        None => name.into(),
    }
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

/// The API of a kind that k8s-openapi has no type for in the oldest supported Kubernetes.
pub fn untyped(client: &Client, kind: &GroupVersionKind) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &ApiResource::from_gvk(kind))
}

/// Which objects of a kind are watched.
#[derive(Clone, Copy)]
pub enum Selector<'a> {
    All,
    /// All, of a kind that the cluster may not serve, and then there are none. With the other
    /// selectors, a server that denies the kind has failed.
    AllIfServed,
    Fields(&'a str),
    Labels(&'a str),
}

pub enum Change<T> {
    /// Every object that there is.
    All(BTreeMap<Name, T>),
    /// `None` if it has gone, or is of no interest.
    One(Name, Option<T>),
}

impl<T> Change<T> {
    pub fn apply(self, known: &mut BTreeMap<Name, T>) {
        match self {
            Self::All(all) => *known = all,
            Self::One(name, Some(new)) => drop(known.insert(name, new)),
            Self::One(name, None) => drop(known.remove(&name)),
        }
    }
}

/// Follows objects for ever, through every error. `report` hears of each error, and of each success
/// as `None`.
///
/// kube's own watcher is not used, because it lists from etcd or else in pages that the cache cannot
/// serve, and because it does not say when a watch of objects that never change has recovered.
pub fn follow<K: Watchable, T: Send + 'static>(
    api: Api<K>,
    selector: Selector<'_>,
    digest: impl Fn(K) -> Option<T> + Send + Sync + 'static,
    report: impl FnMut(Option<&Error>) + Send + 'static,
) -> BoxStream<'static, Change<T>> {
    let params = match selector {
        Selector::All | Selector::AllIfServed => WatchParams::default(),
        Selector::Labels(labels) => WatchParams::default().labels(labels),
        Selector::Fields(fields) => WatchParams::default().fields(fields),
    };
    let follower = Follower {
        api,
        params,
        is_optional: matches!(selector, Selector::AllIfServed),
        digest: Arc::new(digest),
        report: Box::new(report),
        backoff: DefaultBackoff::default(),
        version: ANY_VERSION.to_owned(),
        stage: Stage::Listing,
    };
    stream::unfold(follower, async |mut follower| Some((follower.next().await, follower))).boxed()
}

type Report = Box<dyn FnMut(Option<&Error>) + Send>;

struct Follower<K, T> {
    api: Api<K>,
    params: WatchParams,
    is_optional: bool,
    digest: Arc<dyn Fn(K) -> Option<T> + Send + Sync>,
    report: Report,
    /// Its jitter spreads the nodes' reconnections after an outage.
    backoff: DefaultBackoff,
    /// The resource version of the last change that was passed on.
    version: String,
    stage: Stage<K>,
}

enum Stage<K> {
    Listing,
    /// The cluster does not serve the kind, although it may later.
    Unserved,
    Connecting,
    Watching {
        events: BoxStream<'static, kube::Result<WatchEvent<K>>>,
        ends_at: Instant,
    },
}

fn timed_out(cause: tokio::time::error::Elapsed) -> Error {
    Error::Service(cause.into())
}

impl<K: Watchable, T: Send + 'static> Follower<K, T> {
    async fn next(&mut self) -> Change<T> {
        loop {
            match self.step().await {
                Ok(Some(change)) => return change,
                Ok(None) => {}
                Err(Error::Api(status)) if status.code == 404 && self.is_optional => {
                    self.stage = Stage::Unserved;
                    return Change::All(BTreeMap::new());
                }
                Err(error) => {
                    self.recover(&error);
                    sleep(self.backoff.next().unwrap_or(PATIENCE)).await;
                }
            }
        }
    }

    /// Chooses where to go on after an error. Only a version that is of no use costs a new list.
    fn recover(&mut self, error: &Error) {
        let code = if let Error::Api(status) = error { status.code } else { 0 };
        (self.report)(Some(error));
        let is_listing = matches!(self.stage, Stage::Listing);
        if is_listing && code == TOO_NEW {
            // etcd has been restored from a backup.
            ANY_VERSION.clone_into(&mut self.version);
        }
        let must_list = is_listing || [TOO_OLD, TOO_NEW].contains(&code);
        self.stage = if must_list { Stage::Listing } else { Stage::Connecting };
    }

    async fn step(&mut self) -> kube::Result<Option<Change<T>>> {
        match &mut self.stage {
            Stage::Listing => return self.list().await.map(|all| Some(Change::All(all))),
            Stage::Unserved => {
                // A custom resource's definition may be installed at any moment.
                let pause = if self.api.resource_url().contains("/networking.k8s.io/") {
                    600..1200
                } else {
                    15..30
                };
                sleep(Duration::from_secs(fastrand::u64(pause))).await;
                self.stage = Stage::Listing;
            }
            Stage::Connecting => {
                let seconds = fastrand::u32(WATCH_SECONDS);
                let params = self.params.clone().timeout(seconds);
                let request = timeout(PATIENCE, self.api.watch(&params, &self.version));
                let events = request.await.map_err(timed_out)??.boxed();
                let ends_at = Instant::now() + Duration::from_secs(seconds.into());
                self.stage = Stage::Watching { events, ends_at };
                (self.report)(None);
            }
            Stage::Watching { events, ends_at } => {
                let event = timeout_at(*ends_at + PATIENCE, events.next()).await;
                if let Some(event) = event.map_err(timed_out)? {
                    return self.take(event?);
                }
                if Instant::now() + Duration::from_secs(5) < *ends_at {
                    // A server that shuts down ends every node's watches at once.
                    sleep(Duration::from_millis(fastrand::u64(..1000))).await;
                }
                self.stage = Stage::Connecting;
            }
        }
        Ok(None)
    }

    async fn list(&mut self) -> kube::Result<BTreeMap<Name, T>> {
        let params = ListParams {
            label_selector: self.params.label_selector.clone(),
            field_selector: self.params.field_selector.clone(),
            ..ListParams::default().at(&self.version).matching(VersionMatch::NotOlderThan)
        };
        let request =
            Request::new(self.api.resource_url()).list(&params).map_err(Error::BuildRequest)?;
        let client = self.api.clone().into_client();
        let body = timeout(PATIENCE, client.request_stream(request)).await.map_err(timed_out)??;
        let digest = Arc::clone(&self.digest);
        let keep = move |object: K| Some((name(object.meta()), digest(object)?));
        let (version, all) = list::read(body, PATIENCE, keep).await?;
        heap::trim();
        (self.version, self.stage) = (version, Stage::Connecting);
        Ok(all)
    }

    fn take(&mut self, event: WatchEvent<K>) -> kube::Result<Option<Change<T>>> {
        let (object, exists) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
            WatchEvent::Deleted(object) => (object, false),
            WatchEvent::Bookmark(bookmark) => {
                self.version = bookmark.metadata.resource_version;
                return Ok(None);
            }
            WatchEvent::Error(status) => return Err(Error::Api(status)),
        };
        self.version = object.meta().resource_version.clone().unwrap_or_default();
        let name = name(object.meta());
        Ok(Some(Change::One(name, exists.then_some(object).and_then(&*self.digest))))
    }
}

/// Whether an error only asks for a new list. Changes go unseen until then, but nothing is broken.
pub fn is_routine(error: &Error) -> bool {
    matches!(error, Error::Api(status) if status.code == TOO_OLD)
}

/// A `report` for [`follow`] that logs the first error of each outage as a warning.
pub fn log_errors(kind: &'static str) -> impl FnMut(Option<&Error>) + Send + 'static {
    let mut is_failing = false;
    move |error| match error {
        None => is_failing = false,
        Some(error) if is_routine(error) || mem::replace(&mut is_failing, true) => {
            debug!(kind, error = error.to_string(), "cannot watch");
        }
        Some(error) => {
            warn!(kind, error = error.to_string(), "a watch broke off, and will be repeated");
        }
    }
}

#[cfg(test)]
mod tests;
