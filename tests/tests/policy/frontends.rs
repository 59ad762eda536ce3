//! Host ports, `NodePort`s, SNAT and the nodes themselves.

use std::net::IpAddr;

use podlane_tests::{
    API_SERVER, Connection, Echo, INTERNET, PEER, Protocol, Result, eventually, ipv4, settles,
};
use serde_json::{Value, json};

use crate::kinds::{CLUSTER_POLICY, ENDPOINT_SLICE, SERVICE, admin_denial, in_namespace};
use crate::probe::{await_calls, await_cut, await_explained_calls};
use crate::site::{Site, for_xa, labelled, only};

fn block(address: IpAddr) -> Value {
    json!({"ipBlock": {"cidr": only(address)}})
}

/// The server may open no connection, and still answers. kube-proxy gives every client of the
/// `NodePort` the node's address, also when its connection is judged again.
pub fn outside_clients_are_judged_by_their_own_address(site: &Site) -> Result<()> {
    let (xa, node) = (site.get("xa"), site.ip("node1")?);
    let (peer, stranger) = (site.lab.netns("peer")?, site.lab.netns("node2")?);
    let (friend, other) = (&site.get("xb").netns, &site.get("ya").netns);
    let rules =
        json!([{"from": [block(site.family.twin(PEER)), {"podSelector": labelled("pod", "b")}]}]);
    site.set_policies(&[for_xa("Ingress", &rules), for_xa("Egress", &json!([]))])?;
    let clients = [(&peer, true), (friend, true), (&stranger, false), (other, false)];
    let targets = [(xa.ip, 80), (node, xa.node_port()), (node, xa.host_port())];
    await_explained_calls(
        site,
        &targets.map(|to| clients.map(|(client, is_allowed)| (client, to, is_allowed))).concat(),
    )?;

    let open = |(protocol, to)| Connection::open(&peer, protocol, to);
    let ways = Protocol::BOTH.map(|protocol| targets.map(|to| (protocol, to))).concat();
    let connections = ways.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    for _ in 0..2 {
        connections.iter().try_for_each(|connection| connection.round_trip().map(drop))?;
        site.set_policies(&[for_xa("Ingress", &rules)])?;
    }
    site.set_policies(&[for_xa("Ingress", &json!([{"from": [block(node)]}]))])?;
    connections.iter().try_for_each(await_cut)
}

pub fn a_pod_is_judged_by_the_backend_whatever_frontend_it_calls(site: &Site) -> Result<()> {
    let node = site.ip("node1")?;
    let to = json!([{"namespaceSelector": labelled("ns", "y")}]);
    site.set_policies(&[for_xa("Egress", &json!([{"to": to}]))])?;
    // Of each two, one is on the client's node.
    let servers = [("ya", true), ("yb", true), ("za", false), ("zb", false)];
    await_explained_calls(
        site,
        &servers.map(|(name, is_allowed)| {
            (&site.get("xa").netns, (node, site.get(name).node_port()), is_allowed)
        }),
    )
}

/// The client's node sees only another node's address. `xa` is on that node, and `xb` on the client's.
pub fn an_admin_denial_of_egress_holds_by_way_of_another_nodes_ports(site: &Site) -> Result<()> {
    site.set_policies(&[])?;
    let denial = admin_denial("z-to-x", "z", "egress", &in_namespace("x"));
    site.cluster.apply(&[CLUSTER_POLICY.definition()])?;
    eventually("the kind to be served", || site.cluster.apply(std::slice::from_ref(&denial)))?;
    let (node, [xa, xb, yb]) = (site.ip("node1")?, ["xa", "xb", "yb"].map(|name| site.get(name)));
    let (denied, free) = (&site.get("zb").netns, &site.get("ya").netns);
    let mut calls = vec![(denied, (xa.ip, 80), false), (denied, (node, yb.node_port()), true)];
    for port in [xa.host_port(), xa.node_port(), xb.node_port()] {
        calls.extend([(denied, (node, port), false), (free, (node, port), true)]);
    }
    let outcome = await_explained_calls(site, &calls);
    site.cluster.run(&format!("delete {} z-to-x", CLUSTER_POLICY.resource))?;
    outcome.and_then(|()| await_calls(&[(denied, (xa.ip, 80), true)]))
}

