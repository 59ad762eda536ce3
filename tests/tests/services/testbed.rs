//! A cluster of two nodes in two zones, with the clients and backends that the checks use.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use podlane_tests::{
    Cluster, Connection, Context, Echo, Families, Family, Fault, KubeProxy, Netns, NodeSpec,
    Protocol, Result, Run, Spec, SubnetSpec, TestLab, ensure, eventually, raise_file_limit,
};
use serde_json::{Value, json};

use crate::objects::{
    BALANCER_IP, EXTERNAL_IP, PORT, Service, Via, both_protocols, deployment, pod, twins, with,
};

pub const NODES: [&str; 2] = ["node1", "node2"];
/// Pods on secondary ENIs, with their nodes, their host ports and the ports that those lead to.
pub const PODS: [(&str, &str, u16, u16); 3] = [
    ("client", "node1", 9001, PORT),
    ("near", "node1", 9002, PORT),
    ("far", "node2", 9003, PORT + 1),
];
/// The checks' own Services have numbers below this. See [`Testbed::wait_for_services`].
const FIRST_MARKER: u8 = 150;

/// A pod, a node or a host outside the VPC. It serves echoes under its name.
pub struct Host {
    /// One for each of the cluster's families, in their order.
    pub ips: Vec<IpAddr>,
    pub netns: Netns,
    /// The node that it is, or runs on.
    pub node: Option<&'static str>,
}

/// A running cluster. Its hosts are [`NODES`], [`PODS`], `first` (a pod on node1's primary ENI),
/// `peer` and `internet`.
pub struct Testbed {
    pub kube_proxy: KubeProxy,
    pub families: &'static [Family],
    pub cluster: Cluster,
    pub hosts: BTreeMap<&'static str, Host>,
    echoes: Vec<Echo>,
    next_marker: AtomicU8,
    pub lab: TestLab,
}

impl Testbed {
    /// Starts the cluster and its pods. It has no DNS, and its nodes have no role.
    pub fn up(kube_proxy: KubeProxy, families: Families) -> Result<Self> {
        raise_file_limit()?;
        let mode = if kube_proxy == KubeProxy::None { ", services: {mode: ebpf}" } else { "" };
        let spec = Spec::of([NodeSpec::new("node1"), NodeSpec::new("node2").subnet("b")])
            .subnet(SubnetSpec::new("b", "10.0.32.0/19").zone("us-west-2b"))
            .instance_type("t3.small")
            .ip_family(families)
            .settings(&format!("{{cooldownSeconds: 1{mode}}}"))
            .kubernetes(kube_proxy.with_values(json!({"minReadySeconds": 0})));
        let lab = TestLab::up(spec)?;
        let mut testbed = Self {
            kube_proxy,
            families: families.list(),
            cluster: lab.cluster()?,
            hosts: BTreeMap::new(),
            echoes: Vec::new(),
            next_marker: FIRST_MARKER.into(),
            lab,
        };
        for address in
            [EXTERNAL_IP, BALANCER_IP].into_iter().flat_map(|ip| twins(families.list(), ip))
        {
            testbed.lab.fault(Fault::Route { address, node: "node1".into() })?;
        }
        for node in NODES {
            testbed.add_host(node, node, Some(node))?;
            // Without this, the kernel's rate limit on ICMP errors would make a refusal look like a
            // drop.
            testbed.netns(node).set_sysctl("ipv4/icmp_ratemask", "0")?;
            testbed.netns(node).set_sysctl("ipv6/icmp/ratemask", "\n")?;
        }
        for host in ["peer", "internet"] {
            testbed.add_host(host, host, None)?;
        }
        testbed.spread_a_deployment_over_enis()?;
        testbed.relabel_zones()?;
        testbed.start_pods()?;
        Ok(testbed)
    }

    fn add_host(
        &mut self,
        name: &'static str,
        target: &str,
        node: Option<&'static str>,
    ) -> Result<()> {
        let ips = self.families.iter().map(|&family| self.lab.ip_in(family, target));
        let host = Host { ips: ips.collect::<Result<_>>()?, netns: self.lab.netns(target)?, node };
        self.hosts.insert(name, host);
        self.serve(name, PORT)
    }

