//! Writes the Services' changes to the maps. A large Service takes a while, so this has a thread of
//! its own.

use std::{collections::BTreeSet, mem, thread, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use podlane_abi::{IpFamily, protocol, wide::FrontendKey};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval},
};
use tracing::warn;

use super::{
    backends::{self, Locality},
    catalog::{Catalog, Stale},
    kube_proxy::PodNetwork,
    names::ServiceNames,
    proxied::Proxied,
    role::{EbpfMode, HybridMode},
    service::Service,
    watches::{Update, Watches},
};
use crate::{
    cluster::{Cluster, View},
    datapath::{self, ServiceMaps},
    host::{nat::SctpServices, processes::OtherDaemons},
    notices::{Notices, Problem},
    settings::ServiceMode,
};

const TICK: Duration = Duration::from_secs(1);
/// Every change writes a Service's backends anew. With more endpoints than this, that waits for the
/// next tick, so that it neither holds up other Services nor fills the maps with old copies.
const LARGE: usize = 500;

/// What the Services' thread is told by the rest of the agent.
pub struct Inputs {
    pub mode: ServiceMode,
    pub daemons: watch::Receiver<OtherDaemons>,
    pub pods: watch::Receiver<PodNetwork>,
}

enum Role {
    Hybrid(HybridMode),
    Ebpf(EbpfMode),
}

struct ServiceSync {
    cluster: Cluster,
    view: watch::Receiver<View>,
    notices: Notices,
    here: Locality,
    /// The families that the programs carry.
    families: &'static [IpFamily],
    /// Those in which NodePorts may be translated beside kube-proxy.
    node_port_families: Vec<IpFamily>,
    proxied: Proxied,
    /// Absent if all is left to kube-proxy.
    proxy: Option<(ServiceMaps, Role)>,
    /// It has frontends only without kube-proxy.
    sctp: SctpServices,
    pods: watch::Receiver<PodNetwork>,
    /// Nothing is written, and so nothing is removed, before the first lists are complete.
    has_services: bool,
    has_slices: bool,
    is_announced: bool,
    /// What the maps had no room for. It is tried again at the next tick.
    unwritten: Stale,
    /// The frontends of large Services that wait for the next tick.
    deferred: BTreeSet<FrontendKey>,
    changed: mpsc::Sender<()>,
}

/// Starts to keep the Services' maps. A message says that they are complete and have changed.
pub fn start(
    cluster: &Cluster,
    notices: &Notices,
    names: ServiceNames,
    inputs: Inputs,
) -> Result<mpsc::Receiver<()>> {
    let (changed, receiver) = mpsc::channel(1);
    let Some(node) = cluster.own_node() else {
        return Ok(changed.try_send(()).map(|()| receiver)?);
    };
    cluster.follow_service_ranges(&node.client);
    let mut maps = ServiceMaps::open()?;
    let role = match inputs.mode {
        ServiceMode::KubeProxy => None,
        ServiceMode::Hybrid => Some(Role::Hybrid(HybridMode::new(inputs.pods.clone(), &mut maps)?)),
        ServiceMode::Ebpf => Some(Role::Ebpf(EbpfMode::new(&mut maps)?)),
    };
    let watches = Watches::start(cluster.watches(), &node.client, role.is_some());
    let sync = ServiceSync {
        cluster: cluster.clone(),
        view: cluster.view(),
        notices: notices.clone(),
        here: Locality { node: node.name.clone(), zone: None },
        families: datapath::families(),
        node_port_families: Vec::new(),
        proxied: Proxied::open()?,
        sctp: SctpServices::default(),
        pods: inputs.pods.clone(),
        has_services: false,
        has_slices: role.is_none(),
        is_announced: false,
        unwritten: Stale::default(),
        deferred: BTreeSet::new(),
        proxy: role.map(|role| (maps, role)),
        changed,
    };
    let runtime = Handle::current();
    let run = move || runtime.block_on(sync.run(names, watches, inputs.daemons));
    thread::Builder::new().name("services".into()).spawn(run)?;
    Ok(receiver)
}