/// The Service has session affinity, so kube-proxy translates it wherever that runs. Its connections then
/// never leave the node's stack.
pub fn a_denial_of_nodes_holds_for_a_service_that_leads_to_the_pods_own_node(
    site: &Site,
) -> Result<()> {
    site.set_policies(&[])?;
    let (node, cluster_ip) = (site.ip("node1")?, site.family.twin(ipv4(172, 20, 2, 1)));
    let _server = Echo::named("node1", &site.lab.netns("node1")?, (node, 8080))?;
    let ports = |port| {
        ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": port}))
    };
    let spec = json!({"clusterIP": cluster_ip, "sessionAffinity": "ClientIP", "ports": ports(80)});
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "host"}}, "ports": ports(8080),
        "addressType": site.family.pick("IPv4", "IPv6"), "endpoints": [{"addresses": [node], "nodeName": "node1"}],
    });
    let service = [SERVICE.with_spec("x/host", &spec), ENDPOINT_SLICE.object("x/host", &slice)];
    site.cluster.apply(&service).and(site.cluster.apply(&[CLUSTER_POLICY.definition()]))?;
    let calls = |is_allowed| {
        let to = (cluster_ip, 80);
        [(&site.get("xa").netns, to, is_allowed), (&site.get("yb").netns, to, true)]
    };
    await_calls(&calls(true))?;
    let denial = admin_denial("no-nodes", "x", "egress", &json!({"nodes": {}}));
    eventually("the kind to be served", || site.cluster.apply(std::slice::from_ref(&denial)))?;
    let outcome = await_explained_calls(site, &calls(false));
    site.cluster.run(&format!("delete {} no-nodes", CLUSTER_POLICY.resource))?;
    outcome.and_then(|()| await_calls(&calls(true)))
}

pub fn nodes_and_the_outside_are_allowed_by_address(site: &Site) -> Result<()> {
    let (xa, nodes) = (site.get("xa"), [site.ip("node1")?, site.ip("node2")?]);
    let hosts = ["node1", "node2", "internet"]
        .map(|host| site.lab.netns(host))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let _servers = hosts.iter().map(|host| Echo::start(host, 8080)).collect::<Result<Vec<_>>>()?;
    let service = (site.family.twin(ipv4(172, 20, 0, 1)), 443).into();
    let call_api_server = || {
        xa.netns.enter(|| {
            Ok(std::net::TcpStream::connect_timeout(
                &service,
                std::time::Duration::from_millis(500),
            )
            .is_ok())
        })
    };
    let internet = site.family.twin(INTERNET);
    let named = [nodes[1], internet, site.family.twin(API_SERVER)].map(block);
    for is_named in [false, true] {
        let rules = |peers: &str| if is_named { json!([{peers: named}]) } else { json!([]) };
        site.set_policies(&[for_xa("Ingress", &rules("from")), for_xa("Egress", &rules("to"))])?;
        await_explained_calls(
            site,
            &[
                (&hosts[0], (xa.ip, 80), true),
                (&hosts[0], xa.through_service(80), true),
                (&xa.netns, (nodes[0], 8080), true),
                (&hosts[1], (xa.ip, 80), is_named),
                (&xa.netns, (nodes[1], 8080), is_named),
                (&xa.netns, (internet, 8080), is_named),
            ],
        )?;
        settles("the verdict on the API server", || {
            anyhow::ensure!(call_api_server()? == is_named);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn ipv4_egress_is_judged_by_ipv4_blocks(site: &Site) -> Result<()> {
    let (xa, node) = (site.get("xa"), site.lab.ip("node2")?);
    let hosts = [site.lab.netns("internet")?, site.lab.netns("node2")?];
    let _servers = [Echo::start(&hosts[0], 8080)?, Echo::start(&hosts[1], 8080)?];
    let every_ipv6_address = json!([{"to": [{"ipBlock": {"cidr": "::/0"}}]}]);
    for (rules, is_allowed) in [
        (json!([{}]), [true, true]),
        (every_ipv6_address, [false, false]),
        (json!([{"to": [block(INTERNET)]}]), [true, false]),
        (json!([]), [false, false]),
    ] {
        site.set_policies(&[for_xa("Egress", &rules)])?;
        await_calls(&[
            (&xa.netns, (INTERNET, 8080), is_allowed[0]),
            (&xa.netns, (node, 8080), is_allowed[1]),
        ])?;
    }
    site.set_policies(&[for_xa("Ingress", &json!([]))])?;
    await_calls(&[(&xa.netns, (INTERNET, 8080), true)])
}

/// In an IPv6 cluster, a Node's status lists no IPv4 address.
pub fn a_denial_of_nodes_covers_their_ipv4_addresses(site: &Site) -> Result<()> {
    site.set_policies(&[])?;
    let hosts = ["node1", "node2", "internet"].map(|host| site.lab.netns(host));
    let _servers =
        hosts.into_iter().map(|host| Echo::start(&host?, 8080)).collect::<Result<Vec<_>>>()?;
    let (xa, nodes) = (&site.get("xa").netns, [site.lab.ip("node1")?, site.lab.ip("node2")?]);
    let calls = |is_allowed| {
        [
            (xa, (nodes[0], 8080), is_allowed),
            (xa, (nodes[1], 8080), is_allowed),
            (xa, (INTERNET, 8080), true),
        ]
    };
    let denial = admin_denial("no-nodes", "x", "egress", &json!({"nodes": {}}));
    site.cluster.apply(&[CLUSTER_POLICY.definition()])?;
    eventually("the kind to be served", || site.cluster.apply(std::slice::from_ref(&denial)))?;
    let outcome = await_calls(&calls(false));
    site.cluster.run(&format!("delete {} no-nodes", CLUSTER_POLICY.resource))?;
    outcome.and_then(|()| await_calls(&calls(true)))
}
