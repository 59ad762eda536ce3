//! The watches of Services and EndpointSlices.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::{Api, Client};

use super::{service::Service, slice::Slice};
use crate::cluster::watch::{Change, Selector, follow, log_errors};

pub enum Update {
    Services(Change<Service>),
    Slices(Change<Slice>),
}

pub struct Watches {
    pub updates: BoxStream<'static, Vec<Update>>,
    /// For each watch, whether its last attempt failed.
    failing: Arc<[AtomicBool; 2]>,
}

impl Watches {
    /// Whether changes may be going unnoticed.
    pub fn is_failing(&self) -> bool {
        self.failing.iter().any(|failing| failing.load(Relaxed))
    }

    pub fn start(client: &Client, needs_slices: bool) -> Self {
        let failing = Arc::<[AtomicBool; 2]>::default();
        let report = |index: usize, kind| {
            let (failing, mut log) = (Arc::clone(&failing), log_errors(kind));
            move |error: Option<&kube::Error>| {
                failing[index].store(error.is_some(), Relaxed);
                log(error);
            }
        };
        let services =
            follow(Api::all(client.clone()), Selector::All, Service::of, report(0, "Service"));
        let mut updates = vec![services.map(Update::Services).boxed()];
        if needs_slices {
            let selector = Selector::Labels("!service.kubernetes.io/headless");
            let slices =
                follow(Api::all(client.clone()), selector, Slice::of, report(1, "EndpointSlice"));
            updates.push(slices.map(Update::Slices).boxed());
        }
        Self { updates: stream::select_all(updates).ready_chunks(256).boxed(), failing }
    }
}
