//! The Kubernetes objects that the checks apply.

use std::net::Ipv4Addr;

use podlane_tests::{BUSYBOX, merge};
use serde_json::{Value, json};

/// Where the echo servers listen.
pub const PORT: u16 = 8080;
/// The VPC routes these two to node1. Services share them, each with a port of its own.
pub const EXTERNAL_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub const BALANCER_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);

pub fn with(mut object: Value, more: &Value) -> Value {
    merge(&mut object, more);
    object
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
                "clusterIP": this.cluster_ip().0,
                "externalIPs": [EXTERNAL_IP],
            },
            "status": {"loadBalancer": {"ingress": [{"ip": BALANCER_IP, "ipMode": "VIP"}]}},
        });
        this.object["spec"]["ports"] =
            both_protocols(&json!({"port": this.port(), "nodePort": this.node_port()}));
        this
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

    pub fn cluster_ip(&self) -> (Ipv4Addr, u16) {
        (Ipv4Addr::new(172, 20, 1, self.number), self.port())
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
