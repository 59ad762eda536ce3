//! Services. In every mode the programs learn which addresses a proxy may rewrite. In `ebpf` mode
//! they also get each frontend's backends.

mod catalog;
mod choice;
mod health;
mod model;
mod proxied;

use std::{
    mem,
    net::Ipv4Addr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, stream};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval},
};

use self::{
    catalog::{Catalog, Stale},
    choice::Here,
    health::HealthChecks,
    model::{Service, Slice},
    proxied::Proxied,
};
use super::{
    Cluster, OwnNode,
    objects::{self, Change, Name, Object},
};
use crate::{
    datapath::ServiceMaps,
    host::processes::Neighbours,
    notices::{Problem, Subject},
    settings::ServiceMode,
};

/// Whose a frontend is. A NodePort has the unspecified address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceName {
    pub address: Ipv4Addr,
    pub port: u16,
    pub protocol: u8,
    pub name: String,
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Catalog>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Catalog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn names(&self) -> Vec<ServiceName> {
        let catalog = self.lock();
        let frontends = catalog.services.iter().flat_map(|(name, service)| {
            service.frontends().map(move |(key, _, port)| ServiceName {
                address: key.address.into(),
                port: key.port,
                protocol: key.protocol,
                name: if port.name.is_empty() {
                    name.to_string()
                } else {
                    format!("{name}:{}", port.name)
                },
            })
        });
        frontends.collect()
    }
}

enum News {
    Services(Change<Service>),
    Slices(Change<Slice>),
}

struct Keeper {
    cluster: Cluster,
    here: Here,
    proxied: Proxied,
    /// Absent beside kube-proxy.
    proxy: Option<(ServiceMaps, HealthChecks)>,
    /// Nothing is written, and so nothing is removed, before the first lists are complete.
    has_services: bool,
    has_slices: bool,
    is_announced: bool,
    /// What the maps had no room for. It is tried again with the chores.
    unfit: Stale,
    changed: mpsc::Sender<()>,
}

pub fn start(
    cluster: &Cluster,
    node: &OwnNode,
    mode: ServiceMode,
    neighbours: watch::Receiver<Neighbours>,
    changed: mpsc::Sender<()>,
) -> Result<()> {
    let (client, notices) = (&node.client, &cluster.notices);
    let cidrs = |object: Object| {
        let listed = object.0.data["spec"]["cidrs"].as_array()?;
        listed.iter().find_map(|range| range.as_str()?.parse::<Ipv4Net>().ok())
    };
    cluster.mirror(client, objects::SERVICE_CIDRS, "", cidrs, |view, ranges| {
        view.service_ranges = ranges.values().map(Ipv4Net::trunc).collect();
    });
    let mut news = vec![
        objects::follow(client, objects::SERVICES, "", notices, Service::of)
            .map(News::Services)
            .boxed(),
    ];
    let mut proxy = None;
    if mode == ServiceMode::Ebpf {
        news.push(
            objects::follow(client, objects::SLICES, "", notices, Slice::of)
                .map(News::Slices)
                .boxed(),
        );
        proxy = Some((ServiceMaps::open()?, HealthChecks::default()));
    }
    let keeper = Keeper {
        cluster: cluster.clone(),
        here: Here { node: node.name.clone(), zone: None },
        proxied: Proxied::open()?,
        has_services: false,
        has_slices: proxy.is_none(),
        is_announced: false,
        unfit: Stale::default(),
        proxy,
        changed,
    };
    tokio::spawn(keeper.run(stream::select_all(news).ready_chunks(256).boxed(), neighbours));
    Ok(())
}

impl Keeper {
    async fn run(
        mut self,
        mut news: stream::BoxStream<'static, Vec<News>>,
        neighbours: watch::Receiver<Neighbours>,
    ) {
        let (shared, mut view) = (self.cluster.services.clone(), self.cluster.view());
        let mut chores = interval(Duration::from_secs(2));
        chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(batch) = news.next() => self.take(&mut shared.lock(), batch),
                Ok(()) = view.changed() => {}
                _ = chores.tick() => self.do_chores(&mut shared.lock(), *neighbours.borrow()),
            }
            if self.has_services && self.has_slices {
                let outcome = self.write(&mut shared.lock());
                if outcome.is_err()
                    || (self.unfit.frontends.is_empty() && self.unfit.addresses.is_empty())
                {
                    self.cluster.notices.track(Problem::ServiceMapsFull, outcome);
                }
            }
        }
    }

    fn take(&mut self, catalog: &mut Catalog, batch: Vec<News>) {
        for news in batch {
            match news {
                News::Services(change) => {
                    self.has_services = true;
                    catalog.change_services(change);
                }
                News::Slices(change) => {
                    self.has_slices = true;
                    catalog.change_slices(change);
                }
            }
        }
    }

    fn do_chores(&mut self, catalog: &mut Catalog, neighbours: Neighbours) {
        catalog.stale.addresses.append(&mut self.unfit.addresses);
        catalog.stale.frontends.append(&mut self.unfit.frontends);
        let Some((maps, _)) = &mut self.proxy else { return };
        maps.collect();
        let message = "kube-proxy runs on this node, although services.mode is ebpf; traffic stays \
                       correct, but its rules cost time, so remove it";
        self.cluster
            .notices
            .set(Problem::KubeProxyRunning, neighbours.kube_proxy.then(|| message.into()));
    }

    /// What does not fit stays as it was.
    fn write(&mut self, catalog: &mut Catalog) -> Result<()> {
        let mut has_changed = self.follow_view(catalog)?;
        let stale = mem::take(&mut catalog.stale);
        let mut outcome = Ok(());
        let mut note = |written: Result<bool>| match written {
            Ok(is_news) => {
                has_changed |= is_news;
                true
            }
            Err(error) => {
                outcome = Err(error);
                false
            }
        };
        for address in stale.addresses {
            if !note(self.proxied.set_address(address, catalog.has_address(address))) {
                self.unfit.addresses.insert(address);
            }
        }
        if let Some((maps, _)) = &mut self.proxy {
            for key in stale.frontends {
                if !note(maps.set(key, catalog.target(key, &self.here).as_ref())) {
                    self.unfit.frontends.insert(key);
                }
            }
        }
        stale.services.iter().for_each(|name| self.tend(catalog, name));
        if !mem::replace(&mut self.is_announced, true) || has_changed {
            // A full channel means that the agent has yet to hear of the last change.
            let _ = self.changed.try_send(());
        }
        outcome
    }

    /// Takes in the node's zone and the Service ranges, and at first what the last agent left.
    fn follow_view(&mut self, catalog: &mut Catalog) -> Result<bool> {
        let view = self.cluster.view.borrow();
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

    /// Does what is owed to a Service besides its packets.
    fn tend(&mut self, catalog: &Catalog, name: &Name) {
        if &**name == "default/kubernetes" {
            let address = catalog.services.get(name).and_then(|service| service.addresses.first());
            self.cluster
                .view
                .send_modify(|view| view.first_service = address.map(|own| own.1.into()));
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
            self.cluster.notices.tell(subject, "UnsupportedProtocol", message.into());
        }
    }
}
