//! Rules that must mean what the API says, and tenants that write too many.

use std::net::Ipv4Addr;

use podlane_tests::{Echo, INTERNET, Result, ensure};
use serde_json::{Value, json};

use super::rig::Rig;
use super::workload::{PORT, Workload};
use crate::kinds::{
    APPLICATION_POLICY, ENDPOINT_SLICE, NETWORK_POLICY, SERVICE, admin_denial, in_namespace,
    tcp_and_udp,
};
use crate::probe::{await_calls, check_calls, probes_of, while_probing};
use crate::site::labelled;

/// What the node itself opens, such as kubelet's probes, still passes.
pub fn a_denial_of_nodes_covers_the_pods_own_node(rig: &Rig) -> Result<()> {
    rig.namespaces(["fenced"])?;
    let _policy = rig.create(admin_denial("fenced", "fenced", "egress", &json!({"nodes": {}})))?;
    let fenced = rig.start("fenced/fenced", "node1", &json!({}))?;
    let free = rig.start("bystanders/free", "node1", &json!({}))?;
    let own_node = rig.lab.netns("node1")?;
    let _servers = [Echo::start(&own_node, PORT)?, Echo::start(&rig.lab.netns("node2")?, PORT)?];
    let mut calls = vec![fenced.calls(&free, true), (&own_node, (fenced.ip(), PORT), true)];
    for node in ["node1", "node2"] {
        let to = (rig.lab.ip(node)?, PORT);
        calls.extend([(&fenced.pod.netns, to, false), (&free.pod.netns, to, true)]);
    }
    check_calls(&calls)
}

/// A Service with one backend, and the EndpointSlice that its controller would make. Each port is a
/// name, the Service's number and the backend's.
pub fn service(name: &str, backend: &Workload<'_>, ports: &[(&str, u16, u16)]) -> [Value; 2] {
    let list = |number: fn(&(&str, u16, u16)) -> u16| -> Vec<_> {
        let both = |port: &(&str, u16, u16)| {
            ["TCP", "UDP"].map(|protocol| {
                let name = format!("{}-{}", protocol.to_lowercase(), port.0);
                json!({"name": name, "protocol": protocol, "port": number(port)})
            })
        };
        ports.iter().flat_map(both).collect()
    };
    let owner = json!({"kubernetes.io/service-name": name.split('/').next_back()});
    let endpoint = json!({"addresses": [backend.ip()], "nodeName": backend.pod.node, "conditions": {"ready": true}});
    let slice = json!({"metadata": {"labels": owner}, "addressType": "IPv4", "endpoints": [endpoint], "ports": list(|port| port.2)});
    [
        SERVICE.with_spec(name, &json!({"ports": list(|port| port.1)})),
        ENDPOINT_SLICE.object(name, &slice),
    ]
}

/// The client's node sees only the second node, and so does the backend's.
pub fn a_denial_of_egress_holds_when_a_node_port_leads_to_a_third_node(rig: &Rig) -> Result<()> {
    const NODE_PORT: u16 = 30_080;
    rig.namespaces(["relayed", "backends"])?;
    let _policy =
        rig.create(admin_denial("relayed", "relayed", "egress", &in_namespace("backends")))?;
    let backend = rig.start("backends/backend", "node3", &json!({}))?;
    let [mut service, slice] = service("backends/web", &backend, &[("web", 80, PORT)]);
    service["spec"]["type"] = "NodePort".into();
    for number in 0..2 {
        service["spec"]["ports"][number]["nodePort"] = NODE_PORT.into();
    }
    let _objects = [rig.create(service)?, rig.create(slice)?];
    let denied = rig.start("relayed/denied", "node1", &json!({}))?;
    let free = rig.start("bystanders/free", "node1", &json!({}))?;
    let to = (rig.lab.ip("node2")?, NODE_PORT);
    await_calls(&[(&denied.pod.netns, to, false), (&free.pod.netns, to, true)])
}

