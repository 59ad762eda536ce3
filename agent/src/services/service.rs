//! What podlane reads of a Service.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use podlane_abi::{DNS_PORT, IpFamily, wide::FrontendKey};
use podlane_policy::{parse_address, parse_range};

use crate::{
    cluster::{transport, watch::label},
    datapath::transport_number,
};

/// Kubernetes' default for `sessionAffinity: ClientIP`.
const AFFINITY_SECONDS: u32 = 10_800;

/// kube-proxy ignores a Service that has one of these.
const IGNORING_LABELS: [&str; 2] =
    ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

/// It lists source ranges, with commas between them, and counts only if the field has none.
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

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
}

#[derive(Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    protocol: u8,
    number: u16,
    on_node: Option<u16>,
}

pub fn port_number(number: Option<i32>) -> Option<u16> {
    number?.try_into().ok().filter(|&number| number != 0)
}

fn parse_all(addresses: Option<Vec<String>>) -> impl Iterator<Item = IpAddr> {
    addresses.into_iter().flatten().filter_map(|address| parse_address(&address))
}

/// A family with no range is open to all. So a range that cannot be read is not left out: it becomes
/// the unspecified address of each family, which no client has.
fn source_ranges(field: Option<&[String]>, annotation: Option<&str>) -> Arc<[IpNet]> {
    let listed: Vec<&str> = match (field.unwrap_or_default(), annotation.map(str::trim)) {
        ([], None | Some("")) => Vec::new(),
        ([], Some(annotation)) => annotation.split(',').collect(),
        (field, _) => field.iter().map(String::as_str).collect(),
    };
    let mut ranges = BTreeSet::new();
    for text in listed {
        match parse_range(text.trim()) {
            Some(range) => ranges.extend([range]),
            None => ranges.extend([IpFamily::V4, IpFamily::V6].map(|it| IpNet::from(it.any()))),
        }
    }
    ranges.into_iter().collect()
}

impl Port {
    fn of(port: core::ServicePort) -> Option<Self> {
        Some(Self {
            name: port.name.unwrap_or_default(),
            protocol: transport_number(transport(port.protocol.as_deref())?),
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
        addresses.extend(shortcuts.filter_map(|ingress| {
            Some((FrontendKind::LoadBalancer, parse_address(&ingress.ip?)?))
        }));
        // A Service exists only in the families of its ClusterIPs.
        addresses.retain(|(_, address)| {
            cluster_ips.iter().any(|own| own.is_ipv4() == address.is_ipv4())
        });

        let annotation =
            metadata.annotations.as_ref().and_then(|all| all.get(SOURCE_RANGES_ANNOTATION));
        let source_ranges = source_ranges(
            spec.load_balancer_source_ranges.as_deref(),
            annotation.map(String::as_str),
        );
        let timeout = (spec.session_affinity_config)
            .and_then(|config| config.client_ip?.timeout_seconds?.try_into().ok());
        let has_affinity = spec.session_affinity.as_deref() == Some("ClientIP");
        let mut ports: Vec<_> = spec.ports.into_iter().flatten().filter_map(Port::of).collect();
        ports.shrink_to_fit();
        Some(Self {
            addresses,
            source_ranges,
            is_internally_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            is_externally_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            affinity_seconds: if has_affinity { timeout.unwrap_or(AFFINITY_SECONDS) } else { 0 },
            health_port: port_number(spec.health_check_node_port),
            is_foreign: IGNORING_LABELS.iter().any(|key| label(&metadata, key).is_some()),
            ports,
        })
    }

    /// Its ClusterIPs, if it has the DNS port.
    pub fn dns_addresses(&self) -> Vec<IpAddr> {
        let is_dns = self.ports.iter().any(|port| port.number == DNS_PORT);
        let own =
            self.addresses.iter().filter(|(kind, _)| is_dns && *kind == FrontendKind::ClusterIp);
        own.map(|&(_, address)| address).collect()
    }

    /// The port behind one of its frontends.
    pub fn port_at(&self, key: FrontendKey) -> Option<&Port> {
        let number = |port: &Port| {
            if key.address.is_unspecified() { port.on_node } else { Some(port.number) }
        };
        self.ports
            .iter()
            .find(|port| port.protocol == key.protocol && number(port) == Some(key.port))
    }

    pub fn frontends(&self) -> impl Iterator<Item = (FrontendKey, FrontendKind, &Port)> {
        self.ports.iter().flat_map(|port| {
            let cluster_ips =
                self.addresses.iter().filter(|(kind, _)| *kind == FrontendKind::ClusterIp);
            let on_node = cluster_ips.filter_map(|&(_, address)| {
                Some((FrontendKind::NodePort, IpFamily::of(address).any(), port.on_node?))
            });
            let listed = self.addresses.iter().map(|&(kind, address)| (kind, address, port.number));
            listed.chain(on_node).map(move |(kind, address, number)| {
                (FrontendKey::new(address, number, port.protocol), kind, port)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn ranges(field: &Value, annotation: &str) -> String {
        let metadata = json!({"annotations": {SOURCE_RANGES_ANNOTATION: annotation}});
        let spec = json!({"clusterIPs": ["172.20.0.9"], "loadBalancerSourceRanges": field});
        let service = Service::of(from_value(json!({"metadata": metadata, "spec": spec})).unwrap());
        format!("{:?}", service.unwrap().source_ranges)
    }

    #[test]
    fn source_ranges_mean_what_kubernetes_reads() {
        assert_eq!(ranges(&json!([" 010.0.0.1/8"]), "11.0.0.0/8"), "[10.0.0.0/8]");
        assert_eq!(
            ranges(&json!([]), "011.0.0.0/8, ::ffff:12.0.0.0/104"),
            "[11.0.0.0/8, 12.0.0.0/8]"
        );
        assert_eq!(ranges(&json!([]), " "), "[]");
    }

    #[test]
    fn a_source_range_that_cannot_be_read_admits_nobody() {
        assert_eq!(ranges(&json!(["office"]), ""), "[0.0.0.0/32, ::/128]");
    }

    #[test]
    fn an_address_with_leading_zeros_is_a_frontend() {
        let spec = json!({"clusterIPs": ["172.020.0.9"], "externalIPs": ["010.0.0.1"]});
        let status = json!({"loadBalancer": {"ingress": [{"ip": "010.0.0.2"}]}});
        let service = Service::of(from_value(json!({"spec": spec, "status": status})).unwrap());
        assert_eq!(
            format!("{:?}", service.unwrap().addresses),
            "[(ClusterIp, 172.20.0.9), (ExternalIp, 10.0.0.1), (LoadBalancer, 10.0.0.2)]"
        );
    }
}
