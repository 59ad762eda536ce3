//! SCTP Services. Where kube-proxy runs, it is the judge of what is expected here.

use podlane_tests::{Context, Family, RawEnd, Result, ensure};
use serde_json::json;

use crate::objects::{PORT, Service, Via};
use crate::testbed::Testbed;

fn service(name: &str, number: u8, backend: &'static str) -> Service {
    let service = Service::new(name, number, &[backend]);
    let port = json!({"name": "sctp", "protocol": "SCTP", "port": service.port(), "nodePort": service.node_port()});
    service.spec("ports", json!([port]))
}

pub fn every_frontend_leads_to_its_backend(testbed: &Testbed) -> Result<()> {
    let (far, near) = (service("sctp-far", 74, "far"), service("sctp-near", 78, "near").local());
    testbed.apply(&[far.clone(), near.clone()])?;
    let family = Family::of(testbed.ip("node1"));
    let open = |host| RawEnd::open(testbed.netns(host), family, libc::IPPROTO_SCTP);
    // `None` stands for one of the addresses of node1.
    let cases = [
        ("client", &far, Via::ClusterIp, Some("client")),
        ("client", &near, Via::ClusterIp, Some("client")),
        ("node1", &far, Via::ClusterIp, None),
        ("near", &near, Via::ClusterIp, None),
        ("peer", &far, Via::NodePort("node1"), None),
        ("client", &far, Via::ExternalIp, None),
        ("peer", &near, Via::NodePort("node1"), Some("peer")),
    ];
    let node = testbed.lab.node("node1")?;
    let is_nodes = |address| {
        address == testbed.ip("node1") || node.enis.iter().any(|eni| eni.primary_ip == address)
    };
    for (port, (client, service, via, seen_as)) in (5000..).zip(cases) {
        let to = testbed.address(family, service, via);
        let (near_end, far_end) = (open(client)?, open(service.endpoints[0].0)?);
        // Two raw sockets of one namespace would each get both packets.
        let server = if client == service.endpoints[0].0 { &near_end } else { &far_end };
        let seen = near_end.associate(port, to, (server, PORT));
        let seen = seen.with_context(|| format!("from {client} to {to:?}"))?;
        let is_right = seen_as.map_or(is_nodes(seen), |host| seen == testbed.ip(host));
        ensure!(is_right, "{client} came to {to:?} as {seen}");
    }
    Ok(())
}
