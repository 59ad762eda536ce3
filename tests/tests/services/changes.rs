//! Services while their endpoints, or whoever implements them, change.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use podlane_tests::{
    Connection, Context, KubeProxy, Protocol, Result, ensure, eventually, http_get,
};
use serde_json::json;

use crate::conntrack;
use crate::objects::{PORT, Service, both_protocols, deployment};
use crate::table::{self, service_of};
use crate::testbed::{NODES, Testbed};

/// Returns the backends that answer 32 new connections from the pod `client`.
fn servers(testbed: &Testbed, protocol: Protocol, target: (IpAddr, u16)) -> Result<Vec<String>> {
    let replies =
        (0..32).map(|_| Ok(Connection::once(testbed.netns("client"), protocol, target)?.server));
    Ok(Vec::from_iter(replies.collect::<Result<BTreeSet<_>>>()?))
}

pub fn a_client_with_affinity_keeps_its_backend_until_that_goes(testbed: &Testbed) -> Result<()> {
    let sticky =
        |backends: &[_]| Service::new("sticky", 70, backends).spec("sessionAffinity", "ClientIP");
    let (backends, target) = (["first", "near", "far"], sticky(&[]).cluster_ip());
    let sole_server = |protocol| {
        let servers = servers(testbed, protocol, target)?;
        ensure!(servers.len() == 1, "{protocol:?} went to {servers:?}");
        Ok(servers.concat())
    };
    testbed.apply(&[sticky(&backends)])?;
    sole_server(Protocol::Udp)?;
    let before = sole_server(Protocol::Tcp)?;
    let others: Vec<_> = backends.into_iter().filter(|&name| name != before).collect();
    testbed.apply(&[sticky(&others)])?;
    let after = sole_server(Protocol::Tcp)?;
    ensure!(after != before, "the client stays on {before}, which has gone");
    Ok(())
}

pub fn tcp_stays_on_a_removed_backend_and_udp_moves(testbed: &Testbed) -> Result<()> {
    let moving = |backend| Service::new("moving", 71, &[backend]);
    testbed.apply(&[moving("near")])?;
    let mut connections = Vec::new();
    for (client, target) in [
        ("client", moving("near").cluster_ip()),
        ("node1", moving("near").cluster_ip()),
        ("peer", (testbed.ip("node1"), moving("near").node_port())),
    ] {
        for (protocol, afterwards) in [(Protocol::Tcp, "near"), (Protocol::Udp, "far")] {
            let connection = Connection::open(testbed.netns(client), protocol, target)?;
            ensure!(connection.round_trip()?.server == "near");
            connections.push((
                format!("{protocol:?} from {client} to be on {afterwards}"),
                connection,
                afterwards,
            ));
        }
    }
    testbed.apply(&[moving("far")])?;
    for (case, connection, afterwards) in connections {
        eventually(&case, || {
            ensure!(connection.round_trip()?.server == afterwards);
            Ok(())
        })?;
    }
    ensure!(servers(testbed, Protocol::Tcp, moving("far").cluster_ip())? == ["far"]);
    Ok(())
}

pub fn udp_stays_on_a_terminating_backend_that_still_serves(testbed: &Testbed) -> Result<()> {
    let service = |backend| Service::new("draining", 75, &[backend]);
    let target = service("near").cluster_ip();
    testbed.apply(&[service("near")])?;
    let flow = Connection::open(testbed.netns("client"), Protocol::Udp, target)?;
    ensure!(flow.round_trip()?.server == "near");
    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    testbed.apply(&[service("far").endpoint("near", &draining)])?;
    ensure!(servers(testbed, Protocol::Udp, target)? == ["far"]);
    ensure!(flow.round_trip()?.server == "near", "the flow left a backend that still serves");
    Ok(())
}

/// The maps go stale while the agent is away, so the programs must stop using them.
pub fn kube_proxy_takes_over_while_the_agent_is_frozen(testbed: &Testbed) -> Result<()> {
    let service = |backend| Service::new("unattended", 76, &[backend]);
    let target = service("near").cluster_ip();
    testbed.apply(&[service("near")])?;
    let open = Connection::open(testbed.netns("client"), Protocol::Tcp, target)?;
    testbed.cluster.signal_agent("node1", "SIGSTOP")?;
    let outcome = testbed.apply(&[service("far")]).and_then(|()| {
        eventually("new connections to follow the change", || {
            ensure!(servers(testbed, Protocol::Tcp, target)? == ["far"]);
            Ok(())
        })
    });
    testbed.cluster.signal_agent("node1", "SIGCONT")?;
    outcome.and_then(|()| open.round_trip()).map(drop)
}

pub fn a_huge_service_that_keeps_changing_does_not_fill_the_maps(testbed: &Testbed) -> Result<()> {
    let huge = Service::new("huge", 77, &[]);
    let slice = |number: u32, first: u32| {
        let addresses = (first..1000)
            .map(|index| std::net::Ipv4Addr::from_bits(0x0a01_0001 + number * 1000 + index));
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": format!("huge-{number}"), "labels": {"kubernetes.io/service-name": "huge"}},
            "addressType": "IPv4",
            "ports": both_protocols(&json!({"port": PORT})),
            "endpoints": addresses.map(|address| json!({"addresses": [address]})).collect::<Vec<_>>(),
        })
    };
    testbed.apply(&[huge])?;
    for first in 0..4 {
        testbed.cluster.apply(&(0..10).map(|number| slice(number, first)).collect::<Vec<_>>())?;
    }
    testbed.wait_for_services()?;
    eventually("the last change to be in the maps", || {
        let listing = testbed.lab.podlane("node1", &["services"])?.to_string();
        ensure!(listing.contains("10.1.35.44") && !listing.contains("10.1.35.43"));
        Ok(())
    })?;
    ensure!(!testbed.cluster.agent_log("node1").contains("ServiceMapsFull"));
    testbed
        .cluster
        .run("delete endpointslices --selector kubernetes.io/service-name=huge")
        .map(drop)
}

