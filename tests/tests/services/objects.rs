//! The Kubernetes objects that the checks apply.

use std::net::IpAddr;

use podlane_tests::{BUSYBOX, Family, VPC_IPV6, ipv4, merge};
use serde_json::{Value, json};

/// Where the echo servers listen.
pub const PORT: u16 = 8080;
/// The VPC routes these two to node1. Services share them, each with a port of its own.
pub const EXTERNAL_IP: IpAddr = ipv4(198, 51, 100, 1);
pub const BALANCER_IP: IpAddr = ipv4(198, 51, 100, 2);

pub fn with(mut object: Value, more: &Value) -> Value {
    merge(&mut object, more);
    object
}

pub fn twins(families: &[Family], address: IpAddr) -> impl Iterator<Item = IpAddr> {
    families.iter().map(move |family| family.twin(address))
}

/// Replaces each entry of a list by what it is in each family.
fn translate(
    object: &mut Value,
    list: &str,
    families: &[Family],
    entry: fn(Family, &Value) -> Value,
) {
    if let Some(Value::Array(entries)) = object.pointer_mut(list) {
        let each = |old| families.iter().map(move |&family| entry(family, old));
        *entries = entries.iter().flat_map(each).collect();
    }
}

fn twin(family: Family, address: &Value) -> Value {
    json!(family.twin(serde_json::from_value(address.clone()).expect("this is an address")))
}

/// `fields` for TCP and for UDP, each named after its protocol.
pub fn both_protocols(fields: &Value) -> Value {
    json!(
        ["tcp", "udp"]
            .map(|name| with(json!({"name": name, "protocol": name.to_uppercase()}), fields))
    )
}

/// A pod that only holds a network namespace, for the test to put sockets in.
pub fn pod(name: &str, node: &str, ports: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"role": name}},
        "spec": {
            "nodeName": node,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "containers": [{"name": "main", "image": BUSYBOX, "command": ["sleep", "86400"], "ports": ports}],
        },
    })
}

/// Web servers on port 80 that are spread evenly, are probed, and serve their pod's name.
pub fn deployment(name: &str, replicas: usize) -> Value {
    let labels = json!({"app": name});
    let script = "hostname >/tmp/index.html; trap exit TERM; httpd -f -h /tmp & wait";
    let container = json!({
        "name": "main",
        "image": BUSYBOX,
        "command": ["sh", "-c", script],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 5, "timeoutSeconds": 10},
        "lifecycle": {"preStop": {"sleep": {"seconds": 15}}},
    });
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "strategy": {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [container], "topologySpreadConstraints": [spread]},
            },
        },
    })
}

/// The kind of frontend through which a client reaches a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    ClusterIp,
    NodePort(&'static str),
    ExternalIp,
    Balancer,
}

/// A Service for TCP and UDP with every kind of frontend. Its number gives it its addresses.
#[derive(Clone)]
pub struct Service {
    pub name: String,
    number: u8,
    pub object: Value,
    /// Each backend, by its name in the testbed, with further fields for its endpoint.
    pub endpoints: Vec<(&'static str, Value)>,
    pub target_port: u16,
}

impl Service {
    pub fn new(name: &str, number: u8, backends: &[&'static str]) -> Self {
        let endpoints = backends.iter().map(|&backend| (backend, json!({}))).collect();
        let mut this =
            Self { name: name.into(), number, object: Value::Null, endpoints, target_port: PORT };
        this.object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name},
            "spec": {
                "type": "LoadBalancer",
                // A port that the API server picked at random could be another Service's.
                "allocateLoadBalancerNodePorts": false,
                "clusterIPs": [this.cluster_ip().0],
                "externalIPs": [EXTERNAL_IP],
            },
            "status": {"loadBalancer": {"ingress": [{"ip": BALANCER_IP, "ipMode": "VIP"}]}},
        });
        this.object["spec"]["ports"] =
            both_protocols(&json!({"port": this.port(), "nodePort": this.node_port()}));
        this
    }

    /// Its object for a cluster of these families. It is written in IPv4.
    pub fn object_in(&self, families: &[Family]) -> Value {
        let mut object = self.object.clone();
        for list in ["/spec/clusterIPs", "/spec/externalIPs"] {
            translate(&mut object, list, families, twin);
        }
        translate(&mut object, "/status/loadBalancer/ingress", families, |family, entry| {
            with(entry.clone(), &json!({"ip": twin(family, &entry["ip"])}))
        });
        translate(&mut object, "/spec/loadBalancerSourceRanges", families, |family, range| match (
            family,
            range.as_str().unwrap_or_default().trim(),
        ) {
            (Family::V4, _) => range.clone(),
            (Family::V6, "10.0.0.0/16") => json!(VPC_IPV6),
            (Family::V6, range) => json!(family.twin_range(range)),
        });
        let first = object["spec"]["clusterIPs"][0].clone();
        with(object, &json!({"spec": {"clusterIP": first, "ipFamilyPolicy": "PreferDualStack"}}))
    }

    pub fn port(&self) -> u16 {
        7000 + u16::from(self.number)
    }

    pub fn node_port(&self) -> u16 {
        30000 + u16::from(self.number)
    }

    pub fn health_check_port(&self) -> u16 {
        31000 + u16::from(self.number)
    }

    pub fn cluster_ip(&self) -> (IpAddr, u16) {
        (ipv4(172, 20, 1, self.number), self.port())
    }

    pub fn with(mut self, more: &Value) -> Self {
        merge(&mut self.object, more);
        self
    }

    pub fn spec(self, key: &str, value: impl Into<Value>) -> Self {
        self.with(&json!({"spec": {key: value.into()}}))
    }

    /// `externalTrafficPolicy: Local`.
    pub fn local(self) -> Self {
        let port = self.health_check_port();
        self.spec("externalTrafficPolicy", "Local").spec("healthCheckNodePort", port)
    }

    pub fn endpoint(mut self, backend: &'static str, fields: &Value) -> Self {
        self.endpoints.push((backend, fields.clone()));
        self
    }

    /// Leaves its endpoints to Kubernetes, which looks up the pods' ports by their names.
    pub fn selecting(mut self, labels: Value) -> Self {
        for port in self.object["spec"]["ports"].as_array_mut().into_iter().flatten() {
            port["targetPort"] = port["name"].clone();
        }
        self.spec("selector", labels)
    }
}
