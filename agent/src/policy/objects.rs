//! What network policy reads of the API's objects.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{self, ContainerPort};
use kube::api::{DynamicObject, ObjectMeta};
use podlane_policy::{Identity, Kind, Labels, Node, Pod, Policy, RemotePod};
use serde::Deserialize;

use crate::cluster::named_ports;

/// A policy that is being deleted counts as gone, since a finalizer of EKS's may hold it for ever.
pub fn policy(kind: Kind, DynamicObject { metadata, data, .. }: DynamicObject) -> Option<Policy> {
    let identity =
        Identity { kind, namespace: metadata.namespace, name: metadata.name?, uid: metadata.uid? };
    metadata.deletion_timestamp.is_none().then(|| Policy::read(identity, &data["spec"]))
}

/// Whether a definition serves the version that podlane knows. `None` until it serves any.
pub fn serves(kind: Kind, definition: &DynamicObject) -> Option<bool> {
    let mut conditions = definition.data["status"]["conditions"].as_array()?.iter();
    conditions
        .find(|condition| condition["type"] == "Established" && condition["status"] == "True")?;
    let mut versions = definition.data["spec"]["versions"].as_array()?.iter();
    Some(versions.any(|version| version["name"] == kind.version() && version["served"] == true))
}

fn labels(metadata: ObjectMeta) -> Labels {
    metadata.labels.unwrap_or_default().into()
}

#[expect(clippy::unnecessary_wraps, reason = "it has the signature of a digest")]
pub fn namespace(namespace: v1::Namespace) -> Option<Labels> {
    Some(labels(namespace.metadata))
}

pub fn node(node: v1::Node) -> Option<Node> {
    let addresses =
        node.status?.addresses?.into_iter().filter_map(|listed| listed.address.parse().ok());
    Some(Node { labels: labels(node.metadata), addresses: addresses.collect() })
}

/// The few fields of a pod that matter to its peers. Reading the others would take most of the time.
#[derive(Clone, Debug, Deserialize)]
pub struct PeerPod {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<ContainerPort>>,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<v1::PodIP>,
}

crate::cluster::watch::stands_for!(PeerPod, v1::Pod);

/// A pod that has finished still lists the address that it has lost.
pub fn remote_pod(PeerPod { mut metadata, spec, status }: PeerPod) -> Option<RemotePod> {
    if spec.host_network || ["Succeeded", "Failed"].contains(&status.phase.as_str()) {
        return None;
    }
    let containers = spec.containers.iter().map(|container| (&container.ports, true));
    let sidecars = spec
        .init_containers
        .iter()
        .map(|container| (&container.ports, container.restart_policy == "Always"));
    let addresses: Box<[IpAddr]> =
        status.addresses.iter().filter_map(|listed| listed.ip.parse().ok()).collect();
    Some(RemotePod {
        addresses: Some(addresses).filter(|addresses| !addresses.is_empty())?,
        created: metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
        is_published: false,
        pod: Pod {
            namespace: metadata.namespace.take()?.into(),
            labels: labels(metadata),
            ports: named_ports(containers.chain(sidecars)),
        },
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn peer(spec: &Value, phase: &str) -> Option<RemotePod> {
        let status = json!({"phase": phase, "podIPs": [{"ip": "fd00::1"}, {"ip": "10.0.0.9"}]});
        remote_pod(
            from_value(json!({"metadata": {"namespace": "a"}, "spec": spec, "status": status}))
                .unwrap(),
        )
    }

    #[test]
    fn a_pod_is_a_peer_only_while_it_has_an_address_of_its_own() {
        assert_eq!(
            format!("{:?}", peer(&json!({}), "Pending").unwrap().addresses),
            "[fd00::1, 10.0.0.9]"
        );
        assert_eq!(peer(&json!({}), "Succeeded"), None);
        assert_eq!(peer(&json!({"hostNetwork": true}), "Running"), None);
    }

    #[test]
    fn a_sidecars_port_counts_and_an_init_containers_does_not() {
        let container = |name, policy| json!({"restartPolicy": policy, "ports": [{"name": name, "containerPort": 1}]});
        let spec =
            json!({"initContainers": [container("sidecar", "Always"), container("init", "")]});
        let ports = peer(&spec, "Running").unwrap().pod.ports;
        assert_eq!(ports.iter().map(|port| &*port.name).collect::<Vec<_>>(), ["sidecar"]);
    }

    #[test]
    fn a_policy_that_a_finalizer_holds_is_gone() {
        let metadata =
            json!({"name": "p", "uid": "1", "deletionTimestamp": "2026-01-01T00:00:00Z"});
        let object = from_value(json!({"metadata": metadata, "spec": {}})).unwrap();
        assert_eq!(policy(Kind::NetworkPolicy, object), None);
    }
}