pub fn load_balancers_health_checks_follow_the_local_endpoints(testbed: &Testbed) -> Result<()> {
    let expect = |node, port, status, fact: &str| {
        eventually("a health check's answer", || {
            let (found, body) =
                http_get(testbed.netns("peer"), (testbed.ip(node), port), "/healthz")?;
            let body = body.replace(char::is_whitespace, "");
            ensure!(found == status && body.contains(fact), "{node}:{port} answers {found} {body}");
            Ok(())
        })
    };
    for (backend, with, without) in [("near", "node1", "node2"), ("far", "node2", "node1")] {
        let service = Service::new("checked", 72, &[backend]).local();
        let port = service.health_check_port();
        testbed.apply(&[service])?;
        expect(with, port, 200, r#""localEndpoints":1"#)?;
        expect(without, port, 503, r#""localEndpoints":0"#)?;
        for field in [r#""lastUpdated":"20"#, r#""currentTime":"20"#, r#""nodeEligible":true"#] {
            expect(with, 10256, 200, field)?;
        }
    }
    Ok(())
}

/// It ends the node, so nothing can follow it.
pub fn a_node_that_is_being_deleted_asks_for_no_traffic(testbed: &Testbed) -> Result<()> {
    let finalizer = r#"{"metadata":{"finalizers":["example.com/keep"]}}"#;
    testbed.cluster.run(&format!("patch node node2 --type=merge --patch {finalizer}"))?;
    testbed.cluster.run("delete node node2 --wait=false")?;
    eventually("the node's health check to fail", || {
        let (status, body) =
            http_get(testbed.netns("peer"), (testbed.ip("node2"), 10256), "/healthz")?;
        ensure!(status == 503, "it answers {status} {body}");
        Ok(())
    })
}

pub fn a_graceful_rollout_of_the_backends_fails_no_request(testbed: &Testbed) -> Result<()> {
    let service = Service::new("rolled", 73, &[]).spec("selector", json!({"app": "rolled"}));
    let (target, node_port) = (service.cluster_ip(), (testbed.ip("node2"), service.node_port()));
    let service = service
        .spec("ports", json!([{"port": target.1, "nodePort": node_port.1, "targetPort": 80}]));
    testbed.cluster.apply(&[deployment("rolled", 2)])?;
    testbed.cluster.run("rollout status deployment/rolled --timeout=240s")?;
    testbed.apply(&[service])?;

    let is_done = AtomicBool::new(false);
    let load = |client, target| {
        let mut answerers = BTreeSet::new();
        while !is_done.load(Ordering::Relaxed) {
            let (status, pod) = http_get(testbed.netns(client), target, "/").context(client)?;
            ensure!(status == 200, "{client} got {status}");
            answerers.insert(pod);
            thread::sleep(Duration::from_millis(40));
        }
        ensure!(answerers.len() == 4, "{client} was served by {answerers:?}");
        Ok(())
    };
    let roll = || {
        let old = testbed.cluster.run("get pods --selector app=rolled --output name")?;
        testbed.cluster.run("rollout restart deployment/rolled")?;
        testbed.cluster.run("rollout status deployment/rolled --timeout=240s")?;
        testbed.cluster.run(&format!("wait --for=delete --timeout=240s {old}"))
    };
    thread::scope(|scope| {
        let loads =
            [scope.spawn(|| load("client", target)), scope.spawn(|| load("peer", node_port))];
        let rolled = roll();
        is_done.store(true, Ordering::Relaxed);
        rolled?;
        loads.into_iter().try_for_each(|load| load.join().expect("the load does not panic"))
    })
}

pub fn services_are_listed(testbed: &Testbed) -> Result<()> {
    let listing = testbed.lab.podlane("node1", &["services"])?;
    let frontend = service_of("far").cluster_ip().0.to_string();
    let mut rows = listing.as_array().into_iter().flatten().map(ToString::to_string);
    let row = rows
        .find(|row| row.contains(&format!("{frontend}:")) || row.contains(&format!("{frontend}\"")))
        .with_context(|| format!("no {frontend} in {listing}"))?;
    ensure!(row.contains(&testbed.ip("far").to_string()), "{row}");
    Ok(())
}

/// Follows the steps for switching in docs/services.md.
pub fn services_move_to_kube_proxy_and_back(testbed: &Testbed) -> Result<()> {
    let switch_to = |mode: &str| {
        testbed.cluster.install(&json!({"settings": {"services": {"mode": mode}}}))?;
        testbed.cluster.wait_until_ready()
    };
    for node in NODES {
        testbed.cluster.start_kube_proxy(node, KubeProxy::Nftables)?;
    }
    for node in NODES {
        eventually("kube-proxy's rules", || {
            testbed.lab.sh(node, "nft list table ip kube-proxy | grep -q far-cluster")
        })?;
    }
    testbed.relabel_zones()?;
    testbed.wait_for_warning("kube-proxy")?;
    table::check_again(testbed).context("with both")?;
    switch_to("kube-proxy")?;
    table::check_again(testbed).context("after the switch to kube-proxy")?;
    let left = testbed.lab.podlane("node1", &["services"])?;
    ensure!(left == json!([]), "podlane still translates {left}");
    load_balancers_health_checks_follow_the_local_endpoints(testbed)?;

    switch_to("ebpf")?;
    for node in NODES {
        conntrack::remove_kube_proxy(&testbed.lab, node)?;
    }
    table::check_again(testbed).context("after the switch back")?;
    load_balancers_health_checks_follow_the_local_endpoints(testbed)
}
