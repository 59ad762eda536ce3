//! Who can connect to a pod that has security groups, and whom it can connect to.

use std::net::IpAddr;

use podlane_tests::{
    Connection, Echo, Family, INTERNET, NODE_LOCAL_DNS, PEER, Pod, PodSpec, Protocol, Result,
    connects, ensure, forwarded, in_parallel, ipv4, security_group_id, settles, transfer,
};
use serde_json::json;

use crate::site::{FOR_PEER, FOR_VPC, Site, add_group, in_group};

const CLUSTER_IP: IpAddr = ipv4(172, 20, 1, 1);
/// What a host port and a `NodePort` add to the pod's port.
const HOST_PORTS: u16 = 9000;
const NODE_PORTS: u16 = 30_000;

/// Starts the pod `db` on node1, behind host ports and a Service.
fn start_db(site: &Site) -> Result<(Pod, [Echo; 2])> {
    let ports = [FOR_PEER, FOR_VPC];
    let spec = ports
        .iter()
        .fold(PodSpec::from("db"), |spec, &port| spec.host_port("tcp", HOST_PORTS + port, port));
    let db = site.start("node1", spec, &in_group("db"))?;
    let listed = ports.map(|port| json!({"name": format!("p{port}"), "port": port}));
    let published = ports.map(
        |port| json!({"name": format!("p{port}"), "port": port, "nodePort": NODE_PORTS + port}),
    );
    let ips = Family::BOTH.map(|family| family.twin(CLUSTER_IP));
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "clusterIP": ips[0], "clusterIPs": ips, "ports": published});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db"}, "spec": spec});
    let slices = Family::BOTH.map(|family| json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family.name(),
        "metadata": {"name": family.name().to_lowercase(), "labels": {"kubernetes.io/service-name": "db"}},
        "ports": listed, "endpoints": [{"addresses": [db.ip_in(family)], "nodeName": "node1"}],
    }));
    site.cluster.apply(&[&[service][..], &slices].concat())?;
    let servers = [Echo::start(&db.netns, FOR_PEER)?, Echo::start(&db.netns, FOR_VPC)?];
    Ok((db, servers))
}

/// Tries each client by each way, in both families. `admits` is given the client, the way and the port.
fn table(
    site: &Site,
    db: &Pod,
    clients: &[&str],
    admits: fn(&str, &str, u16) -> bool,
) -> Result<()> {
    let mut cases = Vec::new();
    for (family, port) in Family::BOTH.into_iter().flat_map(|it| [(it, FOR_PEER), (it, FOR_VPC)]) {
        let node = site.lab.ip_in(family, "node1")?;
        for (way, to) in [
            ("address", (db.ip_in(family), port)),
            ("ClusterIP", (family.twin(CLUSTER_IP), port)),
            ("NodePort", (node, NODE_PORTS + port)),
            ("host port", (node, HOST_PORTS + port)),
        ] {
            for &client in clients.iter().filter(|&&client| (client, way) != ("peer", "ClusterIP"))
            {
                cases.push((client, site.lab.netns(client)?, way, to, admits(client, way, port)));
            }
        }
    }
    settles("the table to hold", || {
        let wrong = in_parallel(&cases, |(client, netns, way, to, is_admitted)| {
            let works = connects(netns, *to).unwrap_or(!is_admitted)
                && (!is_admitted || transfer(netns, *to, 100_000).is_ok());
            (works != *is_admitted).then(|| format!("{client} by {way} to {to:?}: {works}"))
        });
        let wrong: Vec<_> = wrong.into_iter().flatten().collect();
        ensure!(wrong.is_empty(), "{wrong:#?}");
        Ok(())
    })
}

