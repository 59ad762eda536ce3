//! The rows for connections that begin or end at the node: outside clients, DNS queries and kubelet's probes.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use podlane_lab::{Family, Fault, NODE_LOCAL_DNS, Netns, ipv4, wait_for};
use serde_json::{Value, json};

use super::arena::{Arena, Corner};
use super::probe::Path;
use super::report::{Report, Target::Gain};
use super::traffic::{CPU, ON_THE_STACK, ROUNDS, interleaved};

const HOST: &str = "web.default.svc.cluster.local";

/// A contender's Services, which lead to its server.
struct Frontends<'a> {
    corner: &'a Corner,
    node: Netns,
    /// Each frontend's port is also its backend's.
    node_port: (IpAddr, u16),
    balancer: (IpAddr, u16),
    dns: IpAddr,
}

impl<'a> Frontends<'a> {
    fn create(arena: &Arena, corner: &'a Corner, number: u8) -> Result<Self> {
        let (lab, node, port) = (&arena.lab, &corner.server.node, 30_100 + 2 * u16::from(number));
        let (api, balancer) = (lab.cluster()?.api()?, ipv4(10, 0, 31, 200 + number));
        let create = |role: &str, last: u8, mut spec: Value, protocol: &str, port: u16| {
            let name = format!("{role}{number}");
            spec["clusterIP"] = json!(ipv4(172, 20, 100 + number, last));
            let node_port = spec.get("type").map(|_| port);
            spec["ports"] = json!([{"port": port, "nodePort": node_port, "protocol": protocol}]);
            let metadata = json!({"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": name}});
            api.create(
                &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
            )?;
            api.create(&json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "metadata": metadata,
                "ports": [{"name": "", "port": port, "protocol": protocol}],
                "endpoints": [{"addresses": [corner.server.ip], "nodeName": node}],
            }))
        };
        create("published", 1, json!({"type": "NodePort"}), "TCP", port)?;
        create(
            "balanced",
            2,
            json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}),
            "TCP",
            port + 1,
        )?;
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": balancer}]}}});
        api.call(
            "PATCH",
            &format!("/api/v1/namespaces/default/services/balanced{number}/status"),
            &status,
        )?;
        lab.fault(Fault::Route { address: balancer, node: node.clone() })?;
        create("dns", 3, json!({}), "UDP", 53)?;
        let (node_port, dns) =
            ((lab.status()?.node(node).primary_ip, port), ipv4(172, 20, 100 + number, 3));
        Ok(Self { corner, node: lab.netns(node)?, node_port, balancer: (balancer, port + 1), dns })
    }

    fn to_server(&self, client: &Netns, address: IpAddr) -> Path {
        Path {
            client: client.clone(),
            server: self.corner.server.netns.clone(),
            addresses: vec![address],
        }
    }

    fn query_by_cluster_ip(&self) -> Result<f64> {
        self.to_server(&self.corner.client.netns, self.dns).lookup(HOST, Family::V4.any())
    }

    fn query_at_node(&self) -> Result<f64> {
        let (client, server) = (self.corner.client.netns.clone(), self.node.clone());
        Path { client, server, addresses: vec![NODE_LOCAL_DNS] }.lookup(HOST, NODE_LOCAL_DNS)
    }
}

/// Adds or deletes the address and the rules that Kubernetes' node-local DNS has for UDP.
fn node_local_dns(is_on: bool) -> String {
    let (verb, flag) = if is_on { ("add", "-A") } else { ("delete", "-D") };
    format!(
        "ip address {verb} {NODE_LOCAL_DNS}/32 dev lo
        iptables -w -t raw {flag} PREROUTING -d {NODE_LOCAL_DNS} -p udp --dport 53 -j NOTRACK
        iptables -w -t raw {flag} OUTPUT -s {NODE_LOCAL_DNS} -p udp --sport 53 -j NOTRACK"
    )
}

pub fn measure(arena: &Arena, report: &mut Report) -> Result<()> {
    let (corners, peer) =
        ([&arena.podlane, &arena.iptables, &arena.nftables], arena.lab.netns("peer")?);
    let all = corners
        .into_iter()
        .zip(0..)
        .map(|(corner, number)| Ok((corner.name, Frontends::create(arena, corner, number)?)));
    let all = all.collect::<Result<Vec<_>>>()?;
    // The DNS Services are the last.
    for (_, frontends) in &all {
        wait_for("the Services", Duration::from_mins(2), || frontends.query_by_cluster_ip())?;
    }
    std::thread::sleep(Duration::from_secs(2));

    let from_outside =
        |it: &Frontends<'_>, (address, port)| it.to_server(&peer, address).connection_to(port);
    let samples = interleaved(ROUNDS, &all, |it| from_outside(it, it.node_port))?;
    report.add("Connection, from outside to a NodePort", CPU, samples, &[Gain(1.2)]);
    let samples = interleaved(ROUNDS, &all, |it| from_outside(it, it.balancer))?;
    report.add("Connection, from outside to a load balancer's address", CPU, samples, &[Gain(1.2)]);
    let samples = interleaved(ROUNDS, &all, Frontends::query_by_cluster_ip)?;
    report.add("DNS query, ClusterIP", CPU, samples, &[Gain(1.3)]);
    // kube-proxy's mode differs in the node's own connections too, and podlane's node has iptables.
    let samples = interleaved(ROUNDS, &all[..2], |it| {
        it.to_server(&it.node, it.corner.server.ip).connection()
    })?;
    report.add("Probe, from the node", CPU, samples, &[ON_THE_STACK]);

    let set_cache = |is_on| {
        corners
            .iter()
            .try_for_each(|it| arena.lab.sh(&it.server.node, &node_local_dns(is_on)).map(drop))
    };
    set_cache(true)?;
    std::thread::sleep(Duration::from_secs(3));
    let samples = interleaved(ROUNDS, &all[..2], Frontends::query_at_node)?;
    report.add("DNS query, node-local cache", CPU, samples, &[ON_THE_STACK]);
    set_cache(false)
}