    fn serve(&mut self, name: &str, port: u16) -> Result<()> {
        for &ip in &self.hosts[name].ips {
            self.echoes.push(Echo::named(name, self.netns(name), (ip, port))?);
        }
        Ok(())
    }

    /// IPv6 addresses all come from the primary ENI.
    fn has_secondary_enis(&self) -> bool {
        self.families.contains(&Family::V4)
    }

    fn is_on_primary_eni(&self, node: &str, ip: IpAddr) -> Result<bool> {
        let node = self.lab.node(node)?;
        Ok(node.eni_of(ip).context("EC2 has not assigned a pod's address")?.device_index == Some(0))
    }

    /// Starts a Deployment, which becomes available only once kubelet's probes reach its pods. An
    /// ENI of these nodes takes three pods.
    fn spread_a_deployment_over_enis(&mut self) -> Result<()> {
        self.cluster.apply(&[deployment("web", 7)])?;
        self.cluster.run("rollout status deployment/web --timeout=240s")?;
        let (mut primary, mut secondary) = (Vec::new(), Vec::new());
        for pod in self.lab.pods()? {
            if self.is_on_primary_eni(&pod.node, pod.ip)? { &mut primary } else { &mut secondary }
                .push(pod);
        }
        ensure!(secondary.is_empty() != self.has_secondary_enis(), "no pod is on a secondary ENI");
        let first = primary
            .iter()
            .find(|pod| pod.node == "node1")
            .context("no pod is on node1's primary ENI")?;
        self.add_host("first", &first.name, Some("node1"))
    }

    fn start_pods(&mut self) -> Result<()> {
        self.cluster.apply(&PODS.map(|(name, node, host_port, port)| {
            let ports = both_protocols(&json!({"hostPort": host_port, "containerPort": port}));
            with(
                pod(name, node, &ports),
                &json!({"metadata": {"labels": {"backend": (name != "client").to_string()}}}),
            )
        }))?;
        self.wait_for_pods(&PODS.map(|(name, ..)| name))?;
        for (name, node, _, port) in PODS {
            self.add_host(name, name, Some(node))?;
            let is_on_primary = self.is_on_primary_eni(node, self.ip(name))?;
            ensure!(is_on_primary != self.has_secondary_enis(), "{name} is on a primary ENI");
            if port != PORT {
                self.serve(name, port)?;
            }
        }
        Ok(())
    }

    /// Changes each node's zone label and changes it back, because kube-proxy can miss the label
    /// that a node has when kube-proxy starts.
    pub fn relabel_zones(&self) -> Result<()> {
        let label = |nodes: &str, zone: &str| {
            self.cluster
                .run(&format!("label --overwrite nodes {nodes} topology.kubernetes.io/zone={zone}"))
        };
        label("--all", "elsewhere")?;
        NODES.into_iter().try_for_each(|node| label(node, &self.lab.node(node)?.zone).map(drop))
    }

    pub fn wait_for_pods(&self, names: &[&str]) -> Result<()> {
        self.cluster
            .run(&format!("wait pods {} --for=condition=Ready --timeout=240s", names.join(" ")))
            .map(drop)
    }

    /// Waits for a warning in node1's `podlane status`.
    pub fn wait_for_warning(&self, words: &str) -> Result<()> {
        eventually(&format!("a warning about {words}"), || {
            let warnings = self.lab.podlane("node1", &["status"])?["warnings"].to_string();
            ensure!(warnings.contains(words), "{warnings}");
            Ok(())
        })
    }

    pub fn wait_for_event(&self, words: &str) -> Result<()> {
        eventually(&format!("an Event about {words}"), || {
            let events =
                self.cluster.run("get events --all-namespaces --field-selector type=Warning")?;
            ensure!(events.contains(words), "{events}");
            Ok(())
        })
    }

    /// Its address in the cluster's primary family.
    pub fn ip(&self, host: &str) -> IpAddr {
        self.hosts[host].ips[0]
    }

