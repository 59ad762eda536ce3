//! What takes the kernel's stack, what skips it, and where the two meet.

use std::net::{Ipv4Addr, SocketAddrV4};

use podlane_tests::{
    Connection, Echo, PEER, Protocol, Result, ensure, eventually, forwarded, transfer,
};
use serde_json::json;

use crate::objects::{PORT, Service};
use crate::stage::{NODES, Stage};
use crate::table::{self, service_of};

/// How many packets node1's stack forwards while `client` uses a target over TCP and UDP.
fn forwarded_for(stage: &Stage, target: (Ipv4Addr, u16)) -> Result<u64> {
    let before = forwarded(stage.netns("node1"))?;
    transfer(stage.netns("client"), target, 100_000)?;
    Connection::once(stage.netns("client"), Protocol::Udp, target)?;
    Ok(forwarded(stage.netns("node1"))? - before)
}

pub fn pod_and_snat_traffic_skips_netfilter(stage: &Stage) -> Result<()> {
    for address in [stage.ip("near"), stage.ip("far"), PEER] {
        // Connections that the table has closed may still add a packet.
        eventually("traffic that skips the stack", || {
            let count = forwarded_for(stage, (address, PORT))?;
            ensure!(count == 0, "the stack forwarded {count} packets for {address}");
            Ok(())
        })?;
    }
    let count = forwarded_for(stage, service_of("far").cluster_ip())?;
    let is_alone = stage.kube_proxy == podlane_tests::KubeProxy::None;
    ensure!((count == 0) == is_alone, "the stack forwarded {count} packets for a Service");
    Ok(())
}

pub fn one_source_port_reaches_a_backend_directly_and_through_a_service(
    stage: &Stage,
) -> Result<()> {
    let mut ports = 20_000..;
    for backend in ["near", "far"] {
        let (direct, service) = ((stage.ip(backend), PORT), service_of(backend).cluster_ip());
        for (targets, protocol) in [[direct, service], [service, direct]]
            .into_iter()
            .flat_map(|order| Protocol::BOTH.map(|protocol| (order, protocol)))
        {
            let source = SocketAddrV4::new(stage.ip("client"), ports.next().unwrap_or_default());
            let open = |target| {
                let connection =
                    Connection::open_from(stage.netns("client"), source, protocol, target)?;
                anyhow::Ok((connection.round_trip()?.source, connection))
            };
            let case = format!("{protocol:?} to {targets:?}");
            let ((older, first), (newer, second)) = open(targets[0])
                .and_then(|first| Ok((first, open(targets[1])?)))
                .map_err(|error| error.context(case.clone()))?;
            ensure!(
                older == source && newer.ip() == source.ip() && newer != older,
                "{case} came from {older} and {newer}"
            );
            ensure!(
                [first.round_trip()?.source, second.round_trip()?.source] == [older, newer],
                "{case} changed its ports"
            );
        }
    }
    Ok(())
}

/// A service mesh marks kubelet's probes this way.
pub fn a_probe_from_an_address_that_is_not_local_is_answered(stage: &Stage) -> Result<()> {
    let (target, disguise) = ((stage.ip("near"), PORT + 2), Ipv4Addr::new(169, 254, 7, 127));
    let _echo = Echo::named("near", stage.netns("near"), target)?;
    let rule = format!(
        "--destination {} --protocol tcp --dport {} --jump SNAT --to-source {disguise}",
        target.0, target.1
    );
    stage.lab.sh("node1", &format!("iptables --table nat --insert POSTROUTING {rule}"))?;
    let reply = Connection::once(stage.netns("node1"), Protocol::Tcp, target)?;
    ensure!(*reply.source.ip() == disguise, "{reply:?}");
    Ok(())
}

pub fn node_local_dns_serves_its_cluster_ip(stage: &Stage) -> Result<()> {
    let service = Service::new("dns", 60, &["far"]);
    let (address, port) = service.cluster_ip();
    stage.apply(&[service])?;
    let _cache = stage
        .lab
        .sh(
            "node1",
            &format!(
                "ip link add nodelocaldns type bridge
         ip address add {address}/32 dev nodelocaldns
         for protocol in tcp udp; do
             iptables -t raw -A PREROUTING -d {address} -p $protocol --dport {port} -j NOTRACK
             iptables -t raw -A OUTPUT -d {address} -p $protocol --dport {port} -j NOTRACK
             iptables -t raw -A OUTPUT -s {address} -p $protocol --sport {port} -j NOTRACK
         done"
            ),
        )
        .and_then(|_| Echo::named("cache", stage.netns("node1"), (address, port)))?;
    for (client, server) in [("client", "cache"), ("node1", "cache"), ("far", "far")] {
        for protocol in Protocol::BOTH {
            eventually("the nearest server to answer", || {
                let reply = Connection::once(stage.netns(client), protocol, (address, port))?;
                ensure!(reply.server == server, "{client} got {reply:?}");
                Ok(())
            })?;
        }
    }
    Ok(())
}

pub fn services_need_no_rule_and_no_conntrack_entry(stage: &Stage) -> Result<()> {
    for node in NODES {
        let rules =
            stage.lab.sh(node, "nft list ruleset | grep chain || true; iptables-legacy-save")?;
        let kubelets =
            ["INPUT", "OUTPUT", "KUBE-FIREWALL", "KUBE-KUBELET-CANARY", "KUBE-IPTABLES-HINT"];
        let is_kubelets = |line: &str| kubelets.iter().any(|chain| line.contains(chain));
        ensure!(rules.lines().all(is_kubelets), "{node} has:\n{rules}");
    }
    // kubelet's own rule turns conntrack on, so the node's traffic serves as the control.
    for (backend, port, is_tracked) in [
        ("near", 21_001, false),
        ("far", 21_002, false),
        ("internet", 21_003, false),
        ("node1", 21_004, true),
    ] {
        for protocol in Protocol::BOTH {
            let source = SocketAddrV4::new(stage.ip("client"), port);
            let connection = Connection::open_from(
                stage.netns("client"),
                source,
                protocol,
                service_of(backend).cluster_ip(),
            )?;
            connection.round_trip()?;
            let entries = stage.lab.sh("node1", "cat /proc/net/nf_conntrack")?;
            let is_ours = |entry: &&str| {
                entry.contains(&format!("src={} ", source.ip()))
                    && entry.contains(&format!("sport={port} "))
            };
            let entry = entries.lines().find(is_ours);
            ensure!(
                entry.is_some() == is_tracked,
                "{protocol:?} to {backend} has the entry {entry:?}"
            );
        }
    }
    Ok(())
}

pub fn without_the_fast_path_the_table_still_holds(stage: &Stage) -> Result<()> {
    stage.cluster.install(&json!({"settings": {"datapath": {"fastPath": false}}}))?;
    stage.cluster.wait_until_ready()?;
    for address in [stage.ip("near"), stage.ip("far"), PEER] {
        ensure!(
            forwarded_for(stage, (address, PORT))? > 0,
            "traffic to {address} skipped the stack"
        );
    }
    table::holds(stage)
}
