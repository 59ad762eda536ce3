//! Which connections cross the kernel's network stack, and which skip it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use podlane_tests::{
    Connection, Context, Echo, Family, KubeProxy, PEER, Protocol, Result, connects, ensure,
    eventually, forwarded, ipv4, settles, transfer,
};
use serde_json::json;

use crate::objects::{PORT, Service, both_protocols, pod};
use crate::table::{self, service_of};
use crate::testbed::{NODES, Testbed};

/// How many packets node1's stack forwards while `client` uses a target. UDP is left out for a
/// Service, since kube-proxy keeps that where it runs.
pub fn forwarded_for(testbed: &Testbed, target: (IpAddr, u16)) -> Result<u64> {
    let before = forwarded(testbed.netns("node1"))?;
    transfer(testbed.netns("client"), target, 100_000)?;
    if ["near", "far"].iter().all(|backend| service_of(backend).cluster_ip() != target) {
        Connection::once(testbed.netns("client"), Protocol::Udp, target)?;
    }
    Ok(forwarded(testbed.netns("node1"))? - before)
}

pub fn pods_snat_and_cluster_ips_skip_netfilter(testbed: &Testbed) -> Result<()> {
    let plain = [testbed.ip("near"), testbed.ip("far"), PEER].map(|address| (address, PORT));
    let services = ["near", "far"].map(|backend| service_of(backend).cluster_ip());
    for target in plain.into_iter().chain(services) {
        // Connections that the table has closed may still add a packet.
        eventually("traffic that skips the stack", || {
            let count = forwarded_for(testbed, target)?;
            let warnings = &testbed.lab.podlane("node1", &["status"])?["warnings"];
            ensure!(count == 0, "the stack forwarded {count} packets for {target:?}: {warnings}");
            Ok(())
        })?;
    }
    Ok(())
}

