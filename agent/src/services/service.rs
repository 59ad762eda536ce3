//! What podlane reads of a Service.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use podlane_abi::{IpFamily, wide::FrontendKey};

use crate::{
    cluster::{transport, watch::label},
    datapath::transport_number,
};

/// Kubernetes' default for `sessionAffinity: ClientIP`.
const AFFINITY_SECONDS: u32 = 10_800;

/// kube-proxy ignores a Service that has one of these.
const IGNORING_LABELS: [&str; 2] =
    ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

/// How a client names a Service. If two Services claim one frontend, the earlier kind wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub addresses: Vec<(FrontendKind, IpAddr)>,
    pub ports: Vec<Port>,
    pub source_ranges: Arc<[IpNet]>,
    pub is_internally_local: bool,
    pub is_externally_local: bool,
    pub affinity_seconds: u32,
    pub health_port: Option<u16>,
    /// Another proxy is to implement it, or none.
    pub is_foreign: bool,
    /// Its uid, if it has a port of a protocol that podlane cannot translate.
    pub unsupported: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    /// `None` if podlane cannot translate it.
    protocol: Option<u8>,
    number: u16,
    on_node: Option<u16>,
}

pub fn port_number(number: Option<i32>) -> Option<u16> {
    number?.try_into().ok().filter(|&number| number != 0)
}

fn parse_all(addresses: Option<Vec<String>>) -> impl Iterator<Item = IpAddr> {
    addresses.into_iter().flatten().filter_map(|address| address.parse().ok())
}

impl Port {
    fn of(port: core::ServicePort) -> Option<Self> {
        Some(Self {
            name: port.name.unwrap_or_default(),
            protocol: transport(port.protocol.as_deref()).map(transport_number),
            number: port_number(Some(port.port))?,
            on_node: port_number(port.node_port),
        })
    }
}

impl Service {
    /// `None` without a ClusterIP: no proxy has anything to do for such a Service.
    pub fn of(core::Service { metadata, spec, status }: core::Service) -> Option<Self> {
        let spec = spec?;
        let cluster_ips: Vec<_> = parse_all(spec.cluster_ips).collect();
        if cluster_ips.is_empty() {
            return None;
        }
        let mut addresses: Vec<_> =
            cluster_ips.iter().map(|&own| (FrontendKind::ClusterIp, own)).collect();
        addresses.extend(
            parse_all(spec.external_ips).map(|address| (FrontendKind::ExternalIp, address)),
        );
        // A balancer in Proxy mode must see its traffic itself.
        let balancers =
            status.and_then(|status| status.load_balancer?.ingress).into_iter().flatten();
        let shortcuts = balancers.filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
        addresses.extend(
            shortcuts.filter_map(|ingress| {
                Some((FrontendKind::LoadBalancer, ingress.ip?.parse().ok()?))
            }),
        );
        // A Service exists only in the families of its ClusterIPs.
        addresses.retain(|(_, address)| {
            cluster_ips.iter().any(|own| own.is_ipv4() == address.is_ipv4())
        });

        let ranges = spec.load_balancer_source_ranges.iter().flatten();
        let mut ranges: Vec<_> =
            ranges.filter_map(|range| Some(range.trim().parse::<IpNet>().ok()?.trunc())).collect();
        ranges.sort_unstable();
        ranges.dedup();
        let timeout = (spec.session_affinity_config)
            .and_then(|config| config.client_ip?.timeout_seconds?.try_into().ok());
        let has_affinity = spec.session_affinity.as_deref() == Some("ClientIP");
        let mut ports: Vec<_> = spec.ports.into_iter().flatten().filter_map(Port::of).collect();
        ports.shrink_to_fit();
        Some(Self {
            addresses,
            source_ranges: ranges.into(),
            is_internally_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            is_externally_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            affinity_seconds: if has_affinity { timeout.unwrap_or(AFFINITY_SECONDS) } else { 0 },
            health_port: port_number(spec.health_check_node_port),
            is_foreign: IGNORING_LABELS.iter().any(|key| label(&metadata, key).is_some()),
            unsupported: metadata.uid.filter(|_| ports.iter().any(|port| port.protocol.is_none())),
            ports,
        })
    }

    /// The port behind one of its frontends.
    pub fn port_at(&self, key: FrontendKey) -> Option<&Port> {
        let number = |port: &Port| {
            if key.address.is_unspecified() { port.on_node } else { Some(port.number) }
        };
        self.ports
            .iter()
            .find(|port| port.protocol == Some(key.protocol) && number(port) == Some(key.port))
    }

    /// The frontends of the ports that podlane can translate.
    pub fn frontends(&self) -> impl Iterator<Item = (FrontendKey, FrontendKind, &Port)> {
        let supported = self.ports.iter().filter_map(|port| Some((port, port.protocol?)));
        supported.flat_map(|(port, protocol)| {
            let cluster_ips =
                self.addresses.iter().filter(|(kind, _)| *kind == FrontendKind::ClusterIp);
            let on_node = cluster_ips.filter_map(|&(_, address)| {
                Some((FrontendKind::NodePort, IpFamily::of(address).any(), port.on_node?))
            });
            let listed = self.addresses.iter().map(|&(kind, address)| (kind, address, port.number));
            listed.chain(on_node).map(move |(kind, address, number)| {
                (FrontendKey::new(address, number, protocol), kind, port)
            })
        })
    }
}
