//! The policies under which a NodePort's clients fare differently after the move.
//!
//! kube-proxy gives such a client the node's address, and AWS's agent lets that pass. podlane judges the
//! client by its own address, if the backend is on the node that it has called.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    networking::v1::{NetworkPolicy, NetworkPolicyIngressRule},
};
use kube::{
    Api, ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};

use crate::cluster::{Cluster, list_pages};

type Labels = BTreeMap<String, String>;

pub async fn notes(cluster: &Cluster, policies: &[NetworkPolicy]) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for (namespace, name, selector) in cluster.list(ListParams::default(), masquerading).await? {
        let own: Vec<_> = policies
            .iter()
            .filter(|it| it.metadata.namespace.as_ref() == Some(&namespace))
            .collect();
        if own.is_empty() {
            continue;
        }
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), &namespace);
        let selected = ListParams::default().labels_from(&selector.into_iter().collect());
        let backends = list_pages(&pods, selected, |pod| Some(pod.labels().clone())).await?;
        let stricter: BTreeSet<_> =
            backends.iter().flat_map(|labels| keeping_clients_from(labels, &own)).collect();
        notes.extend(stricter.into_iter().map(|policy| format!(
            "the NetworkPolicy {namespace}/{policy} selects backends of the Service {name}, which has a NodePort. aws-node lets in every client \
             that calls a backend's own node, and podlane only those that a rule allows; allow the clients, or the load balancer's subnets"
        )));
    }
    Ok(notes)
}

/// The namespace, name and selector of a Service whose NodePort hides its clients.
fn masquerading(service: Service) -> Option<(String, String, Labels)> {
    let (namespace, name, spec) = (service.namespace()?, service.name_any(), service.spec?);
    spec.ports.iter().flatten().find(|port| port.node_port.is_some())?;
    (spec.external_traffic_policy.as_deref() != Some("Local")).then_some((
        namespace,
        name,
        spec.selector?,
    ))
}

/// The names of the policies that isolate a pod for ingress, unless one of them lets everybody in.
fn keeping_clients_from(pod: &Labels, policies: &[&NetworkPolicy]) -> Vec<String> {
    let isolating = policies.iter().filter_map(|policy| {
        let spec = policy.spec.as_ref()?;
        spec.policy_types.iter().flatten().find(|kind| *kind == "Ingress")?;
        let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default()).ok()?;
        selector
            .matches(pod)
            .then(|| (policy.name_any(), spec.ingress.iter().flatten().any(is_open)))
    });
    let (names, are_open): (Vec<_>, Vec<_>) = isolating.unzip();
    if are_open.contains(&true) { Vec::new() } else { names }
}

fn is_open(rule: &NetworkPolicyIngressRule) -> bool {
    rule.from.as_ref().is_none_or(Vec::is_empty) && rule.ports.as_ref().is_none_or(Vec::is_empty)
}
