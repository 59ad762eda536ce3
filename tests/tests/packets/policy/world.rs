//! A cluster, as plain JSON: two pods on the node under test, and others elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use podlane_policy::{
    DnsService, Facts, Identity, Kind, Labels, LocalPod, NamedPort, Policy, RemotePod,
    SelectableNode, protocol_number,
};
use serde_json::{Value, json};

use crate::node::{A, B, NODE, REMOTE, ip, last_byte};

pub const OTHER_NODE: IpAddr = ip(10, 0, 9, 1);

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub address: IpAddr,
    pub labels: Value,
    /// As a container lists them.
    pub ports: Vec<Value>,
    /// Counts only for a pod elsewhere.
    pub is_published: bool,
}

#[derive(Clone, Debug)]
pub struct Written {
    pub kind: Kind,
    /// It counts only for a kind that has namespaces.
    pub namespace: String,
    pub name: String,
    pub spec: Value,
}

#[derive(Clone, Debug, Default)]
pub struct World {
    /// Their labels, by their names.
    pub namespaces: BTreeMap<String, Value>,
    /// The older come first.
    pub pods: Vec<Pod>,
    /// The labels of [`OTHER_NODE`].
    pub node: Value,
    /// The labels of the node under test.
    pub own_node: Value,
    pub policies: Vec<Written>,
    /// The names of those that are only audited.
    pub audited: BTreeSet<String>,
    pub is_strict: bool,
    pub dns_services: Vec<DnsService>,
    /// A pod, the name that it has looked up, and the address that it was given.
    pub lookups: Vec<(IpAddr, &'static str, IpAddr)>,
}

fn labels(labels: &Value) -> Labels {
    serde_json::from_value::<BTreeMap<String, String>>(labels.clone()).unwrap_or_default().into()
}

/// The pods with a name, as a ClusterNetworkPolicy selects them.
pub fn named(name: &str) -> Value {
    json!({"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"name": name}}}})
}

impl Pod {
    /// It has the label `name`, and is in the namespace `x`.
    pub fn named(name: &str, address: IpAddr) -> Self {
        Self {
            name: name.into(),
            namespace: "x".into(),
            address,
            labels: json!({"name": name}),
            ports: vec![],
            is_published: true,
        }
    }

    pub fn is_local(&self) -> bool {
        [A, B].contains(&self.address)
    }

    fn facts(&self) -> podlane_policy::Pod {
        let port = |port: &Value| NamedPort {
            name: port["name"].as_str().unwrap().into(),
            protocol: protocol_number(port["protocol"].as_str()).unwrap(),
            number: port["containerPort"].as_u64().unwrap().try_into().unwrap(),
        };
        let (namespace, ports) =
            (self.namespace.as_str().into(), self.ports.iter().map(port).collect());
        podlane_policy::Pod { namespace, labels: labels(&self.labels), ports }
    }
}

impl World {
    /// The pods `a`, `b` and `remote`, with a NetworkPolicy for each of `specs`.
    pub fn with(specs: &[Value]) -> Self {
        let policy = |(number, spec): (usize, &Value)| Written {
            kind: Kind::NetworkPolicy,
            namespace: "x".into(),
            name: format!("p{number}"),
            spec: spec.clone(),
        };
        Self {
            namespaces: [("x".into(), json!({}))].into(),
            pods: vec![Pod::named("a", A), Pod::named("b", B), Pod::named("remote", REMOTE)],
            policies: specs.iter().enumerate().map(policy).collect(),
            ..Self::default()
        }
    }

    /// Adds a ClusterNetworkPolicy for the pods with a name, whose one rule denies `peer`.
    pub fn denying(mut self, tier: &str, subject: &str, direction: &str, peer: &Value) -> Self {
        let peers = if direction == "egress" { "to" } else { "from" };
        let rules = json!([{"action": "Deny", peers: [peer]}]);
        self.policies.push(Written {
            kind: Kind::ClusterNetworkPolicy,
            namespace: String::new(),
            name: format!("c{}", self.policies.len()),
            spec: json!({"tier": tier, "priority": 1, "subject": named(subject), direction: rules}),
        });
        self
    }

    pub fn tell(&self, facts: &mut Facts) {
        facts.set_strict(self.is_strict);
        facts.set_namespaces(
            self.namespaces.iter().map(|(name, all)| (name.as_str().into(), labels(all))).collect(),
        );
        facts.set_node(
            "other".into(),
            Some(SelectableNode { labels: labels(&self.node), addresses: vec![OTHER_NODE] }),
        );
        let own = SelectableNode { labels: labels(&self.own_node), addresses: vec![NODE] };
        facts.set_node("own".into(), Some(own));
        let local = |pod: &Pod| {
            let veth = last_byte(pod.address).into();
            (pod.address, LocalPod { pod: pod.facts(), veth, last_veth: veth })
        };
        facts.set_local_pods(self.pods.iter().filter(|pod| pod.is_local()).map(local).collect());
        let remote = |(pod, created): (&Pod, i64)| {
            let name = format!("{}/{}", pod.namespace, pod.name).into();
            (
                name,
                RemotePod {
                    pod: pod.facts(),
                    addresses: [pod.address].into(),
                    created,
                    is_published: pod.is_published,
                },
            )
        };
        facts.set_remote_pods(
            self.pods.iter().filter(|pod| !pod.is_local()).zip(0..).map(remote).collect(),
        );
        facts.set_dns_services(self.dns_services.clone());
        for kind in Kind::ALL {
            let read = |written: &Written| {
                let mode = self.audited.contains(&written.name).then_some("audit");
                (written.name.as_str().into(), written.read(mode))
            };
            facts.set_policies(
                kind,
                self.policies.iter().filter(|it| it.kind == kind).map(read).collect(),
            );
        }
    }
}

impl Written {
    pub fn read(&self, mode: Option<&str>) -> Policy {
        let namespace = self.kind.is_namespaced().then(|| self.namespace.clone());
        let identity =
            Identity { kind: self.kind, namespace, name: self.name.clone(), uid: String::new() };
        Policy::read(identity, &self.spec, mode)
    }
}
