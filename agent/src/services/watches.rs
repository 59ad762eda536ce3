//! The watches of Services and EndpointSlices.

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::Client;

use super::{service::Service, slice::Slice};
use crate::cluster::watch::{Change, Collection, WatchHandle, WatchRegistry};

pub enum Update {
    Services(Change<Service>),
    Slices(Change<Slice>),
}

pub struct Watches {
    pub updates: BoxStream<'static, Vec<Update>>,
    handles: Vec<WatchHandle>,
}

impl Watches {
    pub fn are_current(&self) -> bool {
        self.handles.iter().all(WatchHandle::is_current)
    }

    pub fn start(registry: &WatchRegistry, client: &Client, needs_slices: bool) -> Self {
        let (services, handle) =
            registry.follow(client, Collection::of::<core::Service>(), Service::of);
        let (mut updates, mut handles) =
            (vec![services.map(Update::Services).boxed()], vec![handle]);
        if needs_slices {
            let proxied =
                Collection::of::<EndpointSlice>().with_labels("!service.kubernetes.io/headless");
            let (slices, handle) = registry.follow(client, proxied, Slice::of);
            updates.push(slices.map(Update::Slices).boxed());
            handles.push(handle);
        }
        Self { updates: stream::select_all(updates).ready_chunks(256).boxed(), handles }
    }
}
