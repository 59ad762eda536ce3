//! What podlane reads of a Service and of an EndpointSlice. IPv6 addresses are left out.

use std::{net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use podlane_abi::{Addr, FrontendKey};
use serde::Deserialize;

use crate::{
    cluster::{
        facts::transport,
        objects::{Name, Object},
    },
    datapath::transport_number,
};

/// How a client names a Service. If two Services claim one frontend, the earlier kind wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Door {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub addresses: Vec<(Door, Ipv4Addr)>,
    pub ports: Vec<Port>,
    pub source_ranges: Arc<[Ipv4Net]>,
    pub is_internally_local: bool,
    pub is_externally_local: bool,
    pub affinity_seconds: u32,
    pub health_port: Option<u16>,
    /// Another proxy is to implement it.
    pub is_foreign: bool,
    /// Its uid, if it has a port of a protocol that podlane cannot translate.
    pub unsupported: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    protocol: String,
    #[serde(rename = "port")]
    pub number: u16,
    #[serde(rename = "nodePort")]
    on_nodes: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    ports: Vec<Port>,
    load_balancer_source_ranges: Vec<String>,
    internal_traffic_policy: String,
    external_traffic_policy: String,
    health_check_node_port: Option<u16>,
    session_affinity: String,
}

fn ipv4(addresses: &[String]) -> impl Iterator<Item = Ipv4Addr> {
    addresses.iter().filter_map(|address| address.parse().ok())
}

impl Service {
    /// `None` without a ClusterIP: no proxy has anything to do for such a Service.
    pub fn of(object: Object) -> Option<Self> {
        let (spec, data): (Spec, _) = (object.part("spec")?, &object.0.data);
        let mut addresses = vec![(Door::ClusterIp, ipv4(&spec.cluster_ips).next()?)];
        addresses.extend(ipv4(&spec.external_ips).map(|address| (Door::ExternalIp, address)));
        // A balancer in Proxy mode must see its traffic itself.
        let balancers = data["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
        let shortcuts = balancers.filter(|ingress| ingress["ipMode"] != "Proxy");
        addresses.extend(shortcuts.filter_map(|ingress| {
            Some((Door::LoadBalancer, ingress["ip"].as_str()?.parse().ok()?))
        }));

        let ranges = spec.load_balancer_source_ranges.iter();
        let mut ranges: Vec<_> = ranges
            .filter_map(|range| Some(range.trim().parse::<Ipv4Net>().ok()?.trunc()))
            .collect();
        ranges.sort_unstable();
        ranges.dedup();
        let timeout = data["spec"]["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].as_u64();
        let timeout = timeout.and_then(|seconds| seconds.try_into().ok()).unwrap_or(10_800);
        let is_unsupported = spec.ports.iter().any(|port| transport(&port.protocol).is_none());
        Some(Self {
            addresses,
            source_ranges: ranges.into(),
            is_internally_local: spec.internal_traffic_policy == "Local",
            is_externally_local: spec.external_traffic_policy == "Local",
            affinity_seconds: if spec.session_affinity == "ClientIP" { timeout } else { 0 },
            health_port: spec.health_check_node_port,
            is_foreign: object.label("service.kubernetes.io/service-proxy-name").is_some(),
            unsupported: object.0.metadata.uid.filter(|_| is_unsupported),
            ports: spec.ports,
        })
    }

    /// The ports that podlane can translate, each with its protocol's number.
    fn supported_ports(&self) -> impl Iterator<Item = (&Port, u8)> {
        self.ports
            .iter()
            .filter_map(|port| Some((port, transport_number(transport(&port.protocol)?))))
    }

    /// The port behind one of its frontends.
    pub fn port_at(&self, key: FrontendKey) -> Option<&Port> {
        let number =
            |port: &Port| if key.address == Addr::ANY { port.on_nodes } else { port.number };
        let mut ports = self.supported_ports();
        Some(
            ports.find(|&(port, protocol)| (number(port), protocol) == (key.port, key.protocol))?.0,
        )
    }

    pub fn frontends(&self) -> impl Iterator<Item = (FrontendKey, Door, &Port)> {
        self.supported_ports().flat_map(|(port, protocol)| {
            let on_node =
                (port.on_nodes != 0).then_some((Door::NodePort, Addr::ANY, port.on_nodes));
            let doors =
                self.addresses.iter().map(|&(door, address)| (door, address.into(), port.number));
            doors.chain(on_node).map(move |(door, address, number)| {
                (FrontendKey::new(address, number, protocol), door, port)
            })
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    pub is_ready: bool,
    /// It is terminating, and still serves.
    pub is_draining: bool,
    pub node: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_nodes: Vec<Place>,
    pub for_zones: Vec<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Place {
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    addresses: Vec<String>,
    conditions: Conditions,
    node_name: Option<Box<str>>,
    hints: Option<Box<Hints>>,
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

impl Slice {
    #[expect(clippy::needless_pass_by_value, reason = "every digest has this signature")]
    pub fn of(object: Object) -> Option<Self> {
        let service = format!(
            "{}/{}",
            object.0.metadata.namespace.as_ref()?,
            object.label("kubernetes.io/service-name")?
        );
        let endpoint = |listed: Listed| {
            let Conditions { ready, serving, terminating } = listed.conditions;
            Some(Endpoint {
                address: listed.addresses.first()?.parse().ok()?,
                is_ready: ready != Some(false),
                is_draining: serving != Some(false) && terminating == Some(true),
                node: listed.node_name,
                hints: listed.hints,
            })
        };
        let mut endpoints: Vec<_> =
            object.part::<Vec<Listed>>("endpoints")?.into_iter().filter_map(endpoint).collect();
        endpoints.shrink_to_fit();
        Some(Self { service: service.into(), ports: object.part("ports")?, endpoints })
    }
}
