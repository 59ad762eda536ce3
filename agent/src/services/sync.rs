//! Writes the Services' changes to the maps. A large Service takes a while, so this has a thread of
//! its own.

use std::{mem, thread, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};
use kube::Api;
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval},
};
use tracing::warn;

use super::{
    backends::Locality,
    catalog::{Catalog, Stale},
    health::{self, HealthChecks},
    leftovers::Leftovers,
    names::ServiceNames,
    proxied::Proxied,
    service::Service,
    slice::Slice,
};
use crate::{
    cluster::{
        Cluster, View,
        watch::{Change, Name, Selector, follow, log_errors},
    },
    datapath::ServiceMaps,
    host::processes::OtherDaemons,
    notices::{Notices, Problem, Reason, Subject},
    settings::ServiceMode,
};

enum Update {
    Services(Change<Service>),
    Slices(Change<Slice>),
}

struct ServiceSync {
    cluster: Cluster,
    view: watch::Receiver<View>,
    notices: Notices,
    here: Locality,
    proxied: Proxied,
    leftovers: Leftovers,
    /// Absent beside kube-proxy.
    proxy: Option<(ServiceMaps, HealthChecks)>,
    /// Nothing is written, and so nothing is removed, before the first lists are complete.
    has_services: bool,
    has_slices: bool,
    is_announced: bool,
    /// What the maps had no room for. It is tried again at the next tick.
    unwritten: Stale,
    changed: mpsc::Sender<()>,
}

/// Starts to keep the Services' maps. A message says that they are complete and have changed.
pub fn start(
    cluster: &Cluster,
    notices: &Notices,
    names: ServiceNames,
    mode: ServiceMode,
    daemons: watch::Receiver<OtherDaemons>,
) -> Result<mpsc::Receiver<()>> {
    let (changed, receiver) = mpsc::channel(1);
    let Some(node) = cluster.own_node() else {
        return Ok(changed.try_send(()).map(|()| receiver)?);
    };
    cluster.follow_service_ranges(&node.client);
    let services =
        follow(Api::all(node.client.clone()), Selector::All, Service::of, log_errors("Service"));
    let mut updates = vec![services.map(Update::Services).boxed()];
    let mut proxy = None;
    if mode == ServiceMode::Ebpf {
        let selector = Selector::Labels("!service.kubernetes.io/headless");
        let slices =
            follow(Api::all(node.client.clone()), selector, Slice::of, log_errors("EndpointSlice"));
        updates.push(slices.map(Update::Slices).boxed());
        proxy = Some((ServiceMaps::open()?, HealthChecks::default()));
    }
    let sync = ServiceSync {
        cluster: cluster.clone(),
        view: cluster.view(),
        notices: notices.clone(),
        here: Locality { node: node.name.clone(), zone: None },
        proxied: Proxied::open()?,
        leftovers: Leftovers::default(),
        has_services: false,
        has_slices: proxy.is_none(),
        is_announced: false,
        unwritten: Stale::default(),
        proxy,
        changed,
    };
    let (runtime, updates) =
        (Handle::current(), stream::select_all(updates).ready_chunks(256).boxed());
    let run = move || runtime.block_on(sync.run(names, updates, daemons));
    thread::Builder::new().name("services".into()).spawn(run)?;
    Ok(receiver)
}