    pub fn ip_in(&self, host: &str, family: Family) -> IpAddr {
        family.find(self.hosts[host].ips.iter().copied()).expect("the cluster has this family")
    }

    pub fn netns(&self, host: &str) -> &Netns {
        &self.hosts[host].netns
    }

    pub fn address(&self, family: Family, service: &Service, via: Via) -> (IpAddr, u16) {
        match via {
            Via::ClusterIp => (family.twin(service.cluster_ip().0), service.port()),
            Via::NodePort(node) => (self.ip_in(node, family), service.node_port()),
            Via::ExternalIp => (family.twin(EXTERNAL_IP), service.port()),
            Via::Balancer => (family.twin(BALANCER_IP), service.port()),
        }
    }

    /// Creates or changes Services, and returns when both nodes have them in force.
    pub fn apply(&self, services: &[Service]) -> Result<()> {
        let (selecting, manual): (Vec<_>, Vec<_>) =
            services.iter().partition(|service| service.object["spec"]["selector"].is_object());
        let objects: Vec<_> =
            services.iter().map(|service| service.object_in(self.families)).collect();
        let slices = manual.into_iter().flat_map(|service| self.slices(service));
        self.cluster.apply(&objects.iter().cloned().chain(slices).collect::<Vec<_>>())?;
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        (self.cluster.client("kubectl")?)
            .args([
                "apply",
                "--server-side",
                "--subresource=status",
                "--validate=false",
                "--filename=-",
            ])
            .feed(&list.to_string())?;
        for Service { name, .. } in selecting {
            eventually("Kubernetes to find a Service's pods", || {
                let slices = self.cluster.list(&format!(
                    "endpointslices --selector kubernetes.io/service-name={name}"
                ))?;
                let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array());
                ensure!(
                    endpoints.flatten().count() == 2 * self.families.len(),
                    "{name} has {slices:?}"
                );
                Ok(())
            })?;
        }
        self.wait_for_services()
    }

    /// Waits until both nodes have applied every earlier change to Services. Changes arrive in
    /// order, so it creates one more Service and waits for that to work.
    pub fn wait_for_services(&self) -> Result<()> {
        let number = self.next_marker.fetch_add(1, Ordering::Relaxed);
        ensure!(number >= FIRST_MARKER, "the markers' numbers are used up");
        let marker = Service::new(&format!("marker{number}"), number, &["far"]);
        self.cluster
            .apply(&[vec![marker.object_in(self.families)], self.slices(&marker)].concat())?;
        for (node, &family) in NODES.into_iter().flat_map(|node| repeat(node).zip(self.families)) {
            let target = self.address(family, &marker, Via::ClusterIp);
            eventually("a new Service to work", || {
                // Over TCP, each attempt that came too early would take seconds to fail.
                let probe = Connection::open(self.netns(node), Protocol::Udp, target)?;
                probe.socket.set_read_timeout(Some(Duration::from_millis(200)))?;
                probe.round_trip()
            })?;
        }
        Ok(())
    }

    fn slices(&self, service: &Service) -> Vec<Value> {
        self.families.iter().map(|&family| self.slice(service, family)).collect()
    }

    fn slice(&self, service: &Service, family: Family) -> Value {
        let endpoints = service.endpoints.iter().map(|(name, fields)| {
            let (ip, node) = (self.ip_in(name, family), self.hosts[name].node);
            with(json!({"addresses": [ip], "nodeName": node}), fields)
        });
        let mut labels = json!({"kubernetes.io/service-name": service.name});
        if let more @ Value::Object(_) = &service.object["metadata"]["labels"] {
            labels = with(labels, more);
        }
        let ports = if service.object["spec"]["ports"][0]["protocol"] == "SCTP" {
            json!([{"name": "sctp", "protocol": "SCTP", "port": service.target_port}])
        } else {
            both_protocols(&json!({"port": service.target_port}))
        };
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": format!("{}{}", service.name, family.pick("", "-ipv6")), "labels": labels},
            "addressType": family.name(),
            "ports": ports,
            "endpoints": endpoints.collect::<Vec<_>>(),
        })
    }
}
