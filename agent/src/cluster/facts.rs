//! What podlane reads of a Node and of a pod.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{self, Container, ContainerPort, NodeSelectorTerm, PodSpec},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ManagedFieldsEntry},
};
use podlane_cni::protocol::{HostPort, PodName, Transport};
use podlane_ipam::{NodeRole, Taint};
use podlane_messages::{
    handover::aws_node_container,
    workload::{Workload, conntrack_reader},
};
use podlane_policy::{NamedPort, parse_address, protocol_number};

use crate::state::cluster::{ADDRESS_ANNOTATION, Condition, Grant, NodeFacts, POD_ENI, PodFacts};

/// The extended resource by which the scheduler counts a node's addresses.
pub const ADDRESS_RESOURCE: &str = "podlane.io/address";

/// Other controllers may take a deleted pod for a failure. A Job that has counted too many ends its
/// running pods.
const REPLACING_KINDS: [&str; 3] = ["ReplicaSet", "ReplicationController", "StatefulSet"];
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const CARDS_ANNOTATION: &str = "k8s.amazonaws.com/nicConfig";
const FAST_PATH_ANNOTATION: &str = "podlane.io/fast-path";

type Quantities = BTreeMap<String, Quantity>;

/// A whole number of things. The API server writes 2000 as `2k`.
fn amount(quantities: Option<&Quantities>, name: &str) -> Option<u32> {
    let Quantity(text) = quantities?.get(name)?;
    text.strip_suffix('k')
        .map_or_else(|| text.parse().ok(), |k| k.parse::<u32>().ok()?.checked_mul(1000))
}

pub fn node_facts(v1::Node { metadata, spec, status }: v1::Node) -> Option<NodeFacts> {
    let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
    let taints = spec.taints.unwrap_or_default();
    let taint = |v1::Taint { key, value, effect, .. }| Taint {
        key,
        value: value.unwrap_or_default(),
        effect,
    };
    let condition = |condition: v1::NodeCondition| Condition {
        kind: condition.type_,
        holds: condition.status == "True",
        reason: condition.reason.unwrap_or_default(),
        message: condition.message.unwrap_or_default(),
    };
    Some(NodeFacts {
        name: metadata.name?,
        uid: metadata.uid?,
        resource_version: metadata.resource_version?,
        is_being_deleted: metadata.deletion_timestamp.is_some(),
        role: NodeRole {
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            taints: taints.iter().cloned().map(taint).collect(),
            unschedulable: spec.unschedulable == Some(true),
        },
        taints,
        addresses: status
            .addresses
            .iter()
            .flatten()
            .filter_map(|it| parse_address(&it.address))
            .collect(),
        max_pods: amount(status.capacity.as_ref(), "pods"),
        offers_branches: amount(status.capacity.as_ref(), POD_ENI) > Some(0),
        advertised: [&status.capacity, &status.allocatable]
            .map(|list| amount(list.as_ref(), ADDRESS_RESOURCE)),
        conditions: status.conditions.into_iter().flatten().map(condition).collect(),
    })
}

/// `None` for a protocol that Kubernetes does not have.
pub fn transport(protocol: Option<&str>) -> Option<Transport> {
    match protocol {
        None | Some("TCP") => Some(Transport::Tcp),
        Some("UDP") => Some(Transport::Udp),
        Some("SCTP") => Some(Transport::Sctp),
        Some(_) => None,
    }
}

fn requests(spec: &PodSpec, resource: &str) -> u32 {
    let of =
        |container: &Container| amount(container.resources.as_ref()?.requests.as_ref(), resource);
    let running = spec.containers.iter().filter_map(of).fold(0, u32::saturating_add);
    spec.init_containers.iter().flatten().filter_map(of).fold(running, u32::max)
}

fn host_port(port: &ContainerPort) -> Option<HostPort> {
    let host_ip = port.host_ip.as_ref().and_then(|text| parse_address(text));
    Some(HostPort {
        host_ip: host_ip.filter(|address| !address.is_unspecified()),
        host_port: port.host_port?.try_into().ok().filter(|&port| port != 0)?,
        pod_port: port.container_port.try_into().ok()?,
        protocol: transport(port.protocol.as_deref())?,
    })
}

/// The ports that have names. Each container comes with whether it runs for as long as the pod does.
pub fn named_ports<'a>(
    containers: impl Iterator<Item = (&'a Option<Vec<ContainerPort>>, bool)>,
) -> Box<[NamedPort]> {
    let ports = containers
        .filter(|(_, is_lasting)| *is_lasting)
        .flat_map(|(ports, _)| ports.iter().flatten());
    let named = |port: &ContainerPort| {
        Some(NamedPort {
            name: port.name.as_deref()?.into(),
            protocol: protocol_number(port.protocol.as_deref())?,
            number: port.container_port.try_into().ok()?,
        })
    };
    ports.filter_map(named).collect()
}

