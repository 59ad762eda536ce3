//! What podlane reads of an EndpointSlice.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1 as discovery;
use kube::api::ObjectMeta;
use podlane_policy::parse_address;
use serde::Deserialize;

use super::service::port_number;
use crate::cluster::watch::{Name, label};

#[derive(Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    /// The number that the endpoints have for each name of a Service's port.
    pub ports: Vec<(String, u16)>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    /// It is terminating, and still serves.
    pub is_draining: bool,
    pub node: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

/// The nodes and zones whose clients should prefer an endpoint.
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

/// An EndpointSlice as the API sends it. k8s-openapi's type for the oldest supported Kubernetes
/// would lose the hints for nodes.
#[derive(Clone, Debug, Deserialize)]
pub struct EndpointSlice {
    metadata: ObjectMeta,
    ports: Option<Vec<discovery::EndpointPort>>,
    endpoints: Option<Vec<Listed>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    addresses: Vec<String>,
    conditions: discovery::EndpointConditions,
    node_name: Option<Box<str>>,
    hints: Option<Box<Hints>>,
}

impl Slice {
    pub fn of(EndpointSlice { metadata, ports, endpoints }: EndpointSlice) -> Option<Self> {
        let service = label(&metadata, "kubernetes.io/service-name")?;
        let service = format!("{}/{service}", metadata.namespace.as_ref()?).into();
        let endpoint = |listed: Listed| {
            let discovery::EndpointConditions { ready, serving, terminating } = listed.conditions;
            Some(Endpoint {
                address: parse_address(listed.addresses.first()?)?,
                is_ready: ready != Some(false),
                is_draining: serving != Some(false) && terminating == Some(true),
                node: listed.node_name,
                hints: listed.hints,
            })
        };
        let port = |port: discovery::EndpointPort| {
            Some((port.name.unwrap_or_default(), port_number(port.port)?))
        };
        let mut endpoints: Vec<_> = endpoints.into_iter().flatten().filter_map(endpoint).collect();
        endpoints.shrink_to_fit();
        Some(Self {
            service,
            ports: ports.into_iter().flatten().filter_map(port).collect(),
            endpoints,
        })
    }
}
