//! A dual-stack cluster of two nodes, with its rollouts, its pods and its ledgers.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use podlane_lab::{
    BUSYBOX, Cluster, Connection, Echo, Families, Family, Fault, INTERNET, KubeProxy, Lab,
    Protocol, Server, Spec, ipv4, wait_for,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connections::Route;
use super::forbidden::ForbiddenTraffic;
use super::release::Version;

const TIMEOUT: Duration = Duration::from_mins(2);
const NODES: [&str; 2] = ["node1", "node2"];
const PORT: u16 = 8080;
const HOST_PORT: u16 = 9000;
/// It leads to the pod whose connections all cross the stack.
const STACK_HOST_PORT: u16 = 9001;
const NODE_PORT: u16 = 30080;
const CLUSTER_IP: IpAddr = ipv4(172, 20, 1, 1);

pub struct CheckedCluster {
    lab: Lab,
    cluster: Cluster,
    has_branch_pod: bool,
    _server: Server,
}

/// What `podlane pods` says of a pod, apart from its age and `shaped`. A ledger that is rebuilt, as in a
/// rollback, takes every pod that crosses the stack for a shaped one.
#[derive(Debug, PartialEq, Deserialize)]
pub struct LedgerEntry {
    pod: String,
    address: IpAddr,
    eni: Option<String>,
    link: String,
    container_id: String,
    ifname: String,
    host_ports: Vec<HostPort>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct HostPort {
    #[serde(rename = "host_port")]
    on_node: u16,
    #[serde(rename = "pod_port")]
    in_pod: u16,
    protocol: String,
}

impl CheckedCluster {
    /// Starts a cluster that has the images of both versions, and no podlane yet.
    pub fn up(name: &str, kube_proxy: KubeProxy, versions: [&Version; 2]) -> Result<Self> {
        let settings = if kube_proxy == KubeProxy::None { "services: {mode: ebpf}" } else { "{}" };
        let spec = Spec::workers(NODES.len()).ip_family(Families::Dual).settings(settings);
        // An ENI of a t3.small takes three pods, so the fourth pod of node1, the client, needs another.
        // But that type can have no trunk, so only the other cluster has a pod with a branch.
        let has_branch_pod = kube_proxy != KubeProxy::None;
        let spec = if has_branch_pod {
            spec.pod_security_groups()
        } else {
            spec.instance_type("t3.small")
        };
        let spec =
            spec.no_agent().kubernetes(kube_proxy.with_values(json!({"minReadySeconds": 0})));
        let name = format!("upgrade-{name}-{}", std::process::id());
        let server = Server::start(&name, spec)?;
        let lab = Lab::open(&name)?;
        lab.provision()?;
        let cluster = lab.cluster()?;
        for version in versions {
            cluster.import_podlane(&version.bin_dir, version.tag)?;
        }
        for node in NODES {
            // Idle UDP flows must outlast the check. podlane takes its timeout from conntrack's.
            lab.netns(node)?.set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600")?;
            lab.netns(node)?.set_sysctl("netfilter/nf_conntrack_udp_timeout_stream", "3600")?;
        }
        Ok(Self { lab, cluster, has_branch_pod, _server: server })
    }

    /// Installs a version from its own chart, and returns when every node runs it.
    pub fn roll_out(&self, version: &Version) -> Result<()> {
        self.cluster.install_chart(&version.chart, &json!({"image": {"tag": version.tag}}))?;
        self.cluster.wait_until_ready()?;
        let plugin = fs::read(version.bin_dir.join("podlane-cni"))?;
        for node in NODES {
            let installed = fs::read(self.lab.path(node, "/opt/cni/bin/podlane-cni")?)?;
            ensure!(installed == plugin, "{node} does not have the plugin of {}", version.tag);
        }
        Ok(())
    }

