//! Lists and watches. Each object is cut down at once to the little that podlane uses of it.

use std::{collections::BTreeMap, fmt::Debug, future::ready, mem, sync::Arc};

use futures::{Stream, StreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use tracing::{debug, warn};

use crate::heap;

const PAGE: u32 = 200;
/// The server ends each watch after this long, so a connection that is silent for longer is dead.
pub const WATCH_SECONDS: u32 = 60;

/// A kind of object that can be listed and watched.
pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watchable for K {}

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

fn name(metadata: &ObjectMeta) -> Name {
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

/// Reads the objects that a label selector picks, once, a page at a time.
pub async fn list<K: Watchable, T>(
    api: Api<K>,
    labels: &str,
    digest: impl Fn(K) -> Option<T>,
) -> kube::Result<Vec<T>> {
    let (mut all, mut params) = (Vec::new(), ListParams::default().labels(labels).limit(PAGE));
    loop {
        let page = api.list(&params).await?;
        all.extend(page.items.into_iter().filter_map(&digest));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// Which objects of a kind are watched.
#[derive(Clone, Copy)]
pub enum Selector<'a> {
    All,
    Fields(&'a str),
    Labels(&'a str),
}

pub enum Change<T> {
    /// Every object that there is.
    All(BTreeMap<Name, T>),
    /// `None` if it has gone, or is of no interest.
    One(Name, Option<T>),
}

/// Follows objects for ever, through every error. `report` hears of each error, and of each success
/// as `None`. A kind that the cluster does not serve counts as having no objects.
pub fn follow<K: Watchable, T: Send + 'static>(
    api: Api<K>,
    selector: Selector<'_>,
    digest: fn(K) -> Option<T>,
    report: impl FnMut(Option<&watcher::Error>) + Send + 'static,
) -> BoxStream<'static, Change<T>> {
    let mut listed = BTreeMap::new();
    let read = move |object: K| (name(object.meta()), digest(object));
    let changes = events(api, selector, report).filter_map(move |event| {
        ready(match event {
            Event::Init => {
                listed.clear();
                None
            }
            Event::InitApply(object) => {
                let (name, digest) = read(object);
                listed.extend(digest.map(|digest| (name, digest)));
                None
            }
            Event::InitDone => {
                heap::trim();
                Some(Change::All(mem::take(&mut listed)))
            }
            Event::Apply(object) => {
                let (name, digest) = read(object);
                Some(Change::One(name, digest))
            }
            Event::Delete(object) => Some(Change::One(name(object.meta()), None)),
        })
    });
    changes.boxed()
}

fn events<K: Watchable, R: FnMut(Option<&watcher::Error>)>(
    api: Api<K>,
    selector: Selector<'_>,
    mut report: R,
) -> impl Stream<Item = Event<K>> + use<K, R> {
    let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
    let config = match selector {
        Selector::All => config,
        Selector::Labels(labels) => config.labels(labels),
        // Only the API server's cache has an index for fields, and it serves no pages.
        Selector::Fields(fields) => {
            watcher::Config { page_size: None, ..config.fields(fields).any_semantic() }
        }
    };
    watcher(api, config).default_backoff().filter_map(move |outcome| {
        ready(match outcome {
            // It comes before each attempt to list, and so does not show that the server answers.
            Ok(Event::Init) => Some(Event::Init),
            Ok(event) => {
                report(None);
                Some(event)
            }
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                if status.code == 404 =>
            {
                Some(Event::InitDone)
            }
            Err(watcher::Error::WatchError(status)) if status.code == 410 => None,
            Err(error) => {
                report(Some(&error));
                None
            }
        })
    })
}

/// A `report` for [`follow`] that logs the first error of each outage as a warning.
pub fn log_errors(kind: &'static str) -> impl FnMut(Option<&watcher::Error>) + Send + 'static {
    let mut is_failing = false;
    move |error| match (
        error.map(ToString::to_string),
        mem::replace(&mut is_failing, error.is_some()),
    ) {
        (Some(error), false) => warn!(kind, error, "a watch broke off, and will be repeated"),
        (Some(error), true) => debug!(kind, error, "cannot watch"),
        (None, _) => {}
    }
}
