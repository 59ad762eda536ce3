//! hostPort, from the `portMappings` capability.

use std::net::IpAddr;

use podlane_tests::{
    CniError, Connection, Echo, Family, PEER, PodSpec, Protocol, Result, TestLab, transfer,
};
use serde_json::json;

use crate::{PORT, small_nodes};

const HOST_PORT: u16 = 9000;

fn publishing(name: &str) -> PodSpec {
    PodSpec::from(name).host_port("tcp", HOST_PORT, PORT).host_port("udp", HOST_PORT, PORT)
}

fn serves_every_client(offloads: bool) -> Result<()> {
    let lab = TestLab::up(small_nodes(2).offloads(offloads))?;
    let (neighbour, _) = lab.pods_on_two_enis("node1")?;
    let (server, remote) =
        (lab.add_pod("node1", publishing("server"))?, lab.add_pod("node2", "remote")?);
    let node = lab.node("node1")?;
    assert_ne!(node.eni_of(server.ip), node.enis.first(), "the server is on a secondary ENI");
    let _echo = Echo::start(&server.netns, PORT)?;
    let node = node.primary_ip;
    for (client, address, seen_as) in [
        ("peer", node, PEER),
        ("node2", node, lab.ip("node2")?),
        ("remote", node, remote.ip),
        (&neighbour.name, node, neighbour.ip),
        ("server", node, node),
        ("node1", node, node),
        ("node1", Family::V4.loopback(), node),
    ] {
        eprintln!("{client} connects to {address}");
        let (client, target) = (lab.netns(client)?, (address, HOST_PORT));
        assert_eq!(transfer(&client, target, 1_000_000)?.source.ip(), seen_as);
        let datagrams = Connection::open(&client, Protocol::Udp, target)?;
        // The second is more than the pod's link takes in one packet.
        for size in [100, 20_000] {
            assert_eq!(datagrams.exchange(&vec![7; size])?.source.ip(), seen_as);
        }
    }
    Ok(())
}

#[test]
fn a_host_port_serves_the_outside_the_node_other_pods_and_its_own() -> Result<()> {
    serves_every_client(true)
}

#[test]
fn a_host_port_gives_right_checksums_without_offloads() -> Result<()> {
    serves_every_client(false)
}

#[test]
fn a_host_port_has_one_holder_at_a_time_on_each_address() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let (node, netns) = (lab.ip("node1")?, lab.netns("node1")?);
    let answerer = |address| {
        Ok::<_, anyhow::Error>(
            Connection::once(&netns, Protocol::Tcp, (address, HOST_PORT))?.server,
        )
    };
    let serve = |spec: PodSpec| {
        let pod = lab.add_pod("node1", spec)?;
        Echo::named(&pod.name, &pod.netns, (pod.ip, PORT))
    };
    let only_on = |name: &str, address: IpAddr| {
        let mapping = json!({"hostPort": HOST_PORT, "containerPort": PORT, "hostIP": address});
        PodSpec::from(name).capability("portMappings", json!([mapping]))
    };

    let _first = serve(publishing("first"))?;
    lab.agent("node1")?.kill()?;
    lab.agent("node1")?.start()?;
    for rival in [publishing("rival"), only_on("rival", node)] {
        let error: CniError =
            lab.add_pod("node1", rival).expect_err("the port is taken").downcast()?;
        assert_eq!(error.code, 101);
        assert!(error.msg.contains("9000/tcp") && error.msg.contains("default/first"), "{error}");
    }
    assert_eq!(answerer(node)?, "first");
    assert_eq!(lab.held_addresses("node1")?.len(), 1);

    lab.del_pod("first")?;
    let _public = serve(only_on("public", node))?;
    assert!(answerer(Family::V4.loopback()).is_err());
    let _private = serve(only_on("private", Family::V4.loopback()))?;
    assert_eq!([answerer(node)?, answerer(Family::V4.loopback())?], ["public", "private"]);
    Ok(())
}

#[test]
fn a_host_port_on_loopback_is_open_to_the_node_alone() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let mapping = json!({"hostPort": HOST_PORT, "containerPort": PORT, "hostIP": "127.0.0.1"});
    let pod =
        lab.add_pod("node1", PodSpec::from("server").capability("portMappings", json!([mapping])))?;
    let (_echo, to) = (Echo::start(&pod.netns, PORT)?, (Family::V4.loopback(), HOST_PORT));
    for source in [lab.ip("node1")?, Family::V4.loopback()] {
        Connection::open_from(&lab.netns("node1")?, (source, 0).into(), Protocol::Tcp, to)?;
    }
    // kube-proxy lets the node take packets for loopback from other links, and this pod sends some.
    let rogue = lab.add_pod("node1", "rogue")?;
    lab.sh("node1", "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet")?;
    lab.sh("rogue", "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip link set lo down")?;
    let limit = std::time::Duration::from_millis(500);
    let connect = || Ok(std::net::TcpStream::connect_timeout(&to.into(), limit).is_ok());
    assert!(!rogue.netns.enter(connect)?);
    Ok(())
}