pub fn application_network_policy_is_enforced_beside_its_domain_names(rig: &Rig) -> Result<()> {
    rig.namespaces(["application"])?;
    let friends = json!([{"podSelector": labelled("role", "friend")}]);
    let spec = json!({
        "podSelector": labelled("role", "guarded"), "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": friends}],
        "egress": [{"to": friends}, {"to": [{"domainNames": ["*.example.org"]}]}],
    });
    let _policy = rig.create(APPLICATION_POLICY.with_spec("application/by-name", &spec))?;
    let _internet = Echo::named("internet", &rig.lab.netns("internet")?, (INTERNET, PORT))?;
    let friend = rig.start("application/friend", "node2", &json!({"role": "friend"}))?;
    let stranger = rig.start("application/stranger", "node2", &json!({}))?;
    let guarded = rig.start("application/guarded", "node1", &json!({"role": "guarded"}))?;
    check_calls(&[
        stranger.calls(&guarded, false),
        guarded.calls(&stranger, false),
        (&guarded.pod.netns, (INTERNET, PORT), false),
        (&stranger.pod.netns, (INTERNET, PORT), true),
    ])?;
    await_calls(&[friend.calls(&guarded, true), guarded.calls(&friend, true)])
}

/// One of many /24 ranges, no two of which are neighbours.
fn range(number: u32) -> String {
    format!("{}/24", Ipv4Addr::from_bits(Ipv4Addr::new(11, 0, 0, 0).to_bits() + (number << 9)))
}

fn egress_policy(name: &str, pods: &Value, to: &Value, ports: &Value) -> Value {
    let spec = json!({"podSelector": pods, "policyTypes": ["Egress"], "egress": [{"to": to, "ports": ports}]});
    NETWORK_POLICY.with_spec(name, &spec)
}

/// One rule with 4,000 ranges, five with 2,000 exceptions each, and then more than any budget holds.
fn greedy_policies() -> Vec<Value> {
    let block = |number| json!({"ipBlock": {"cidr": range(number)}});
    let all_but = |number| json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": [range(number)]}});
    let policy = |number: u16| {
        let first = 4000 * u32::from(number);
        let to: Value = match number {
            1..=5 => (first..first + 2000).map(all_but).collect(),
            _ => (first..first + 4000).map(block).collect(),
        };
        egress_policy(&format!("greedy/rule{number}"), &json!({}), &to, &tcp_and_udp([number + 1]))
    };
    (0..16).map(policy).collect()
}

pub fn a_namespace_over_its_budget_harms_no_other(rig: &Rig) -> Result<()> {
    rig.namespaces(["modest", "greedy"])?;
    let server = rig.start("bystanders/server", "node2", &json!({}))?;
    let (mut policies, mut modest) = (Vec::new(), Vec::new());
    for number in 0..20 {
        let (name, anywhere) =
            (format!("app{number}"), json!([{"ipBlock": {"cidr": "0.0.0.0/0"}}]));
        let ports = tcp_and_udp((1..5).map(|port| 100 * number + port).chain([PORT]));
        let (pods, labels) = (labelled("app", &name), json!({"app": name}));
        policies.push(rig.create(egress_policy(
            &format!("modest/{name}"),
            &pods,
            &anywhere,
            &ports,
        ))?);
        modest.push(rig.start(&format!("modest/{name}"), "node1", &labels)?);
    }
    let greedy = rig.start("greedy/greedy", "node1", &json!({}))?;
    let allowed: Vec<_> = modest.iter().map(|pod| pod.calls(&server, true)).collect();
    await_calls(&allowed)?;
    while_probing(&probes_of(&allowed), || {
        for policy in greedy_policies() {
            policies.push(rig.create(policy)?);
        }
        rig.await_refusal(&["NetworkPolicy greedy/"])?;
        await_calls(&[greedy.calls(&server, false)])?;
        let late = rig.start("modest/late", "node1", &json!({"app": "app0"}))?;
        check_calls(&[late.calls(&server, true)])
    })?;
    let refusals = rig.refusals()?;
    ensure!(refusals.iter().all(|event| !event.contains("modest")), "{refusals:#?}");
    Ok(())
}
