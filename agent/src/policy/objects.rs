//! What network policy reads of the API's objects. Reading the other fields would take most of the time.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{ContainerPort, NodeAddress, PodIP},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionCondition,
    jiff::Timestamp,
};
use podlane_policy::{
    Identity, Kind, Labels, Pod, Policy, RemotePod, SelectableNode, parse_address,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    identity::{self, Description},
    remote_pods::PodRecord,
};
use crate::cluster::named_ports;

#[derive(Deserialize)]
pub struct Object<Spec = IgnoredAny, Status = IgnoredAny> {
    metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: Option<String>,
    uid: String,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
    creation_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    /// See [`crate::cluster::FURTHER_ADDRESSES`].
    #[serde(rename = "podlane.io/further-addresses")]
    further_addresses: String,
}

/// It has no field that could fail to be read, because a policy must never count as absent.
#[derive(Deserialize)]
pub struct PolicyObject {
    metadata: PolicyMetadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PolicyMetadata {
    name: String,
    namespace: Option<String>,
    #[serde(default)]
    uid: Value,
    #[serde(default)]
    annotations: Option<PolicyAnnotations>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct PolicyAnnotations {
    /// See [`podlane_policy::MODE_ANNOTATION`].
    #[serde(default, rename = "podlane.io/policy-mode")]
    mode: Value,
}

/// A policy that is being deleted counts as gone, since a finalizer of EKS's may hold it for ever.
pub fn policy(kind: Kind, PolicyObject { metadata, spec }: PolicyObject) -> Option<Policy> {
    let PolicyMetadata { name, namespace, uid, annotations, deletion_timestamp } = metadata;
    let uid = uid.as_str().unwrap_or_default().to_owned();
    deletion_timestamp.is_none().then(|| {
        Policy::read(
            Identity { kind, namespace, name, uid },
            &spec,
            annotations.unwrap_or_default().mode.as_str(),
        )
    })
}

#[derive(Deserialize)]
pub struct DefinitionSpec {
    versions: Vec<DefinitionVersion>,
}

#[derive(Deserialize)]
struct DefinitionVersion {
    name: String,
    served: bool,
}

#[derive(Deserialize)]
pub struct DefinitionStatus {
    conditions: Option<Vec<CustomResourceDefinitionCondition>>,
}

/// The version in which to read a custom kind: the one that podlane knows, or else any that is served.
/// A field that podlane does not know fails closed. `None` until the definition serves any.
pub fn served_version(
    kind: Kind,
    definition: Object<DefinitionSpec, DefinitionStatus>,
) -> Option<String> {
    let mut conditions = definition.status?.conditions?.into_iter();
    conditions.find(|condition| condition.type_ == "Established" && condition.status == "True")?;
    let served = definition.spec?.versions.into_iter().filter(|version| version.served);
    served.map(|version| version.name).max_by_key(|name| name == kind.version())
}

#[expect(clippy::unnecessary_wraps, reason = "it has the signature of a digest")]
pub fn namespace(namespace: Object) -> Option<Labels> {
    Some(namespace.metadata.labels.into())
}

#[derive(Deserialize)]
pub struct NodeStatus {
    addresses: Option<Vec<NodeAddress>>,
}

pub fn node(
    Object { metadata, status, .. }: Object<IgnoredAny, NodeStatus>,
) -> Option<SelectableNode> {
    let listed = status?.addresses?;
    let further = metadata.annotations.further_addresses.split(',');
    let addresses = listed.iter().map(|it| &*it.address).chain(further).filter_map(parse_address);
    Some(SelectableNode { addresses: addresses.collect(), labels: metadata.labels.into() })
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<ContainerPort>>,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<PodIP>,
}

/// A pod that has finished still lists the address that it has lost.
pub fn remote_pod(
    Object { metadata, spec, status }: Object<PodSpec, PodStatus>,
) -> Option<PodRecord> {
    let (spec, status) = (spec?, status?);
    if spec.host_network || ["Succeeded", "Failed"].contains(&status.phase.as_str()) {
        return None;
    }
    let containers = spec.containers.iter().map(|container| (&container.ports, true));
    let sidecars = spec
        .init_containers
        .iter()
        .map(|container| (&container.ports, container.restart_policy == "Always"));
    let pod = RemotePod {
        addresses: status.addresses.iter().filter_map(|listed| parse_address(&listed.ip)).collect(),
        created: metadata.creation_timestamp.map_or(0, Timestamp::as_second),
        is_published: false,
        pod: Pod {
            namespace: metadata.namespace?.into(),
            labels: metadata.labels.into(),
            ports: named_ports(containers.chain(sidecars)),
        },
    };
    Some(PodRecord::new(&metadata.name, &metadata.uid, pod))
}

/// A pod that some node has published.
pub enum Published {
    Own(Box<Description>),
    Remote(PodRecord),
}

pub fn published(own_node: &str, object: Object<identity::Identity>) -> Option<Published> {
    let identity::Identity { pod, since } = object.spec?;
    if identity::is_slot_of(own_node, &object.metadata.name) {
        return Some(Published::Own(pod.into()));
    }
    let Description { namespace, name, uid, addresses, labels, ports, .. } = pod;
    let pod = Pod { namespace: namespace.into(), labels: labels.into(), ports: ports.into() };
    let pod = RemotePod { pod, addresses: addresses.into(), created: since, is_published: true };
    Some(Published::Remote(PodRecord::new(&name, &uid, pod)))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn peer(spec: &Value, phase: &str) -> Option<RemotePod> {
        let status = json!({"phase": phase, "podIPs": [{"ip": "fd00::1"}, {"ip": "10.0.0.9"}]});
        let object = json!({"metadata": {"namespace": "a"}, "spec": spec, "status": status});
        remote_pod(from_value(object).unwrap()).map(|record| record.pod)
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

    #[test]
    fn only_the_word_audit_keeps_a_policy_from_being_enforced() {
        let read = |mode: &str| {
            let metadata =
                json!({"name": "p", "annotations": {podlane_policy::MODE_ANNOTATION: mode}});
            let object = from_value(json!({"metadata": metadata, "spec": {}})).unwrap();
            let read = policy(Kind::NetworkPolicy, object).unwrap();
            (read.is_audited, read.flaw.is_some())
        };
        let expected = [(true, false), (false, false), (false, true), (false, true)];
        assert_eq!([" Audit ", "enforce", "audited", ""].map(read), expected);
    }

    #[test]
    fn a_kind_is_read_in_another_version_if_the_known_one_is_not_served() {
        let version = |served: &[&str]| {
            let versions = ["v1alpha2", "v1"]
                .map(|name| json!({"name": name, "served": served.contains(&name)}));
            let status = json!({"conditions": [{"type": "Established", "status": "True"}]});
            served_version(
                Kind::ClusterNetworkPolicy,
                from_value(
                    json!({"metadata": {}, "spec": {"versions": versions}, "status": status}),
                )
                .unwrap(),
            )
        };
        assert_eq!(version(&["v1alpha2", "v1"]).as_deref(), Some("v1alpha2"));
        assert_eq!(version(&["v1"]).as_deref(), Some("v1"));
        assert_eq!(version(&[]), None);
    }
}
