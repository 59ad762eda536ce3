//! What podlane reads of a Node and of a pod.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_cni::protocol::{HostPort, PodName, Transport};
use podlane_ipam::{Node, Taint};
use serde::Deserialize;
use serde_json::Value;

use super::{Condition, marks::ADDRESS_RESOURCE, objects::Object};

type Quantities = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub role: Node,
    /// As the API has them, so that others' can be written back whole.
    pub taints: Vec<Value>,
    pub conditions: Vec<Condition>,
    pub max_pods: Option<u32>,
    /// The capacity and the allocatable amount of the address resource.
    pub advertised: [Option<u32>; 2],
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    taints: Vec<Value>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    capacity: Quantities,
    allocatable: Quantities,
    conditions: Vec<Condition>,
}

/// A whole number of things. The API server writes 2000 as `2k`.
fn amount(quantities: &Quantities, name: &str) -> Option<u32> {
    let text = quantities.get(name)?;
    text.strip_suffix('k')
        .map_or_else(|| text.parse().ok(), |k| k.parse::<u32>().ok()?.checked_mul(1000))
}

impl NodeFacts {
    pub fn of(object: Object) -> Option<Self> {
        let (spec, status): (NodeSpec, NodeStatus) = (object.part("spec")?, object.part("status")?);
        let metadata = object.0.metadata;
        let taint = |taint: &Value| {
            let [key, value, effect] =
                ["key", "value", "effect"].map(|f| taint[f].as_str().unwrap_or_default().into());
            Taint { key, value, effect }
        };
        Some(Self {
            name: metadata.name?,
            uid: metadata.uid?,
            resource_version: metadata.resource_version?,
            role: Node {
                labels: metadata.labels.unwrap_or_default(),
                annotations: metadata.annotations.unwrap_or_default(),
                taints: spec.taints.iter().map(taint).collect(),
                unschedulable: spec.unschedulable,
            },
            taints: spec.taints,
            max_pods: amount(&status.capacity, "pods"),
            advertised: [&status.capacity, &status.allocatable]
                .map(|list| amount(list, ADDRESS_RESOURCE)),
            conditions: status.conditions,
        })
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct PodFacts {
    pub uid: String,
    pub address: Option<IpAddr>,
    pub host_network: bool,
    /// Its ADD is still to come.
    pub awaits_address: bool,
    /// How much of the address resource it requests.
    pub requests: u32,
    pub wants_own_eni: bool,
    pub is_aws_node: bool,
    pub shaped: bool,
    pub host_ports: Vec<HostPort>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    ports: Vec<ContainerPort>,
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    #[serde(rename = "hostIP")]
    host_ip: String,
    host_port: u16,
    #[serde(rename = "containerPort")]
    pod_port: u16,
    protocol: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
}

pub(super) fn transport(protocol: &str) -> Option<Transport> {
    match protocol {
        "" | "TCP" => Some(Transport::Tcp),
        "UDP" => Some(Transport::Udp),
        _ => None,
    }
}

impl PodSpec {
    /// Which container is aws-node's agent, by what it runs and whatever the pod's labels say.
    pub fn aws_node_container(&self) -> Option<usize> {
        let is_agent = |container: &Container| {
            let image =
                container.image.rsplit('/').next().and_then(|name| name.split([':', '@']).next());
            container.name == "aws-node" || image == Some("amazon-k8s-cni")
        };
        self.containers.iter().position(is_agent).filter(|_| self.host_network)
    }

    fn requests(&self, resource: &str) -> u32 {
        let of =
            |container: &Container| amount(&container.resources.requests, resource).unwrap_or(0);
        let running = self.containers.iter().map(of).fold(0, u32::saturating_add);
        self.init_containers.iter().map(of).fold(running, u32::max)
    }

    fn host_ports(&self) -> Vec<HostPort> {
        let ports = self.containers.iter().flat_map(|container| &container.ports);
        let mapping = |port: &ContainerPort| {
            Some(HostPort {
                host_ip: port.host_ip.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()),
                host_port: port.host_port,
                pod_port: port.pod_port,
                protocol: transport(&port.protocol)?,
            })
        };
        ports.filter(|port| port.host_port != 0).filter_map(mapping).collect()
    }
}

impl PodFacts {
    /// `None` for a pod that has finished, which holds nothing.
    pub fn of(object: Object) -> Option<(PodName, Self)> {
        let (spec, status): (PodSpec, PodStatus) = (object.part("spec")?, object.part("status")?);
        let metadata = object.0.metadata;
        let limits = ["kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"];
        let facts = Self {
            uid: metadata.uid?,
            host_network: spec.host_network,
            awaits_address: !spec.host_network
                && status.pod_ip.is_none()
                && metadata.deletion_timestamp.is_none(),
            requests: spec.requests(ADDRESS_RESOURCE),
            wants_own_eni: spec.requests("vpc.amazonaws.com/pod-eni") > 0,
            is_aws_node: spec.aws_node_container().is_some(),
            shaped: metadata
                .annotations
                .iter()
                .flatten()
                .any(|(key, _)| limits.contains(&key.as_str())),
            host_ports: spec.host_ports(),
            address: status.pod_ip.and_then(|address| address.parse().ok()),
        };
        let name = PodName { namespace: metadata.namespace?, name: metadata.name? };
        (!matches!(status.phase.as_str(), "Succeeded" | "Failed")).then_some((name, facts))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn aws_node_is_known_by_its_image_and_not_by_its_helpers() {
        let runs = |image: &str| {
            let spec =
                json!({"hostNetwork": true, "containers": [{"name": "cni", "image": image}]});
            PodSpec::deserialize(spec).unwrap().aws_node_container().is_some()
        };
        assert!(runs("mirror.example:5000/eks/amazon-k8s-cni:v1.23.1"));
        assert!(!runs("mirror.example/amazon-k8s-cni-init:v1.23.1"));
    }

    #[test]
    fn a_round_thousand_is_read_as_the_api_server_writes_it() {
        let list = Quantities::from([("a".into(), "2k".into()), ("b".into(), "58".into())]);
        assert_eq!(["a", "b", "c"].map(|name| amount(&list, name)), [Some(2000), Some(58), None]);
    }
}
