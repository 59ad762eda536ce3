//! The kinds that agents watch, and objects of them. The definitions are stand-ins that check no field.

use serde_json::{Value, json};

use crate::site::{labelled, with};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    /// As kubectl and the fault proxy name it.
    pub resource: &'static str,
}

const fn kind(name: &'static str, api_version: &'static str, resource: &'static str) -> Kind {
    Kind { name, api_version, resource }
}

pub const POD: Kind = kind("Pod", "v1", "pods");
pub const POD_IDENTITY: Kind = kind("PodIdentity", "podlane.io/v1", "podidentities.podlane.io");
pub const NAMESPACE: Kind = kind("Namespace", "v1", "namespaces");
pub const NODE: Kind = kind("Node", "v1", "nodes");
pub const NETWORK_POLICY: Kind =
    kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies.networking.k8s.io");
pub const APPLICATION_POLICY: Kind = kind(
    "ApplicationNetworkPolicy",
    "networking.k8s.aws/v1alpha1",
    "applicationnetworkpolicies.networking.k8s.aws",
);
pub const CLUSTER_POLICY: Kind = kind(
    "ClusterNetworkPolicy",
    "policy.networking.k8s.io/v1alpha2",
    "clusternetworkpolicies.policy.networking.k8s.io",
);
pub const EKS_CLUSTER_POLICY: Kind = kind(
    "ClusterNetworkPolicy",
    "networking.k8s.aws/v1alpha1",
    "clusternetworkpolicies.networking.k8s.aws",
);
pub const DEFINITION: Kind = kind(
    "CustomResourceDefinition",
    "apiextensions.k8s.io/v1",
    "customresourcedefinitions.apiextensions.k8s.io",
);
pub const SERVICE: Kind = kind("Service", "v1", "services");
pub const ENDPOINT_SLICE: Kind =
    kind("EndpointSlice", "discovery.k8s.io/v1", "endpointslices.discovery.k8s.io");

impl Kind {
    /// An object with these fields. Its name is `NAMESPACE/NAME` if the kind has namespaces.
    pub fn object(self, name: &str, fields: &Value) -> Value {
        let metadata = match name.split_once('/') {
            Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
            None => json!({"name": name}),
        };
        with(
            json!({"apiVersion": self.api_version, "kind": self.name, "metadata": metadata}),
            fields,
        )
    }

    pub fn with_spec(self, name: &str, spec: &Value) -> Value {
        self.object(name, &json!({"spec": spec}))
    }

    /// As much of an object as it takes to read, patch or delete it.
    pub fn named(self, name: &str) -> Value {
        self.object(name, &json!({}))
    }

    pub fn definition(self) -> Value {
        let (group, version) = self.api_version.split_once('/').expect("a custom kind has a group");
        definition(self.name, group, version)
    }
}

/// The definition of a kind of policy.
pub fn definition(kind: &str, group: &str, version: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let plural = kind.to_lowercase().replace("policy", "policies");
    // The API server wants this annotation in every group of Kubernetes' own.
    let annotations = json!({"api-approved.kubernetes.io": "unapproved, for a test"});
    let spec = json!({
        "group": group, "scope": if kind.starts_with("Cluster") { "Cluster" } else { "Namespaced" },
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    let fields = json!({"metadata": {"annotations": annotations}, "spec": spec});
    DEFINITION.object(&format!("{plural}.{group}"), &fields)
}

/// The selector of one namespace.
pub fn namespace_named(name: &str) -> Value {
    labelled("kubernetes.io/metadata.name", name)
}

/// The pods of one namespace, as a ClusterNetworkPolicy's subject or peer.
pub fn in_namespace(name: &str) -> Value {
    json!({"namespaces": namespace_named(name)})
}

/// The spec of a ClusterNetworkPolicy in the Admin tier, with rules for `ingress` or `egress`.
pub fn admin_spec(namespace: &str, direction: &str, rules: &Value) -> Value {
    json!({"tier": "Admin", "priority": 1, "subject": in_namespace(namespace), direction: rules})
}

/// A rule of a ClusterNetworkPolicy that denies one peer.
pub fn deny_rule(direction: &str, peer: &Value) -> Value {
    let peers = if direction == "ingress" { "from" } else { "to" };
    json!({"name": "deny", "action": "Deny", peers: [peer]})
}

pub fn admin_denial(name: &str, namespace: &str, direction: &str, peer: &Value) -> Value {
    let rules = json!([deny_rule(direction, peer)]);
    CLUSTER_POLICY.with_spec(name, &admin_spec(namespace, direction, &rules))
}

/// A NetworkPolicy that lets nothing into a namespace's pods.
pub fn deny_all(namespace: &str) -> Value {
    NETWORK_POLICY.with_spec(&format!("{namespace}/deny-all"), &json!({"podSelector": {}}))
}

/// A NetworkPolicy's `ports`, for TCP and UDP.
pub fn tcp_and_udp(ports: impl IntoIterator<Item = u16>) -> Value {
    let both = |port| ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": port}));
    ports.into_iter().flat_map(both).collect()
}
