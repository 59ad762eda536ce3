//! Lists and watches. Objects are read untyped and cut down at once to the little that podlane uses.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    runtime::watcher::{self, Event, watcher},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::{
    heap,
    notices::{Notices, Problem},
};

const PAGE: u32 = 200;
/// The server ends each watch after this long, so a connection that is silent for longer is dead.
pub const WATCH_SECONDS: u32 = 60;

/// Group, version, kind and plural.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind(&'static str, &'static str, &'static str, &'static str);

pub const NODES: Kind = Kind("", "v1", "Node", "nodes");
pub const PODS: Kind = Kind("", "v1", "Pod", "pods");
pub const SERVICES: Kind = Kind("", "v1", "Service", "services");
pub const EVENTS: Kind = Kind("", "v1", "Event", "events");
pub const CONFIG_MAPS: Kind = Kind("", "v1", "ConfigMap", "configmaps");
pub const DAEMON_SETS: Kind = Kind("apps", "v1", "DaemonSet", "daemonsets");
pub const SLICES: Kind = Kind("discovery.k8s.io", "v1", "EndpointSlice", "endpointslices");
pub const SERVICE_CIDRS: Kind = Kind("networking.k8s.io", "v1", "ServiceCIDR", "servicecidrs");
pub const NETWORK_POLICIES: Kind =
    Kind("networking.k8s.io", "v1", "NetworkPolicy", "networkpolicies");
pub const ENI_CONFIGS: Kind = Kind("crd.k8s.amazonaws.com", "v1alpha1", "ENIConfig", "eniconfigs");

impl Kind {
    pub fn api(self, client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(self.0, self.1, self.2),
            self.3,
        );
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        }
    }

    /// Reads every object of this kind once, a page at a time.
    pub async fn list<T>(
        self,
        client: &Client,
        labels: &str,
        digest: impl Fn(Object) -> Option<T>,
    ) -> kube::Result<Vec<T>> {
        let (mut all, mut params) = (Vec::new(), ListParams::default().labels(labels).limit(PAGE));
        loop {
            let page = self.api(client, None).list(&params).await?;
            all.extend(page.items.into_iter().map(Object).filter_map(&digest));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }
}

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

pub struct Object(pub DynamicObject);

impl Object {
    pub fn name(&self) -> Name {
        let name = self.0.metadata.name.as_deref().unwrap_or_default();
        match &self.0.metadata.namespace {
            Some(namespace) => format!("{namespace}/{name}").into(),
            None => name.into(),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.0.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    /// A top-level field, or its default if the object has none.
    pub fn part<T: DeserializeOwned + Default>(&self, field: &str) -> Option<T> {
        let part = Option::<T>::deserialize(&self.0.data[field]).map(Option::unwrap_or_default);
        part.inspect_err(
            |error| warn!(object = &*self.name(), field, %error, "cannot read an object"),
        )
        .ok()
    }
}

pub enum Change<T> {
    /// Every object that there is.
    All(BTreeMap<Name, T>),
    /// `None` if it has gone, or is of no interest.
    One(Name, Option<T>),
}

/// Follows the objects that a field selector picks, for ever.
pub fn follow<T: Send + 'static>(
    client: &Client,
    kind: Kind,
    fields: &str,
    notices: &Notices,
    digest: fn(Object) -> Option<T>,
) -> impl Stream<Item = Change<T>> + Send + use<T> {
    let mut listed = BTreeMap::new();
    events(client, kind, fields, notices.clone()).filter_map(move |event| {
        let read = |object| {
            let object = Object(object);
            (object.name(), digest(object))
        };
        std::future::ready(match event {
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
            Event::Delete(object) => Some(Change::One(Object(object).name(), None)),
        })
    })
}

/// Waits out errors. A kind that the cluster does not serve counts as having no objects.
fn events(
    client: &Client,
    kind: Kind,
    fields: &str,
    notices: Notices,
) -> stream::BoxStream<'static, Event<DynamicObject>> {
    let mut config =
        watcher::Config::default().fields(fields).timeout(WATCH_SECONDS).page_size(PAGE);
    if !fields.is_empty() {
        // Only the API server's cache has an index for these, and it serves no pages.
        config = config.any_semantic();
        config.page_size = None;
    }
    if kind == SLICES {
        config = config.labels("!service.kubernetes.io/headless");
    }
    let source = watcher(kind.api(client, None), config).boxed();
    let events =
        stream::unfold((source, notices, 0), move |(mut source, notices, mut pause)| async move {
            loop {
                if pause > 0 {
                    sleep(Duration::from_millis(fastrand::u64(pause / 2..pause))).await;
                }
                match source.next().await? {
                    // It comes before each attempt to list, and so is no sign of life.
                    Ok(Event::Init) => return Some((Event::Init, (source, notices, pause))),
                    Ok(event) => {
                        if kind == NODES {
                            notices.set(Problem::ApiServerUnreachable, None);
                        }
                        return Some((event, (source, notices, 0)));
                    }
                    Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                        if status.code == 404 =>
                    {
                        return Some((Event::InitDone, (source, notices, 60_000)));
                    }
                    Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                    Err(error @ watcher::Error::InitialListFailed(_)) if kind == NODES => {
                        notices.set(
                            Problem::ApiServerUnreachable,
                            Some(format!("cannot read this Node: {error}")),
                        );
                        pause = (pause * 2).clamp(250, 4000);
                    }
                    Err(error) => {
                        if pause == 0 {
                            warn!(
                                kind = kind.2,
                                error = error.to_string(),
                                "a watch broke off, and will be repeated"
                            );
                        }
                        debug!(kind = kind.2, error = error.to_string(), "cannot watch");
                        pause = (pause * 2).clamp(250, 8000);
                    }
                }
            }
        });
    events.boxed()
}
