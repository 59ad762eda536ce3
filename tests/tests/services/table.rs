//! The table of scenarios: for each client and target, the backends that answer and the source
//! address that they see.

use podlane_tests::{Family, INTERNET, KubeProxy, Result};
use serde_json::json;

use crate::objects::Via::{Balancer, ClusterIp, ExternalIp, NodePort};
use crate::objects::{PORT, Service, Via, both_protocols};
use crate::probe::Scenario;
use crate::testbed::{PODS, Testbed};

const CLIENTS: [&str; 4] = ["client", "first", "node1", "peer"];
/// A pod on this node and one on another, a client, a hostNetwork pod on each node, and a host outside the VPC.
const BACKENDS: [&str; 6] = ["near", "far", "client", "node1", "node2", "internet"];
const FRONTENDS: [Via; 5] = [ClusterIp, NodePort("node1"), NodePort("node2"), ExternalIp, Balancer];
/// One of two backends is missed once in 2^31 tries.
const SAMPLES: usize = 32;

const BOTH: &str = "far saw client, near saw client";
const NEAR: &str = "near saw client";
const FAR: &str = "far saw client";

type Case = (&'static str, Via, &'static str);

pub fn create_services(testbed: &Testbed) -> Result<()> {
    let features = features().into_iter().map(|(service, _)| service);
    let matrix = matrix().map(|(service, ..)| service);
    testbed.apply(&matrix.chain(features).chain(ignored_services()).collect::<Vec<_>>())
}

pub fn scenarios(testbed: &Testbed) -> Vec<Scenario> {
    testbed.families.iter().flat_map(|&family| scenarios_in(testbed, family)).collect()
}

fn scenarios_in(testbed: &Testbed, family: Family) -> Vec<Scenario> {
    let mut scenarios = without_services(testbed, family);
    let mut add = |service: &Service, client, via, samples, expected| {
        let (label, target) =
            (format!("{} by {via:?}", service.name), testbed.address(family, service, via));
        scenarios.push(Scenario { label, client, target, samples, expected });
    };
    for (service, backend, is_local) in matrix() {
        for (client, via) in
            CLIENTS.into_iter().flat_map(|client| FRONTENDS.map(|via| (client, via)))
        {
            if (client, via) != ("peer", ClusterIp) {
                add(
                    &service,
                    client,
                    via,
                    1,
                    outcome(testbed, family, (client, via), is_local, backend),
                );
            }
        }
    }
    for (service, cases) in features() {
        for (client, via, expected) in cases {
            add(&service, client, via, SAMPLES, expected.into());
        }
    }
    scenarios
}

/// A Service for each backend and each external traffic policy.
fn matrix() -> impl Iterator<Item = (Service, &'static str, bool)> {
    (1..).zip(BACKENDS).flat_map(|(number, backend)| {
        let service =
            |policy, number| Service::new(&format!("{backend}-{policy}"), number, &[backend]);
        [
            (service("cluster", number), backend, false),
            (service("local", number + 10).local(), backend, true),
        ]
    })
}

/// kube-proxy's rules for a Service with one backend.
fn outcome(
    testbed: &Testbed,
    family: Family,
    (client, via): (&str, Via),
    is_local: bool,
    backend: &str,
) -> String {
    let entry = if let NodePort(node) = via { node } else { "node1" };
    let is_on_entry = |host| testbed.hosts[host].node == Some(entry);
    // The lab tells kube-proxy how to recognise pods in nftables mode only. podlane always knows.
    let knows_pods = testbed.kube_proxy != KubeProxy::Iptables;
    let is_internal = via == ClusterIp || client == entry || (knows_pods && is_on_entry(client));
    if is_local && !is_internal && !is_on_entry(backend) {
        return "dropped".into();
    }
    let has_snat = family == Family::V4 && backend == "internet";
    let is_masqueraded = (via != ClusterIp && !is_local) || backend == client || has_snat;
    // A connection to the node's own address is never masqueraded.
    format!("{backend} saw {}", if is_masqueraded && backend != entry { entry } else { client })
}

/// Plain addresses, host ports, and addresses that a Service names but does not take over.
fn without_services(testbed: &Testbed, family: Family) -> Vec<Scenario> {
    let ip = |host| testbed.ip_in(host, family);
    let mut scenarios = Vec::new();
    for client in CLIENTS {
        let mut add = |label: &str, target, server: &str, seen: &str| {
            let (label, expected) = (format!("{server}'s {label}"), format!("{server} saw {seen}"));
            scenarios.push(Scenario { label, client, target, samples: 1, expected });
        };
        for server in ["first", "near", "far", "node1", "node2"] {
            add("address", (ip(server), PORT), server, client);
        }
        for (server, node, host_port, _) in PODS {
            add(
                "host port",
                (ip(node), host_port),
                server,
                if server == client { node } else { client },
            );
        }
        if client != "peer" {
            let seen = family.pick("node1", client);
            add("address", (ip("peer"), PORT), "peer", seen);
            add("address, which ignored Services name", (ip("internet"), PORT), "internet", seen);
        }
    }
    scenarios
}

/// Returns the Services that a proxy must ignore. Each would otherwise redirect the internet host's
/// address to a pod.
fn ignored_services() -> [Service; 3] {
    let service = |name, number| {
        Service::new(name, number, &["near"]).spec("ports", both_protocols(&json!({"port": PORT})))
    };
    let labelled = |name, number, key: &str| {
        let label =
            json!({"metadata": {"labels": {format!("service.kubernetes.io/{key}"): "other"}}});
        service(name, number).with(&label).spec("externalIPs", json!([INTERNET]))
    };
    let status =
        json!({"status": {"loadBalancer": {"ingress": [{"ip": INTERNET, "ipMode": "Proxy"}]}}});
    [
        labelled("of-another-proxy", 20, "service-proxy-name"),
        labelled("labelled-headless", 22, "headless"),
        service("behind-a-proxy", 21).with(&status).spec("externalIPs", json!([])),
    ]
}

