//! What a prediction needs to know about the node.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use podlane_abi::{Holder, IpFamily, wide::FrontendKey};
use podlane_policy::Listing;

use crate::{
    audience::Audience,
    cluster::{self, watch::Name},
    datapath::{Lookups, Target},
    host::{
        Host, Link,
        processes::{Daemon, Process},
    },
    names::Names,
    policy::Causes,
    report::{NodeReport, PodReport, Report},
    services::{KubeProxyConfig, Snapshot},
    settings::{Environment, ServiceMode},
    store,
};

pub struct NodeFacts<'a> {
    pub report: &'a NodeReport,
    pub audience: &'a Audience,
    pub names: Names,
    pub maps: Lookups,
    pub listing: Listing,
    pub causes: Causes,
    pub services: Snapshot,
    /// Absent if podlane has taken its place.
    pub kube_proxy: Option<KubeProxyConfig>,
    links: Vec<Link>,
}

/// Who has sent a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    LocalPod,
    Node,
    OtherHost,
}

impl<'a> NodeFacts<'a> {
    pub async fn read(
        report: &Report,
        own: &'a NodeReport,
        environment: &Environment,
        audience: &'a Audience,
    ) -> Result<Self> {
        let services = match cluster::connect(environment)? {
            Some(node) => Snapshot::read(&node).await?,
            None => Snapshot::default(),
        };
        let kube_proxy = (own.datapath.services != ServiceMode::Ebpf).then(|| {
            Process::find(Daemon::KubeProxy)
                .and_then(|it| KubeProxyConfig::of(&it).ok())
                .unwrap_or_default()
        });
        let listing = store::read_policy_rules()?;
        Ok(Self {
            report: own,
            audience,
            names: Names::of(report),
            maps: Lookups::open()?,
            causes: Causes::of(&listing),
            listing,
            services,
            kube_proxy,
            links: Host::connect()?.snapshot().await?.links.into_values().collect(),
        })
    }

    pub fn sender(&self, source: IpAddr) -> Sender {
        match self.maps.local(source) {
            Some(local) if local.is_pod() => Sender::LocalPod,
            Some(local) if local.holder == Holder::NODE => Sender::Node,
            _ => Sender::OtherHost,
        }
    }

    /// Whether the node itself has an address.
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.sender(address) == Sender::Node
    }

    pub fn pod(&self, address: IpAddr) -> Option<&PodReport> {
        self.report.pods.iter().find(|pod| pod.addresses.contains(&address))
    }

    /// Whether the audience may learn the policies of the pod that has an address. Those of another node's pod
    /// go by their own names alone.
    pub fn is_audiences(&self, address: IpAddr) -> bool {
        self.names.pod(address).is_none_or(|pod| self.audience.owns(pod))
    }

    pub fn service_name<'b>(&self, name: &'b str) -> &'b str {
        if self.audience.owns(name) { name } else { "a Service of another namespace" }
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    /// The Service that has a frontend at `server`, by what the API server says.
    pub fn service(&self, server: SocketAddr, protocol: u8) -> Option<(&Name, Target)> {
        let (key, is_own) =
            (FrontendKey::new(server.ip(), server.port(), protocol), self.is_own(server.ip()));
        // The node itself serves such a port, as node-local DNS does.
        if self.maps.is_untracked(key) {
            return None;
        }
        let node_port = FrontendKey { address: IpFamily::of(server.ip()).any(), ..key };
        self.services.find(key).or_else(|| self.services.find(node_port).filter(|_| is_own))
    }

    /// The ENI that has an address. A pod's IPv6 address is on the primary ENI, unless it has a branch or a network.
    pub fn eni_of(&self, address: IpAddr) -> String {
        let pod = self
            .pod(address)
            .filter(|pod| address.is_ipv4() || pod.branch.is_some() || pod.network.is_some());
        let own = || self.report.enis().find(|eni| address == eni.address).map(|eni| &eni.id);
        let eni = pod.and_then(|pod| pod.eni.as_ref()).or_else(own);
        eni.unwrap_or(&self.report.instance.primary.id).to_string()
    }
}