impl ServiceSync {
    async fn run(
        mut self,
        shared: ServiceNames,
        mut watches: Watches,
        daemons: watch::Receiver<OtherDaemons>,
    ) {
        let (mut view, mut ticks) = (self.cluster.view(), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut is_tick = !self.is_announced;
            tokio::select! {
                Some(batch) = watches.updates.next() => self.apply(&mut shared.lock(), batch),
                Ok(()) = view.changed() => {}
                _ = ticks.tick() => is_tick = true,
            }
            if !self.has_services || !self.has_slices {
                continue;
            }
            let outcome = self.write(&mut shared.lock(), is_tick);
            if outcome.is_err()
                || (self.unwritten.frontends.is_empty() && self.unwritten.addresses.is_empty())
            {
                self.notices.track(Problem::ServiceMapsFull, outcome);
            }
            if is_tick {
                let kube_proxy = daemons.borrow().kube_proxy;
                self.tick(kube_proxy, watches.are_current());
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

    fn tick(&mut self, kube_proxy: Option<u32>, are_watches_current: bool) {
        let is_replacing = matches!(self.proxy, Some((_, Role::Ebpf(_))));
        if (is_replacing || are_watches_current)
            && let Err(error) = self.proxied.vouch(!is_replacing)
        {
            warn!(
                error = format!("{error:#}"),
                "cannot renew the lease of the Services' addresses"
            );
        }
        let Some((maps, role)) = &mut self.proxy else { return };
        maps.collect();
        match role {
            Role::Hybrid(hybrid) => {
                // The Node has the zone, which decides between backends.
                let is_current = are_watches_current && self.view.borrow().node.is_some();
                hybrid.tick(maps, kube_proxy, is_current, &self.notices);
            }
            Role::Ebpf(ebpf) => ebpf.tick(maps, kube_proxy.is_some(), &self.notices),
        }
    }

    /// What does not fit stays as it was.
    fn write(&mut self, catalog: &mut Catalog, is_tick: bool) -> Result<()> {
        let mut has_changed = self.follow_view(catalog)?;
        let mut stale = mem::take(&mut catalog.stale);
        if is_tick {
            stale.addresses.append(&mut self.unwritten.addresses);
            stale.frontends.append(&mut self.unwritten.frontends);
            stale.frontends.append(&mut self.deferred);
        }
        let mut outcome = Ok(());
        let mut note = |written: Result<bool>| {
            written
                .map(|is_changed| has_changed |= is_changed)
                .map_err(|error| outcome = Err(error))
                .is_ok()
        };
        for address in stale.addresses {
            if !note(self.proxied.set_address(address, catalog.has_address(address))) {
                self.unwritten.addresses.insert(address);
            }
        }
        for key in stale.frontends {
            if !note(self.write_frontend(catalog, key, is_tick)) {
                self.unwritten.frontends.insert(key);
            }
        }
        let veth_prefix = self.pods.borrow().veth_prefix.clone();
        note(self.sctp.write(&veth_prefix).map(|()| false));
        self.cluster.set_dns_services(stale.services.iter().map(|name| {
            (
                name.clone(),
                catalog.services.get(name).map(Service::dns_addresses).unwrap_or_default(),
            )
        }));
        for name in &stale.services {
            if &**name == "default/kubernetes" {
                let address =
                    catalog.services.get(name).and_then(|service| service.addresses.first());
                self.cluster.set_first_service(address.map(|own| own.1.into()));
            }
            if let Some((_, Role::Ebpf(ebpf))) = &mut self.proxy {
                ebpf.update(catalog, name, &self.here);
            }
        }
        if !mem::replace(&mut self.is_announced, true) || has_changed {
            // A full channel means that the agent has yet to hear of the last change.
            let _ = self.changed.try_send(());
        }
        outcome
    }

    /// Says whether that changed the maps.
    fn write_frontend(
        &mut self,
        catalog: &Catalog,
        key: FrontendKey,
        is_tick: bool,
    ) -> Result<bool> {
        let Some((maps, role)) = &mut self.proxy else { return Ok(false) };
        if !self.families.contains(&IpFamily::of(key.address)) {
            return Ok(false);
        }
        if !is_tick && catalog.count_endpoints(key) > LARGE {
            self.deferred.insert(key);
            return Ok(false);
        }
        let target = catalog.target(key, &self.here);
        match role {
            Role::Ebpf(_) => {
                // The programs translate no SCTP, but `podlane services` lists what the maps have.
                if key.protocol == protocol::SCTP {
                    self.sctp.set(key, target.as_ref());
                }
                maps.set(key, target.as_ref())
            }
            // kube-proxy serves what there is no room for.
            Role::Hybrid(_) => {
                let is_open = !key.address.is_unspecified()
                    || self.node_port_families.contains(&IpFamily::of(key.address));
                let shortcut =
                    target.filter(|_| is_open).and_then(|target| backends::shortcut(key, target));
                maps.set(key, shortcut.as_ref()).or_else(|_| maps.set(key, None))
            }
        }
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
        if let Some((_, Role::Hybrid(hybrid))) = &self.proxy {
            let families = hybrid
                .families_with_node_ports(view.node.as_ref().map_or(&[], |node| &node.addresses));
            if mem::replace(&mut self.node_port_families, families) != self.node_port_families {
                catalog.touch_frontends();
            }
        }
        if let Some((maps, role)) = self.proxy.as_ref().filter(|_| !self.is_announced) {
            catalog.stale.frontends.extend(maps.keys());
            if let Role::Ebpf(ebpf) = role {
                ebpf.serve_node_health(self.cluster.view());
            }
        }
        self.proxied.set_ranges(&view.service_ranges, catalog)
    }
}