    /// Starts the pods and the Service. Returns their echo servers, and the routes to them.
    pub fn start_workload(&self) -> Result<(Vec<Echo>, Vec<Route>)> {
        let ports = both_protocols(&json!({"containerPort": PORT, "hostPort": HOST_PORT}));
        let backends = [("near", "node1"), ("far", "node2")];
        self.run_pods(&backends, "backend", &ports)?;
        self.run_pods(&[("filler1", "node1"), ("filler2", "node1")], "filler", &json!([]))?;
        self.run_pods(&[("client", "node1")], "client", &json!([]))?;
        self.start_guarded_pod()?;
        let ports = both_protocols(&json!({"containerPort": PORT, "hostPort": STACK_HOST_PORT}));
        self.run_pods(&[("stacked", "node1")], "stacked", &ports)?;
        self.cluster.run("annotate pod stacked podlane.io/fast-path=false")?;
        wait_for("a pod to take the stack", TIMEOUT, || {
            let before = podlane_lab::forwarded(&self.lab.netns("node1")?)?;
            podlane_lab::ping(&self.lab.netns("stacked")?, INTERNET)?;
            ensure!(podlane_lab::forwarded(&self.lab.netns("node1")?)? > before, "it does not");
            Ok(())
        })?;
        let ports = both_protocols(&json!({"port": PORT, "nodePort": NODE_PORT}));
        self.cluster.apply(&[json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "echo"},
            "spec": {"type": "NodePort", "clusterIP": CLUSTER_IP, "ports": ports, "selector": {"app": "backend"}},
        })])?;
        let mut pods = vec!["near", "far", "guarded", "stacked"];
        if self.has_branch_pod {
            self.start_branch_pod()?;
            pods.push("branch");
        }
        let mut servers = Vec::new();
        for family in Family::BOTH {
            for &name in &pods {
                servers.push(Echo::named(
                    name,
                    &self.lab.netns(name)?,
                    (self.address(name, family)?, PORT),
                )?);
            }
            servers.push(Echo::named(
                "internet",
                &self.lab.netns("internet")?,
                (family.twin(INTERNET), PORT),
            )?);
        }
        NODES.into_iter().try_for_each(|node| self.wait_for_both_backends(node))?;
        Ok((servers, self.routes()?))
    }

    fn routes(&self) -> Result<Vec<Route>> {
        let mut routes = vec![
            ("from a pod to a ClusterIP", "client", (CLUSTER_IP, PORT)),
            ("from a node to a ClusterIP", "node2", (CLUSTER_IP, PORT)),
            ("from outside to a NodePort", "peer", (self.address("node1", Family::V4)?, NODE_PORT)),
        ];
        for family in Family::BOTH {
            let at = |name, port| anyhow::Ok((self.address(name, family)?, port));
            routes.extend([
                ("between pods", "client", at("far", PORT)?),
                ("allowed by a policy", "client", at("guarded", PORT)?),
                ("to the internet", "client", (family.twin(INTERNET), PORT)),
                ("from outside to a host port", "peer", at("node1", HOST_PORT)?),
                ("from a pod to a host port", "client", at("node2", HOST_PORT)?),
                ("across the stack to a pod", "stacked", at("far", PORT)?),
                ("across the stack to the internet", "stacked", (family.twin(INTERNET), PORT)),
                ("across the stack from outside", "peer", at("node1", STACK_HOST_PORT)?),
            ]);
            if self.has_branch_pod {
                routes.extend([
                    ("to a branch from another node", "client", at("branch", PORT)?),
                    ("to a branch from its own node", "far", at("branch", PORT)?),
                    ("from a branch", "branch", at("near", PORT)?),
                ]);
            }
        }
        let route = |(name, client, target): (&'static str, _, _)| {
            let protocols = if name.starts_with("to a branch") {
                &[Protocol::Tcp]
            } else {
                &Protocol::BOTH[..]
            };
            Ok(Route { name, client: self.lab.netns(client)?, target, protocols })
        };
        routes.into_iter().map(route).collect()
    }

    /// The address of a node or of a pod.
    fn address(&self, name: &str, family: Family) -> Result<IpAddr> {
        if NODES.contains(&name) {
            family.find(self.lab.status()?.node(name).ips()).context("the node lacks a family")
        } else {
            Ok(self.lab.pod(name)?.ip_in(family))
        }
    }

    /// Starts a pod whose security group admits only TCP to the echo port, from the VPC.
    fn start_branch_pod(&self) -> Result<()> {
        let rules = [format!("10.0.0.0/16:{PORT}"), format!("2001:db8::/56:{PORT}")];
        let allow = rules.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
        let group = self.lab.fault(Fault::AddGroup { name: "branch".into(), allow })?;
        let spec = json!({"podSelector": {"matchLabels": {"app": "branch"}}, "securityGroups": {"groupIds": [group]}});
        self.cluster.apply(&[json!({
            "apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy",
            "metadata": {"name": "branch"}, "spec": spec,
        })])?;
        wait_for("node2 to offer branches", TIMEOUT, || {
            ensure!(
                self.cluster.get("node node2")?["status"]["allocatable"]
                    .to_string()
                    .contains("pod-eni")
            );
            Ok(())
        })?;
        self.run_pods(&[("branch", "node2")], "branch", &json!([]))
    }

    /// Starts a pod that a policy opens only to the client.
    fn start_guarded_pod(&self) -> Result<()> {
        let app = |name| json!({"podSelector": {"matchLabels": {"app": name}}});
        let mut spec = json!({"ingress": [{"from": [app("client")]}]});
        podlane_lab::merge(&mut spec, &app("guarded"));
        self.cluster.apply(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "guard"}, "spec": spec})])?;
        self.run_pods(&[("guarded", "node2")], "guarded", &json!([]))
    }

    /// Sends to the guarded pod and to the branch pod, from another pod of their node and from one of the other.
    pub fn start_forbidden_traffic(&self) -> Result<Vec<ForbiddenTraffic>> {
        // Each comes with a pod whose datagrams may arrive. The lab's groups admit no UDP at all.
        let branch = self.has_branch_pod.then_some(("branch", "branch"));
        let servers = [("guarded", "client")].into_iter().chain(branch);
        let start = |((server, allowed), family)| {
            let denied = vec![self.lab.netns("far")?, self.lab.netns("filler1")?];
            ForbiddenTraffic::start(
                &self.lab.pod(server)?,
                family,
                &self.lab.netns(allowed)?,
                denied,
            )
        };
        servers.flat_map(|server| Family::BOTH.map(|family| (server, family))).map(start).collect()
    }

    fn wait_for_both_backends(&self, node: &str) -> Result<()> {
        let (netns, mut backends) = (self.lab.netns(node)?, BTreeSet::new());
        wait_for("both backends of the Service", TIMEOUT, || {
            let probe = Connection::open(&netns, Protocol::Udp, (CLUSTER_IP, PORT))?;
            probe.socket.set_read_timeout(Some(Duration::from_millis(200)))?;
            backends.insert(probe.round_trip()?.server);
            ensure!(backends.len() == 2, "{node} has reached only {backends:?}");
            Ok(())
        })
    }

    /// Adds a pod to each node and checks its network. Then deletes the pods of the round before,
    /// which the previous version added.
    pub fn replace_short_lived_pods(&self, round: u32) -> Result<()> {
        let names = |round| NODES.map(|node| format!("{node}-round{round}"));
        let new = names(round);
        self.run_pods(&[(&new[0], NODES[0]), (&new[1], NODES[1])], "short-lived", &json!([]))?;
        let targets = [INTERNET, Family::V6.twin(INTERNET), CLUSTER_IP];
        for (name, address) in new.iter().flat_map(|name| targets.map(|target| (name, target))) {
            Connection::once(&self.lab.netns(name)?, Protocol::Tcp, (address, PORT))
                .with_context(|| format!("the new pod {name} has no network"))?;
        }
        if let Some(old) = round.checked_sub(1).map(names) {
            self.cluster.run(&format!("delete pods {}", old.join(" ")))?;
            wait_for("the deleted pods to leave the ledgers", TIMEOUT, || {
                let is_old = |pod: &str| old.iter().any(|name| pod.ends_with(name));
                ensure!(!self.ledgers()?.iter().any(|entry| is_old(&entry.pod)), "{old:?} remain");
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Starts pods, each given by its name and its node, and waits until they are ready.
    fn run_pods(&self, pods: &[(&str, &str)], app: &str, ports: &Value) -> Result<()> {
        let object = |(name, node): &(&str, &str)| {
            let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "86400"], "ports": ports});
            json!({
                "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": app}},
                "spec": {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]},
            })
        };
        self.cluster.apply(&pods.iter().map(object).collect::<Vec<_>>())?;
        self.cluster.run("wait pods --all --for=condition=Ready --timeout=120s").map(drop)
    }

    /// Lists the pods in both nodes' ledgers, and checks that they are the pods that are running.
    pub fn ledgers(&self) -> Result<Vec<LedgerEntry>> {
        let mut entries = Vec::new();
        for node in NODES {
            let agent = self.cluster.agent_pod(node)?;
            let command = format!("exec --namespace=kube-system {agent} -- podlane pods -o json");
            entries.extend(serde_json::from_str::<Vec<LedgerEntry>>(&self.cluster.run(&command)?)?);
        }
        let listed: BTreeSet<_> =
            entries.iter().map(|entry| (entry.pod.clone(), entry.address)).collect();
        let running = self.lab.pods()?.into_iter();
        let running =
            running.map(|pod| (format!("{}/{}", pod.namespace, pod.name), pod.ip)).collect();
        ensure!(listed == running, "the ledgers have {listed:?}, but the nodes run {running:?}");
        Ok(entries)
    }

    pub fn agent_logs(&self) -> String {
        let tail = |node| self.cluster.agent_log_tail(node, 30);
        NODES.map(|node| format!("--- the agent's log on {node} ends:\n{}", tail(node))).join("\n")
    }
}

/// Returns a list of two ports with these fields, one for TCP and one for UDP.
fn both_protocols(fields: &Value) -> Value {
    json!(["tcp", "udp"].map(|name| {
        let mut port = json!({"name": name, "protocol": name.to_uppercase()});
        podlane_lab::merge(&mut port, fields);
        port
    }))
}