fn features() -> Vec<(Service, Vec<Case>)> {
    [readiness(), policies(), topology()].concat()
}

#[rustfmt::skip]
fn readiness() -> Vec<(Service, Vec<Case>)> {
    let unready = json!({"conditions": {"ready": false, "serving": false}});
    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    let mut closed = Service::new("closed-port", 36, &["far"]);
    closed.target_port = 1;
    vec![
        (Service::new("two-ready", 30, &["near", "far"]), vec![
            ("client", ClusterIp, BOTH),
            ("node1", ClusterIp, "far saw node1, near saw node1"),
            ("peer", NodePort("node2"), "far saw node2, near saw node2"),
        ]),
        (Service::new("one-unready", 31, &["far"]).endpoint("near", &unready), vec![("client", ClusterIp, FAR)]),
        (Service::new("one-draining", 32, &["far"]).endpoint("near", &draining).local(), vec![
            ("client", ClusterIp, FAR),
            ("peer", NodePort("node1"), "near saw peer"),
        ]),
        (Service::new("all-draining", 33, &[]).endpoint("near", &draining).endpoint("far", &draining), vec![
            ("client", ClusterIp, BOTH),
        ]),
        (Service::new("all-unready", 34, &[]).endpoint("near", &unready), vec![("client", ClusterIp, "refused")]),
        (Service::new("empty", 35, &[]), vec![
            ("client", ClusterIp, "refused"),
            ("node1", ClusterIp, "refused"),
            ("client", ExternalIp, "refused"),
            ("peer", NodePort("node1"), "refused"),
            ("peer", ExternalIp, "refused"),
            ("peer", Balancer, "refused"),
        ]),
        // Over UDP, the backend's ICMP error has to find its way back.
        (closed, vec![
            ("client", ClusterIp, "refused"),
            ("node1", ClusterIp, "refused"),
            ("peer", NodePort("node1"), "refused"),
        ]),
    ]
}

#[rustfmt::skip]
fn policies() -> Vec<(Service, Vec<Case>)> {
    let internal = |service: Service| service.spec("internalTrafficPolicy", "Local");
    let allowing = |name, number, range: &str| Service::new(name, number, &["near"]).spec("loadBalancerSourceRanges", json!([range]));
    vec![
        (internal(Service::new("internal-local", 40, &["near", "far"])), vec![
            ("client", ClusterIp, NEAR),
            ("node2", ClusterIp, "far saw node2"),
            ("peer", NodePort("node1"), "far saw node1, near saw node1"),
            ("client", ExternalIp, "far saw node1, near saw node1"),
        ]),
        (internal(Service::new("internal-elsewhere", 41, &["far"])), vec![
            ("client", ClusterIp, "dropped"),
            ("peer", NodePort("node1"), "far saw node1"),
        ]),
        (Service::new("external-local", 42, &["near", "far"]).local(), vec![
            ("client", ClusterIp, BOTH),
            ("peer", Balancer, "near saw peer"),
            ("peer", NodePort("node2"), "far saw peer"),
        ]),
        (allowing("for-the-peer", 43, " 10.100.0.0/24"), vec![
            ("peer", Balancer, "near saw node1"),
            ("client", Balancer, "dropped"),
            ("client", ClusterIp, NEAR),
        ]),
        (allowing("for-the-vpc", 44, "10.0.0.0/16"), vec![
            ("peer", Balancer, "dropped"),
            ("client", Balancer, "near saw node1"),
            ("node1", Balancer, "near saw node1"),
            ("peer", NodePort("node1"), "near saw node1"),
            ("peer", ExternalIp, "near saw node1"),
        ]),
    ]
}

/// node1 is in the zone a, and node2 in b.
#[rustfmt::skip]
fn topology() -> Vec<(Service, Vec<Case>)> {
    let zone = |letter| json!({"hints": {"forZones": [{"name": format!("us-west-2{letter}")}]}});
    let selected = |name, number| Service::new(name, number, &[]).selecting(json!({"backend": "true"}));
    let nearest = vec![("client", ClusterIp, NEAR), ("node2", ClusterIp, "far saw node2")];
    vec![
        // The two pods give one name to different ports.
        (selected("named-ports", 50), vec![("client", ClusterIp, BOTH)]),
        (selected("same-zone", 51).spec("trafficDistribution", "PreferClose"), nearest.clone()),
        (selected("same-node", 52).spec("trafficDistribution", "PreferSameNode"), nearest),
        (Service::new("hinted-across", 53, &[]).endpoint("near", &zone('b')).endpoint("far", &zone('a')), vec![
            ("client", ClusterIp, FAR),
            ("peer", NodePort("node1"), "far saw node1"),
        ]),
        (Service::new("partly-hinted", 54, &["far"]).endpoint("near", &zone('a')), vec![("client", ClusterIp, BOTH)]),
        (Service::new("hinted-away", 55, &[]).endpoint("near", &zone('b')).endpoint("far", &zone('c')), vec![
            ("client", ClusterIp, BOTH),
        ]),
    ]
}

/// The matrix's Service for one backend, with the policy `Cluster`.
pub fn service_of(backend: &str) -> Service {
    matrix().find(|(_, name, _)| *name == backend).expect("the matrix has this backend").0
}

/// Runs the whole table again.
pub fn check_again(testbed: &Testbed) -> Result<()> {
    testbed.wait_for_services()?;
    crate::probe::IdleConnections::default().open(testbed, &scenarios(testbed))
}
