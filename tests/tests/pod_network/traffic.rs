//! Pods' traffic: to each other, out of the VPC, and while the agent is away.

use std::net::IpAddr;

use podlane_tests::{
    Connection, Echo, INTERNET, PEER, Pod, Protocol, Result, Stream, TestLab, forwarded, ping,
    snmp, transfer,
};

use crate::{PORT, small_nodes};

const TEN_MEGABYTES: usize = 10_000_000;

/// On each of two nodes, a pod on the primary ENI and then one on another, all serving echoes.
fn four_pods(lab: &TestLab) -> Result<([Pod; 4], Vec<Echo>)> {
    let ((a, b), (c, d)) = (lab.pods_on_two_enis("node1")?, lab.pods_on_two_enis("node2")?);
    let pods = [a, b, c, d];
    let echoes = pods.iter().map(|pod| Echo::start(&pod.netns, PORT)).collect::<Result<_>>()?;
    Ok((pods, echoes))
}

fn forwarded_by_both(lab: &TestLab) -> Result<u64> {
    Ok(forwarded(&lab.netns("node1")?)? + forwarded(&lab.netns("node2")?)?)
}

#[test]
fn pods_on_any_eni_see_each_others_addresses_and_skip_the_stack() -> Result<()> {
    let lab = TestLab::up(small_nodes(2))?;
    let (pods, _echoes) = four_pods(&lab)?;
    for client in &pods {
        for server in pods.iter().filter(|server| server.ip != client.ip) {
            for protocol in Protocol::BOTH {
                let reply = Connection::once(&client.netns, protocol, (server.ip, PORT))?;
                assert_eq!(reply.source.ip(), client.ip);
            }
            let nodes_crossed = if client.node == server.node { 1 } else { 2 };
            assert_eq!(ping(&client.netns, server.ip)?, 64 - nodes_crossed);
        }
    }
    assert_eq!(forwarded_by_both(&lab)?, 0);
    for node in ["node1", "node2"] {
        assert_eq!(lab.sh(node, "nft list tables; iptables-legacy-save")?, "table ip podlane\n");
    }

    // As a control, the same counters must rise once the stack carries the same traffic.
    let agent = lab.agent("node1")?;
    agent.stop()?;
    agent.set_settings("datapath: {fastPath: false}")?;
    agent.start()?;
    Connection::once(&pods[1].netns, Protocol::Tcp, (pods[3].ip, PORT))?;
    assert!(forwarded_by_both(&lab)? >= 4);
    Ok(())
}

fn crosses_the_edge_of_the_vpc(offloads: bool) -> Result<()> {
    let lab = TestLab::up(small_nodes(1).offloads(offloads))?;
    let (node, peer) = (lab.ip("node1")?, lab.netns("peer")?);
    let _internet = Echo::start(&lab.netns("internet")?, PORT)?;
    for pod in <[Pod; 2]>::from(lab.pods_on_two_enis("node1")?) {
        assert_eq!(transfer(&pod.netns, (INTERNET, PORT), TEN_MEGABYTES)?.source.ip(), node);
        assert_eq!(
            Connection::once(&pod.netns, Protocol::Udp, (INTERNET, PORT))?.source.ip(),
            node
        );
        assert_eq!(ping(&pod.netns, INTERNET)?, 63);

        let _echo = Echo::start(&pod.netns, PORT)?;
        assert_eq!(transfer(&peer, (pod.ip, PORT), TEN_MEGABYTES)?.source.ip(), PEER);
        assert_eq!(Connection::once(&peer, Protocol::Udp, (pod.ip, PORT))?.source.ip(), PEER);
        assert_eq!(ping(&peer, pod.ip)?, 63);
        assert_eq!(snmp(&pod.netns, "Tcp", "InCsumErrors")?, 0);
    }
    assert_eq!(snmp(&lab.netns("internet")?, "Tcp", "InCsumErrors")?, 0);
    Ok(())
}

#[test]
fn the_internet_sees_the_node_and_a_peer_sees_the_pod() -> Result<()> {
    crosses_the_edge_of_the_vpc(true)
}

#[test]
fn translated_packets_have_right_checksums_without_offloads() -> Result<()> {
    crosses_the_edge_of_the_vpc(false)
}

#[test]
fn ending_the_agent_loses_no_packet_and_no_allocation() -> Result<()> {
    let lab = TestLab::up(small_nodes(2))?;
    let ([neighbour, client, _, remote], _echoes) = four_pods(&lab)?;
    let _internet = Echo::start(&lab.netns("internet")?, PORT)?;
    let targets = [neighbour.ip, remote.ip, INTERNET];
    let mut streams = Vec::new();
    for protocol in Protocol::BOTH {
        for target in targets {
            streams.push(Stream::start(&client.netns, protocol, (target, PORT))?);
        }
        streams.push(Stream::start(&lab.netns("peer")?, protocol, (client.ip, PORT))?);
    }

    let agent = lab.agent("node1")?;
    for (signal, exit_status) in [("TERM", 0), ("KILL", 137)] {
        let held = lab.held_addresses("node1")?;
        agent.signal(signal)?;
        assert_eq!(agent.wait_for_exit()?, exit_status);
        for target in targets {
            Connection::once(&client.netns, Protocol::Tcp, (target, PORT))?;
        }
        agent.start()?;
        assert_eq!(lab.held_addresses("node1")?, held);
        let newcomer: IpAddr = lab.add_pod("node1", &signal.to_lowercase())?.ip;
        assert!(!held.contains(&newcomer), "{newcomer} was handed out twice");
    }
    // A UDP stream fails at the first packet that is lost.
    for stream in streams {
        assert!(stream.finish()? > 2);
    }
    Ok(())
}
