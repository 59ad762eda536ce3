//! What podlane does about Services besides writing their frontends, beside kube-proxy or in its place.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use podlane_abi::IpFamily;
use tokio::sync::watch;
use tracing::warn;

use super::{
    backends::Locality,
    catalog::Catalog,
    health::{self, HealthChecks},
    kube_proxy::{Config, PodNetwork},
    leftovers::Leftovers,
};
use crate::{
    clock,
    cluster::{View, watch::Name},
    datapath::ServiceMaps,
    host::processes::{Daemon, Process},
    notices::{Notices, Problem},
};

/// For how long the programs trust the maps after the agent last vouched for them.
pub const LEASE_SECONDS: u32 = 5;

/// `hybrid`: podlane translates for pods and outside clients for as long as it is sure to do as kube-proxy would.
pub struct HybridMode {
    pods: watch::Receiver<PodNetwork>,
    /// The last kube-proxy that was seen, and its configuration. It stands while kube-proxy restarts.
    kube_proxy: Option<(u32, Result<Config>)>,
}

impl HybridMode {
    pub fn new(pods: watch::Receiver<PodNetwork>, maps: &mut ServiceMaps) -> Result<Self> {
        maps.expire_endless_lease()?;
        Ok(Self { pods, kube_proxy: None })
    }

    /// The families in which kube-proxy is known to serve NodePorts on the node's primary address. `listed` are the
    /// addresses in the Node's status.
    pub fn families_with_node_ports(&self, listed: &[IpAddr]) -> Vec<IpFamily> {
        let Some((_, Ok(config))) = &self.kube_proxy else { return Vec::new() };
        let own = self.pods.borrow();
        let served =
            own.node_addresses.iter().filter(|&&it| config.serves_node_ports_at(it, listed));
        served.map(|&address| IpFamily::of(address)).collect()
    }

    /// `is_current` says that the maps hold all that the API server has.
    pub fn tick(
        &mut self,
        maps: &mut ServiceMaps,
        kube_proxy: Option<u32>,
        is_current: bool,
        notices: &Notices,
    ) {
        let is_new = |&id: &u32| self.kube_proxy.as_ref().is_none_or(|(known, _)| *known != id);
        if let Some((id, process)) = kube_proxy
            .filter(is_new)
            .and_then(|id| Some((id, Process::with_id(id, Daemon::KubeProxy)?)))
        {
            self.kube_proxy = Some((id, Config::of(&process)));
        }
        let Some((_, config)) = &self.kube_proxy else { return };
        let difference = match config {
            Ok(config) => config.difference(&self.pods.borrow()),
            Err(error) => Some(format!("{error:#}")),
        };
        if difference.is_none()
            && is_current
            && let Err(error) = maps.set_lease(Some(clock::second() + LEASE_SECONDS))
        {
            warn!(error = format!("{error:#}"), "cannot renew the Services' lease");
        }
        let explain =
            |cause| format!("ClusterIPs are left to kube-proxy, which is slower: {cause}");
        notices.set(Problem::ServicesLeftToKubeProxy, difference.map(explain));
    }
}

/// `ebpf`: podlane also answers health checks, and clears away what kube-proxy has left.
pub struct EbpfMode {
    health: HealthChecks,
    leftovers: Leftovers,
    updated: watch::Sender<Timestamp>,
}

impl EbpfMode {
    pub fn new(maps: &mut ServiceMaps) -> Result<Self> {
        maps.set_lease(None)?;
        let updated = watch::Sender::new(Timestamp::now());
        Ok(Self { health: HealthChecks::default(), leftovers: Leftovers::default(), updated })
    }

    /// Starts to answer for the node, once the maps are complete.
    pub fn serve_node_health(&self, view: watch::Receiver<View>) {
        tokio::spawn(health::serve_node(view, self.updated.subscribe()));
    }

    pub fn tick(&mut self, maps: &ServiceMaps, kube_proxy_runs: bool, notices: &Notices) {
        if let Err(error) = self.leftovers.clear(kube_proxy_runs, |key| maps.contains(key)) {
            warn!(error = format!("{error:#}"), "cannot delete kube-proxy's UDP flows");
        }
        let message = "kube-proxy runs on this node, although services.mode is ebpf; traffic stays \
                       correct, but its rules cost time, so remove it";
        notices.set(Problem::KubeProxyRunning, kube_proxy_runs.then(|| message.into()));
    }

    /// Keeps a changed Service's health check up to date.
    pub fn update(&mut self, catalog: &Catalog, name: &Name, here: &Locality) {
        self.updated.send_replace(Timestamp::now());
        let service = catalog.services.get(name).filter(|service| !service.is_foreign);
        let port = service.and_then(|service| service.health_port);
        self.health
            .set(name, port.map(|port| (port, here.ready_endpoints(&catalog.slices_of(name)))));
    }
}