/// The node's connections, which its probes are, work with early demux on. Under aws-node they failed.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1260>
/// A call to node-local DNS is dropped by name, where aws-node loses it in silence.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1384>
pub fn in_strict_mode_they_apply_on_every_path(site: &Site) -> Result<()> {
    let (lab, (db, _servers)) = (&site.lab, start_db(site)?);
    add_group(lab, "app", &[format!("db:{FOR_VPC}")])?;
    let (near, far) =
        (site.start("node1", "near", &json!({}))?, site.start("node2", "far", &json!({}))?);
    let app = site.start("node1", "app", &in_group("app"))?;
    lab.sh("node1", &format!("ip address add {NODE_LOCAL_DNS} dev lo"))?;
    let hosts = ["near", "far", "app", "node1", "peer"];
    let _echoes =
        hosts.iter().map(|it| Echo::start(&lab.netns(it)?, FOR_VPC)).collect::<Result<Vec<_>>>()?;
    for settings in
        [json!({"services": {"mode": "ebpf"}}), json!({"datapath": {"fastPath": false}}), json!({})]
    {
        site.restart_with(&settings)?;
        // The node sends on what it translates for a client elsewhere from its own address.
        table(site, &db, &[&hosts[..], &["node2"]].concat(), |client, way, port| {
            (port == FOR_PEER) == (client == "peer" && way == "address")
        })
        .map_err(|error| error.context(settings))?;
        for family in Family::BOTH {
            for host in hosts {
                let seen = Connection::once(
                    &db.netns,
                    Protocol::Tcp,
                    (lab.ip_in(family, host)?, FOR_VPC),
                )?;
                ensure!(seen.source.ip() == db.ip_in(family), "{host} saw {}", seen.source);
            }
            ensure!(!connects(&near.netns, (app.ip_in(family), FOR_VPC))?, "app admits only db");
            for to in [near.ip_in(family), far.ip_in(family)] {
                Connection::open(&db.netns, Protocol::Udp, (to, FOR_VPC))?
                    .exchange(&vec![7; 20_000])?;
            }
        }
    }
    ensure!(!connects(&db.netns, (NODE_LOCAL_DNS, FOR_VPC))?);
    site.lab.await_output("drops", &["outside-branch"])?;
    let packet =
        json!({"source": db.ip, "destination": format!("{NODE_LOCAL_DNS}:53"), "protocol": "udp"});
    let question = json!({"command": "predict", "trials": [packet]});
    let predicted = lab.sh("node1", &format!("echo '{question}' | podlane answer"))?;
    ensure!(predicted.contains(r#""end":"dropped""#), "{predicted}");

    let before = forwarded(&lab.netns("node1")?)?;
    transfer(&far.netns, (db.ip, FOR_VPC), 2_000_000)?;
    transfer(&db.netns, (far.ip, FOR_VPC), 2_000_000)?;
    ensure!(forwarded(&lab.netns("node1")?)? == before, "it does not take the fast path");
    site.delete(&["db", "app"])
}

pub fn in_standard_mode_they_apply_only_in_the_vpc(site: &Site) -> Result<()> {
    site.restart_with(&json!({"podSecurityGroups": {"mode": "standard"}}))?;
    let (lab, (db, _servers)) = (&site.lab, start_db(site)?);
    table(site, &db, &["near", "node1"], |_, _, _| true)?;
    table(site, &db, &["far", "node2"], |_, way, port| port == FOR_VPC || way.ends_with("ort"))?;
    let _echoes =
        [Echo::start(&lab.netns("node1")?, 53)?, Echo::start(&lab.netns("internet")?, 53)?];
    Connection::once(&db.netns, Protocol::Tcp, (NODE_LOCAL_DNS, 53))?;
    let seen = Connection::once(&db.netns, Protocol::Tcp, (INTERNET, 53))?.source;
    ensure!(seen.ip() == lab.ip("node1")?, "the internet saw {seen}");
    ensure!(connects(&lab.netns("peer")?, (db.ip, FOR_PEER))?, "{PEER} is admitted");
    site.delete(&["db"])?;
    site.restart_with(&json!({}))
}

pub fn network_policy_applies_as_well(site: &Site) -> Result<()> {
    let (db, _servers) = start_db(site)?;
    let from = json!([{"podSelector": {"matchLabels": {"name": "near"}}}]);
    let spec = json!({"podSelector": {"matchLabels": {"name": "db"}}, "ingress": [{"from": from}]});
    site.cluster.apply(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "db"}, "spec": spec})])?;
    table(site, &db, &["near", "far", "node1"], |client, _, port| {
        port == FOR_VPC && client != "far"
    })?;
    site.cluster.run("delete networkpolicy db")?;
    site.delete(&["db"])
}

pub fn the_commands_show_them(site: &Site) -> Result<()> {
    let (db, _servers) = start_db(site)?;
    let _open = Connection::open(&site.lab.netns("peer")?, Protocol::Tcp, (db.ip, FOR_PEER))?;
    let group = security_group_id("db");
    site.lab.await_output("pods", &["strict", &group])?;
    site.lab.await_output("enis", &["trunk", "branch: VLAN", &group])?;
    site.lab.await_output("flows --pod db", &[&format!("(default/db, {group})")])?;
    site.lab.await_output("doctor", &["has these branches: default/db", &group, "and EC2 agree"])
}