fn has_started(status: &v1::PodStatus) -> bool {
    let mut containers = [&status.init_container_statuses, &status.container_statuses]
        .into_iter()
        .flatten()
        .flatten();
    status.pod_ip.is_some()
        || containers
            .any(|container| container.container_id.is_some() || container.restart_count > 0)
}

/// Whether a pod's template names its node, by `nodeName`, a selector or an affinity. The scheduler
/// sets `nodeName` too, but is recorded as no field's manager.
fn is_tied_to_one_node(spec: &PodSpec, managers: Option<&[ManagedFieldsEntry]>) -> bool {
    const NAMES: [&str; 2] = ["kubernetes.io/hostname", "metadata.name"];
    let mut fields = managers.into_iter().flatten().filter_map(|it| it.fields_v1.as_ref());
    let names_one = |term: &NodeSelectorTerm| {
        term.match_expressions.iter().chain(&term.match_fields).flatten().any(|it| {
            NAMES.contains(&&*it.key)
                && it.operator == "In"
                && it.values.iter().flatten().count() == 1
        })
    };
    let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let required =
        affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    fields.any(|fields| fields.0["f:spec"].get("f:nodeName").is_some())
        || spec.node_selector.as_ref().is_some_and(|labels| labels.contains_key(NAMES[0]))
        || required
            .is_some_and(|it| matches!(&it.node_selector_terms[..], [only] if names_one(only)))
}

/// `None` for a pod that has finished, which holds nothing.
pub fn pod_facts(v1::Pod { metadata, spec, status }: v1::Pod) -> Option<(PodName, PodFacts)> {
    let (spec, status) = (spec?, status.unwrap_or_default());
    let host_network = spec.host_network == Some(true);
    let ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let limits = ["kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"];
    let controller =
        metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let tolerations = spec.tolerations.iter().flatten().filter(|toleration| {
        matches!(toleration.effect.as_deref(), None | Some("" | "NoSchedule"))
    });
    let is_owned_by =
        |kinds: &[&str]| controller.is_some_and(|owner| kinds.contains(&owner.kind.as_str()));
    // A static pod's controller is its Node.
    let is_movable = !is_owned_by(&["DaemonSet", "Node"]) && !has_started(&status);
    let sidecars =
        spec.init_containers.iter().flatten().map(|container| {
            (&container.ports, container.restart_policy.as_deref() == Some("Always"))
        });
    let containers = spec.containers.iter().map(|container| (&container.ports, true));
    let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
    let facts = PodFacts {
        workload: Some(Workload::of(&metadata)),
        conntrack_reader: conntrack_reader(&spec),
        named_ports: named_ports(containers.chain(sidecars)),
        static_uid: annotation(MIRROR_ANNOTATION).cloned(),
        is_movable,
        is_returnable: is_movable
            && is_owned_by(&REPLACING_KINDS)
            && !is_tied_to_one_node(&spec, metadata.managed_fields.as_deref())
            && metadata.deletion_timestamp.is_none(),
        is_critical: spec.priority >= Some(CRITICAL_PRIORITY),
        daemon_set: controller
            .filter(|owner| owner.kind == "DaemonSet")
            .map(|owner| owner.uid.clone()),
        tolerated: tolerations
            .map(|toleration| toleration.key.clone().unwrap_or_default())
            .collect(),
        annotated_address: annotation(ADDRESS_ANNOTATION).cloned().unwrap_or_default(),
        uid: metadata.uid?,
        host_network,
        awaits_address: !host_network
            && status.pod_ip.is_none()
            && metadata.deletion_timestamp.is_none(),
        requests: requests(&spec, ADDRESS_RESOURCE),
        wants_own_eni: requests(&spec, POD_ENI) > 0,
        branch: annotation(POD_ENI).map(|text| Grant::parse(text).into()),
        wants_every_card: annotation(CARDS_ANNOTATION)
            .is_some_and(|value| value.trim().eq_ignore_ascii_case("multi-nic-attachment")),
        is_aws_node: aws_node_container(&spec).is_some(),
        shaped: metadata
            .annotations
            .iter()
            .flatten()
            .any(|(key, _)| limits.contains(&key.as_str())),
        declines_fast_path: annotation(FAST_PATH_ANNOTATION)
            .is_some_and(|value| value.trim().eq_ignore_ascii_case("false")),
        labels: metadata.labels.unwrap_or_default(),
        host_ports: ports.filter_map(host_port).collect(),
        address: status.pod_ip.and_then(|address| parse_address(&address)),
    };
    let name = PodName { namespace: metadata.namespace?, name: metadata.name? };
    (!matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))).then_some((name, facts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_thousand_is_read_as_the_api_server_writes_it() {
        let list = Quantities::from([
            ("a".into(), Quantity("2k".into())),
            ("b".into(), Quantity("58".into())),
        ]);
        assert_eq!(
            ["a", "b", "c"].map(|name| amount(Some(&list), name)),
            [Some(2000), Some(58), None]
        );
    }
}
