//! What only a node of a cluster shows: Services, kubelet's limit, and the complete set of metrics.

use aya::maps::{HashMap, MapData};
use podlane_tests::{KubeProxy, Pins, PodSpec, Result, Spec, TestLab, ensure, eventually};
use serde_json::{Value, json};

use crate::facts::Facts;
use crate::json::{add_output, await_status};
use crate::{PINS, metrics, socket};

/// A Service with one endpoint on node1, and a Service with none.
fn services() -> [Value; 3] {
    let service = |name: &str, spec: Value| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
    let web = json!({
        "type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}],
        "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["10.100.0.0/24"],
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "web", "labels": {"kubernetes.io/service-name": "web"}},
        "ports": [{"name": "", "port": 80}],
        "endpoints": [{"addresses": ["10.0.9.9"], "nodeName": "node1"}],
    });
    let empty = json!({"type": "NodePort", "ports": [{"port": 81, "nodePort": 30081}]});
    [slice, service("empty", empty), service("web", web)]
}

fn observe_services(lab: &TestLab) -> Result<Facts> {
    let cluster = lab.cluster()?;
    cluster.apply(&services())?;
    let balancer = r#"{"status":{"loadBalancer":{"ingress":[{"ip":"198.51.100.1"}]}}}"#;
    cluster.run(&format!("patch service web --subresource=status --patch={balancer}"))?;
    eventually("the load balancer's frontend", || {
        let listing = lab.podlane("node1", &["services"])?.to_string();
        ensure!(listing.contains("10.100.0.0/24") && listing.contains("10.0.9.9"), "{listing}");
        Ok(())
    })?;

    let mut facts = Facts::default();
    add_output(&mut facts, lab, "services")?;
    let report = socket::ask(lab, &json!({"version": 1, "command": "report"}), None)?;
    facts.add_json("report.ok.services", &report["ok"]["services"]);
    let frontends: HashMap<MapData, [u8; 8], [u8; 32]> =
        Pins(lab.path("node1", PINS)?).map("frontends")?;
    for (key, value) in frontends.iter().flatten() {
        let kind = match u16::from_ne_bytes([key[4], key[5]]) {
            443 => "a ClusterIP",
            81 => "a ClusterIP without endpoints",
            30080 => "a NodePort with the policy Local",
            30081 => "a NodePort without endpoints",
            _ => continue,
        };
        let flags = u32::from_ne_bytes(value[28..].try_into()?);
        facts.add(&format!("frontends flags of {kind}"), flags);
    }
    Ok(facts)
}

#[test]
fn a_node_of_a_cluster_keeps_its_service_listing_and_its_metrics() -> Result<()> {
    let spec = Spec::workers(1).settings("{services: {mode: ebpf}, policy: {mode: audit}}");
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None))?;
    let mut facts = observe_services(&lab)?;

    // The two metrics that are labelled by reason have no series until there is a reason.
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": "all"}, "spec": {"podSelector": {}},
    });
    lab.cluster()?.apply(&[policy])?;
    await_status(&lab, "/warnings", "NetworkPolicyNotEnforced")?;
    let publishing = |name| PodSpec::from(name).host_port("tcp", 8080, 80);
    lab.add_pod("node1", publishing("first"))?;
    assert!(lab.add_pod("node1", publishing("second")).is_err());

    let status = await_status(&lab, "/warnings", "MaxPodsMismatch")?;
    for pointer in ["/kubelet_max_pods", "/service_ranges", "/datapath/services"] {
        let path = format!("status{}", pointer.replace('/', "."));
        facts.add_json(&path, status.pointer(pointer).unwrap_or_default());
    }
    let outcomes = [facts.check("cluster.txt"), metrics::observe(&lab)?.check("metrics.txt")];
    outcomes.into_iter().collect()
}
