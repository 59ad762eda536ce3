//! The cluster's DNS: CoreDNS behind the Service `kube-dns`, and a cache on each node.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Cluster, PATIENCE, has_condition};
use crate::{BUSYBOX, Dns, Family, Resolver, ZONE_NAME, ipv4, tools, wait_for};

/// Where a node's cache listens, besides the ClusterIP of `kube-dns`.
pub const NODE_LOCAL_DNS: IpAddr = ipv4(169, 254, 20, 10);
const DOMAIN: &str = "cluster.local";

fn dns_service(name: &str, address: IpAddr) -> Value {
    let ports = [("dns", "UDP"), ("dns-tcp", "TCP")]
        .map(|(name, protocol)| json!({"name": name, "protocol": protocol, "port": 53}));
    let spec = json!({"clusterIP": address, "selector": {"k8s-app": "kube-dns"}, "ports": ports});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "kube-system"}, "spec": spec})
}

impl Cluster {
    fn service_address(&self, place: u32) -> IpAddr {
        let address = (self.spec.service_range.network().to_bits() + place).to_be_bytes();
        self.families.list()[0].twin(address.into())
    }

    /// The ClusterIP of `kube-dns`. It is the tenth of the range, as on EKS and under kubeadm.
    pub fn dns_address(&self) -> IpAddr {
        self.service_address(10)
    }

    /// The caches ask another Service with the same backends, since they have taken the first one's address.
    fn upstream_address(&self) -> IpAddr {
        self.service_address(11)
    }

    /// What kubelet's configuration has about DNS.
    pub(super) fn kubelet_dns(&self) -> Value {
        match self.spec.dns {
            Dns::None => json!({}),
            _ => json!({"clusterDNS": [self.dns_address()], "clusterDomain": DOMAIN}),
        }
    }

    /// Deploys CoreDNS. Its pod starts once a node has a CNI.
    pub(super) fn deploy_dns(&self) -> Result<()> {
        let (corefile, program) = (self.lab.dns_file("Corefile")?, tools::find("coredns")?);
        let kubeconfig = self.file("admin.conf");
        let cluster =
            format!("kubernetes {DOMAIN} {{\nkubeconfig {} lab\n}}", kubeconfig.display());
        fs::write(&corefile, format!("{}. {{\n{cluster}\nready\n}}\n", self.lab.zone_block()?))?;
        let shared: [(&str, &Path); 2] = [("lab", self.lab.folder()), ("program", &program)];
        let container = json!({
            "name": "coredns", "image": BUSYBOX, "command": [program, "-conf", corefile],
            "ports": [
                {"name": "dns", "protocol": "UDP", "containerPort": 53},
                {"name": "dns-tcp", "protocol": "TCP", "containerPort": 53},
            ],
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 2, "failureThreshold": 30},
            "volumeMounts": shared.map(|(name, path)| json!({"name": name, "mountPath": path, "readOnly": true})),
        });
        let volumes = shared.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
        let labels = json!({"k8s-app": "kube-dns"});
        let pod = json!({"containers": [container], "volumes": volumes, "dnsPolicy": "Default"});
        let deployment = json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "coredns", "namespace": "kube-system"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        });
        self.apply(&[
            dns_service("kube-dns", self.dns_address()),
            dns_service("kube-dns-upstream", self.upstream_address()),
            deployment,
        ])
    }

    /// Returns CoreDNS's Pod once it is ready.
    pub(super) fn await_dns_server(&self) -> Result<Value> {
        wait_for("CoreDNS to be ready", PATIENCE, || {
            let pods = self.list("pods --namespace kube-system --selector k8s-app=kube-dns")?;
            pods.into_iter().find(|pod| has_condition(pod, "Ready")).context("it is not")
        })
    }

    /// Makes the zone `lab.test` hold the lab's hosts and these lines of a zone file, and waits until
    /// CoreDNS serves them.
    pub fn set_zone(&self, records: &str) -> Result<()> {
        ensure!(self.spec.dns != Dns::None, "this lab has no DNS; `lab up --dns` starts it");
        let server = self.await_dns_server()?;
        let node = server["spec"]["nodeName"].as_str().unwrap_or_default();
        let address = serde_json::from_value(server["status"]["podIP"].clone())?;
        self.lab.set_zone(records, node, address)
    }

    /// The addresses of a node's cache.
    fn cache_addresses(&self) -> Vec<IpAddr> {
        let link_local = Some(NODE_LOCAL_DNS).filter(|_| self.dns_address().is_ipv4());
        [self.dns_address()].into_iter().chain(link_local).collect()
    }

    /// A script that adds (`-A`) or deletes (`-D`) the rules with which node-local DNS keeps its port from
    /// conntrack, and so from kube-proxy.
    fn cache_rules(&self, verb: &str) -> Result<String> {
        let mut script = String::new();
        let iptables = Family::of(self.dns_address()).pick("iptables", "ip6tables");
        for address in self.cache_addresses() {
            for (chain, end) in [("PREROUTING", "d"), ("OUTPUT", "d"), ("OUTPUT", "s")] {
                for protocol in ["udp", "tcp"] {
                    let rule = format!("-{end} {address} -p {protocol} --{end}port 53 -j NOTRACK");
                    writeln!(script, "{iptables} -w -t raw {verb} {chain} {rule}")?;
                }
            }
        }
        Ok(script)
    }

    /// Starts a cache on a node, set up as Kubernetes' node-local DNS is, and waits until it answers.
    pub fn start_dns_cache(&self, node: &str) -> Result<()> {
        let (mut script, mut listed) =
            ("ip link add nodelocaldns type bridge\n".to_owned(), String::new());
        for address in self.cache_addresses() {
            let flags = Family::of(address).pick("", "nodad");
            writeln!(script, "ip address add {address} dev nodelocaldns {flags}")?;
            write!(listed, " {address}")?;
        }
        self.lab.sh(node, &(script + &self.cache_rules("-A")?))?;
        let forward = format!("forward . {} {{\nforce_tcp\n}}", self.upstream_address());
        self.lab.start_coredns(node, &format!(". {{\nbind{listed}\ncache 30\n{forward}\n}}\n"))?;
        wait_for("the node's cache to answer", PATIENCE, || {
            let cache = Resolver::open(&self.lab.netns(node)?, self.dns_address())?;
            ensure!(!cache.look_up(&format!("peer.{ZONE_NAME}"), Family::V4)?.is_empty());
            Ok(())
        })
    }

    pub fn stop_dns_cache(&self, node: &str) -> Result<()> {
        self.lab.sh(node, &(self.cache_rules("-D")? + "ip link delete nodelocaldns"))?;
        self.lab.service(node, "coredns")?.kill()
    }
}