impl ServiceSync {
    async fn run(
        mut self,
        shared: ServiceNames,
        mut updates: stream::BoxStream<'static, Vec<Update>>,
        daemons: watch::Receiver<OtherDaemons>,
    ) {
        let mut view = self.cluster.view();
        let mut ticks = interval(Duration::from_secs(2));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(batch) = updates.next() => self.apply(&mut shared.lock(), batch),
                Ok(()) = view.changed() => {}
                _ = ticks.tick() => self.tick(&mut shared.lock(), *daemons.borrow()),
            }
            if self.has_services && self.has_slices {
                let outcome = self.write(&mut shared.lock());
                if outcome.is_err()
                    || (self.unwritten.frontends.is_empty() && self.unwritten.addresses.is_empty())
                {
                    self.notices.track(Problem::ServiceMapsFull, outcome);
                }
            }
        }
    }

    fn apply(&mut self, catalog: &mut Catalog, batch: Vec<Update>) {
        for update in batch {
            match update {
                Update::Services(change) => {
                    self.has_services = true;
                    catalog.change_services(change);
                }
                Update::Slices(change) => {
                    self.has_slices = true;
                    catalog.change_slices(change);
                }
            }
        }
    }

    fn tick(&mut self, catalog: &mut Catalog, daemons: OtherDaemons) {
        catalog.stale.addresses.append(&mut self.unwritten.addresses);
        catalog.stale.frontends.append(&mut self.unwritten.frontends);
        let Some((maps, _)) = &mut self.proxy else { return };
        maps.collect();
        if self.is_announced
            && let Err(error) =
                self.leftovers.clear(daemons.kube_proxy, |key| maps.get(key).is_some())
        {
            warn!(error = format!("{error:#}"), "cannot delete kube-proxy's conntrack entries");
        }
        let message = "kube-proxy runs on this node, although services.mode is ebpf; traffic stays \
                       correct, but its rules cost time, so remove it";
        self.notices.set(Problem::KubeProxyRunning, daemons.kube_proxy.then(|| message.into()));
    }

    /// What does not fit stays as it was.
    fn write(&mut self, catalog: &mut Catalog) -> Result<()> {
        let mut has_changed = self.follow_view(catalog)?;
        let stale = mem::take(&mut catalog.stale);
        let mut outcome = Ok(());
        let mut note = |written: Result<bool>| match written {
            Ok(is_changed) => {
                has_changed |= is_changed;
                true
            }
            Err(error) => {
                outcome = Err(error);
                false
            }
        };
        for address in stale.addresses {
            if !note(self.proxied.set_address(address, catalog.has_address(address))) {
                self.unwritten.addresses.insert(address);
            }
        }
        if let Some((maps, _)) = &mut self.proxy {
            for key in stale.frontends {
                if !note(maps.set(key, catalog.target(key, &self.here).as_ref())) {
                    self.unwritten.frontends.insert(key);
                }
            }
        }
        stale.services.iter().for_each(|name| self.report(catalog, name));
        if !mem::replace(&mut self.is_announced, true) || has_changed {
            // A full channel means that the agent has yet to hear of the last change.
            let _ = self.changed.try_send(());
        }
        outcome
    }

    /// Takes in the node's zone and the Service ranges, and at first what the last agent left.
    fn follow_view(&mut self, catalog: &mut Catalog) -> Result<bool> {
        let view = self.view.borrow();
        let zone =
            view.node.as_ref().and_then(|node| node.role.labels.get("topology.kubernetes.io/zone"));
        if zone != self.here.zone.as_ref() {
            self.here.zone = zone.cloned();
            catalog.touch_frontends();
        }
        if !self.is_announced
            && let Some((maps, _)) = &self.proxy
        {
            catalog.stale.frontends.extend(maps.keys());
            tokio::spawn(health::serve_node(self.cluster.view()));
        }
        self.proxied.set_ranges(&view.service_ranges, catalog)
    }

    /// Keeps a Service's health check and Events up to date.
    fn report(&mut self, catalog: &Catalog, name: &Name) {
        if &**name == "default/kubernetes" {
            let address = catalog.services.get(name).and_then(|service| service.addresses.first());
            self.cluster.set_first_service(address.map(|own| own.1.into()));
        }
        let Some((_, health)) = &mut self.proxy else { return };
        let service = catalog.services.get(name).filter(|service| !service.is_foreign);
        let port = service.and_then(|service| service.health_port);
        health.set(
            name,
            port.map(|port| (port, self.here.ready_endpoints(&catalog.slices_of(name)))),
        );
        if let Some((uid, (namespace, name))) =
            service.and_then(|s| s.unsupported.clone()).zip(name.split_once('/'))
        {
            let subject = Subject::Service { namespace: namespace.into(), name: name.into(), uid };
            let message = "podlane does not support SCTP, so this Service's SCTP ports do not work";
            self.notices.tell(subject, Reason::UnsupportedProtocol, message.into());
        }
    }
}