pub fn an_outside_clients_tcp_skips_netfilter(testbed: &Testbed) -> Result<()> {
    for service in ["near", "far"].map(service_of) {
        eventually("traffic that skips the stack", || {
            let before = forwarded(testbed.netns("node1"))?;
            transfer(testbed.netns("peer"), (testbed.ip("node1"), service.node_port()), 100_000)?;
            let count = forwarded(testbed.netns("node1"))? - before;
            ensure!(count == 0, "the stack forwarded {count} packets for {}", service.name);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_rule_inside_the_chain_of_a_node_port_binds_outside_clients(
    testbed: &Testbed,
) -> Result<()> {
    let target = (testbed.ip("node1"), service_of("far").node_port());
    let script = if testbed.kube_proxy == KubeProxy::Nftables {
        "chain=$(nft list map ip kube-proxy service-nodeports | sed -n 's/.*tcp . PORT [^:]*: goto \\([^ ,]*\\).*/\\1/p' | head -n 1)
        insert() { nft insert rule ip kube-proxy $chain drop; }
        delete() { nft delete rule ip kube-proxy $chain handle $(nft -a list chain ip kube-proxy $chain | sed -n 's/.*drop # handle //p'); }"
    } else {
        "insert() { iptables -w -t nat -I KUBE-NODEPORTS -p tcp --dport PORT -j RETURN; }
        delete() { iptables -w -t nat -D KUBE-NODEPORTS -p tcp --dport PORT -j RETURN; }"
    };
    let script = script.replace(" PORT ", &format!(" {} ", target.1));
    let [insert, delete] = ["insert", "delete"].map(|verb| format!("{script}\n{verb}"));
    await_binding(testbed, [&insert, &delete], || connects(testbed.netns("peer"), target))
}

pub fn an_annotation_sends_a_pod_through_the_stack(testbed: &Testbed) -> Result<()> {
    let target = service_of("far").cluster_ip();
    testbed.cluster.run("annotate pod client podlane.io/fast-path=false")?;
    let outcome = eventually("traffic that crosses the stack", || {
        ensure!(forwarded_for(testbed, target)? > 20 && forwarded_for(testbed, (PEER, PORT))? > 20);
        Ok(())
    });
    testbed.cluster.run("annotate pod client podlane.io/fast-path-")?;
    outcome.and_then(|()| pods_snat_and_cluster_ips_skip_netfilter(testbed))
}

pub fn a_rule_inside_kube_proxys_own_chain_binds_pods(testbed: &Testbed) -> Result<()> {
    let (insert, delete) = if testbed.kube_proxy == KubeProxy::Nftables {
        let chain = "ip kube-proxy filter-forward";
        let handle = format!("$(nft -a list chain {chain} | sed -n 's/.*{PEER}.*# handle //p')");
        (
            format!("nft insert rule {chain} ip daddr {PEER} drop"),
            format!("nft delete rule {chain} handle {handle}"),
        )
    } else {
        ["-I", "-D"].map(|verb| format!("iptables -w {verb} KUBE-FORWARD -d {PEER} -j DROP")).into()
    };
    await_binding(testbed, [&insert, &delete], || {
        let connection = Connection::open(testbed.netns("client"), Protocol::Udp, (PEER, PORT))?;
        connection.socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        Ok(connection.round_trip().is_ok())
    })
}

pub fn a_rule_inside_the_chain_of_one_service_binds_pods(testbed: &Testbed) -> Result<()> {
    let target = service_of("far").cluster_ip();
    let script = if testbed.kube_proxy == KubeProxy::Nftables {
        "chain=$(nft list map ip kube-proxy service-ips | sed -n 's/.*FRONTEND . tcp [^:]*: goto \\([^ ,]*\\).*/\\1/p' | head -n 1)
        insert() { nft insert rule ip kube-proxy $chain drop; }
        delete() { nft delete rule ip kube-proxy $chain handle $(nft -a list chain ip kube-proxy $chain | sed -n 's/.*drop # handle //p'); }"
    } else {
        "chain=$(iptables -w -t nat -S KUBE-SERVICES | sed -n 's#.*-d FRONTEND/32 -p tcp.*-j ##p' | head -n 1)
        insert() { iptables -w -t nat -I $chain -j RETURN; }
        delete() { iptables -w -t nat -D $chain -j RETURN; }"
    };
    let script = script.replace("FRONTEND", &target.0.to_string());
    let is_reached = || connects(testbed.netns("client"), target);
    let [insert, delete] = ["insert", "delete"].map(|verb| format!("{script}\n{verb}"));
    await_binding(testbed, [&insert, &delete], is_reached)
}

/// Inserts a rule on node1, waits until it keeps the client from its server, and deletes it again.
fn await_binding(
    testbed: &Testbed,
    [insert, delete]: [&str; 2],
    is_reached: impl Fn() -> Result<bool>,
) -> Result<()> {
    // kube-proxy would delete the rule at its next pass.
    let kube_proxy = testbed.lab.service("node1", "kube-proxy")?;
    kube_proxy.signal("STOP")?;
    let outcome = testbed.lab.sh("node1", insert).and_then(|_| {
        settles("the rule to bind", || {
            ensure!(!is_reached()?, "it does not");
            Ok(())
        })
    });
    let outcome = outcome.and(testbed.lab.sh("node1", delete));
    kube_proxy.signal("CONT")?;
    outcome.and_then(|_| pods_snat_and_cluster_ips_skip_netfilter(testbed))
}

/// This is the case of Kubernetes' conformance test of host ports. kubelet's own firewall rule drops
/// such a packet unless conntrack has translated it.
pub fn the_node_reaches_a_loopback_host_port_from_its_own_address(testbed: &Testbed) -> Result<()> {
    let port = json!({"hostIP": "127.0.0.1", "hostPort": 9100, "containerPort": PORT});
    testbed.cluster.apply(&[pod("on-loopback", "node1", &both_protocols(&port))])?;
    testbed.wait_for_pods(&["on-loopback"])?;
    let _echo = Echo::start(&testbed.lab.netns("on-loopback")?, PORT)?;
    for source in [testbed.ip("node1"), Family::V4.loopback()] {
        for protocol in Protocol::BOTH {
            let (from, to) = (SocketAddr::new(source, 0), (Family::V4.loopback(), 9100));
            let connection = Connection::open_from(testbed.netns("node1"), from, protocol, to)?;
            ensure!(connection.round_trip()?.source.ip() == testbed.ip("node1"));
        }
    }
    testbed.cluster.run("delete pod on-loopback")?;
    eventually("the rule to go with the pod", || {
        testbed.lab.sh("node1", "! nft list table ip podlane | grep -q 9100")
    })?;
    Ok(())
}

pub fn one_source_port_reaches_a_backend_directly_and_through_a_service(
    testbed: &Testbed,
) -> Result<()> {
    let mut ports = 20_000..;
    for backend in ["near", "far"] {
        let (direct, service) = ((testbed.ip(backend), PORT), service_of(backend).cluster_ip());
        for (targets, protocol) in [[direct, service], [service, direct]]
            .into_iter()
            .flat_map(|order| Protocol::BOTH.map(|protocol| (order, protocol)))
        {
            let source = SocketAddr::new(testbed.ip("client"), ports.next().unwrap_or_default());
            let open = |target| {
                let connection =
                    Connection::open_from(testbed.netns("client"), source, protocol, target)?;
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

/// A service mesh gives kubelet's probes such a source address.
pub fn a_probe_from_an_address_that_is_not_local_is_answered(testbed: &Testbed) -> Result<()> {
    let (target, source) = ((testbed.ip("near"), PORT + 2), ipv4(169, 254, 7, 127));
    let _echo = Echo::named("near", testbed.netns("near"), target)?;
    let rule = format!(
        "--destination {} --protocol tcp --dport {} --jump SNAT --to-source {source}",
        target.0, target.1
    );
    testbed.lab.sh("node1", &format!("iptables --table nat --insert POSTROUTING {rule}"))?;
    let reply = Connection::once(testbed.netns("node1"), Protocol::Tcp, target);
    testbed.lab.sh("node1", &format!("iptables --table nat --delete POSTROUTING {rule}"))?;
    let reply = reply?;
    ensure!(reply.source.ip() == source, "{reply:?}");
    Ok(())
}

/// The cache takes one port of its Service, and gives it back with its rules.
pub fn node_local_dns_serves_its_cluster_ip(testbed: &Testbed) -> Result<()> {
    let service = Service::new("dns", 60, &["far"]);
    let (address, port) = service.cluster_ip();
    testbed.apply(&[service])?;
    let link = format!(
        "ip link add nodelocaldns type bridge; ip address add {address}/32 dev nodelocaldns"
    );
    let rules = |verb: &str, protocol: &str| {
        let script = format!(
            "iptables -t raw {verb} PREROUTING -d {address} -p {protocol} --dport {port} -j NOTRACK
            iptables -t raw {verb} OUTPUT -d {address} -p {protocol} --dport {port} -j NOTRACK
            iptables -t raw {verb} OUTPUT -s {address} -p {protocol} --sport {port} -j NOTRACK"
        );
        testbed.lab.sh("node1", &script)
    };
    let expect = |client, protocol, server| {
        eventually("the nearest server to answer", || {
            let reply = Connection::once(testbed.netns(client), protocol, (address, port))?;
            ensure!(reply.server == server, "{client} got {reply:?} by {protocol:?}");
            Ok(())
        })
    };
    testbed.lab.sh("node1", &link).and(rules("-A", "tcp")).and(rules("-A", "udp"))?;
    let _cache = Echo::named("cache", testbed.netns("node1"), (address, port))?;
    for (client, server) in [("client", "cache"), ("node1", "cache"), ("far", "far")] {
        Protocol::BOTH.into_iter().try_for_each(|protocol| expect(client, protocol, server))?;
    }
    pods_snat_and_cluster_ips_skip_netfilter(testbed).context("beside the cache's rules")?;
    rules("-D", "tcp")?;
    expect("client", Protocol::Tcp, "far")?;
    expect("client", Protocol::Udp, "cache")
}

pub fn services_need_no_rule_and_no_conntrack_entry(testbed: &Testbed) -> Result<()> {
    for node in NODES {
        let rules =
            testbed.lab.sh(node, "nft list ruleset | sed '/^table .* podlane/,/^}/d' | grep chain || true; iptables-legacy-save")?;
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
            let source = SocketAddr::new(testbed.ip("client"), port);
            let connection = Connection::open_from(
                testbed.netns("client"),
                source,
                protocol,
                service_of(backend).cluster_ip(),
            )?;
            connection.round_trip()?;
            let entries = testbed.lab.sh("node1", "cat /proc/net/nf_conntrack")?;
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

pub fn without_the_fast_path_the_table_still_holds(testbed: &Testbed) -> Result<()> {
    testbed.cluster.install(&json!({"settings": {"datapath": {"fastPath": false}}}))?;
    testbed.cluster.wait_until_ready()?;
    for address in [testbed.ip("near"), testbed.ip("far"), testbed.ip("peer")] {
        ensure!(
            forwarded_for(testbed, (address, PORT))? > 0,
            "traffic to {address} skipped the stack"
        );
    }
    table::check_again(testbed)
}
