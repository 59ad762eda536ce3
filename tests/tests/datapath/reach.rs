//! Who reaches whom, and as whom.

use podlane_abi::Path;
use podlane_tests::{
    Connection, Echo, Family, Fault, INTERNET, NodeSpec, PEER, Pins, PodSpec, Protocol, Result,
    Spec, SubnetSpec, TestLab, ensure, eventually, forwarded, ipv4, ping, transfer,
};

use crate::{PORT, is_seen_as, patient_lab, small_node, with_and_without_offloads};

/// This is also the test of real traffic on the oldest kernel.
#[test]
fn every_path_carries_traffic_and_survives_the_agent() -> Result<()> {
    let lab = patient_lab(small_node().offloads(false))?;
    let (first, second) = lab.pods_on_two_enis("node1")?;
    let (node, peer) = (lab.netns("node1")?, lab.netns("peer")?);
    let _servers = [&first.netns, &second.netns, &node, &lab.netns("internet")?]
        .map(|at| Echo::start(at, PORT));
    let check = || {
        is_seen_as(&first.netns, (second.ip, PORT), first.ip)?;
        is_seen_as(&second.netns, (INTERNET, PORT), lab.ip("node1")?)?;
        is_seen_as(&peer, (second.ip, PORT), PEER)?;
        transfer(&node, (first.ip, PORT), 100_000)?;
        transfer(&second.netns, (INTERNET, PORT), 100_000)?;
        assert_eq!(ping(&second.netns, INTERNET)?, 63);
        assert_eq!(forwarded(&node)?, 0);
        anyhow::Ok(())
    };
    check()?;
    let agent = lab.agent("node1")?;
    agent.stop()?;
    check()?;
    agent.start()?;
    check()?;
    crate::nat::fragments_arrive_in_any_order(&lab)
}

#[test]
fn outside_clients_get_their_replies_from_a_pod_on_a_secondary_eni() -> Result<()> {
    with_and_without_offloads(&small_node(), |lab| {
        let (_, second) = lab.pods_on_two_enis("node1")?;
        let pod = lab.add_pod(
            "node1",
            PodSpec::from("web").host_port("tcp", 8080, PORT).host_port("udp", 8080, PORT),
        )?;
        let (status, node, peer) = (lab.node("node1")?, lab.ip("node1")?, lab.netns("peer")?);
        assert_ne!(status.eni_of(pod.ip).unwrap().device_index, Some(0));
        let _server = Echo::start(&pod.netns, PORT)?;
        is_seen_as(&peer, (pod.ip, PORT), PEER)?;

        // This is all that kube-proxy does for a NodePort whose policy is Local.
        for protocol in ["tcp", "udp"] {
            let rule =
                format!("-p {protocol} --dport 30000 -j DNAT --to-destination {}:{PORT}", pod.ip);
            lab.sh("node1", &format!("iptables -t nat -A PREROUTING {rule}"))?;
        }
        for port in [8080, 30_000] {
            is_seen_as(&peer, (node, port), PEER)?;
            is_seen_as(&lab.netns("internet")?, (node, port), INTERNET)?;
            is_seen_as(&second.netns, (node, port), second.ip)?;
            transfer(&lab.netns("internet")?, (node, port), 1 << 20)?;
        }
        for address in [node, Family::V4.loopback()] {
            is_seen_as(&lab.netns("node1")?, (address, 8080), node)?;
            transfer(&lab.netns("node1")?, (address, 8080), 1 << 20)?;
        }
        is_seen_as(&pod.netns, (node, 8080), node)?;
        assert!(Pins::of(lab, "node1")?.counter(Path::HOST_PORT.counter())? > 0);
        Ok(())
    })
}

#[test]
fn a_new_vpc_range_an_exclusion_and_external_snat_apply_while_running() -> Result<()> {
    with_and_without_offloads(&Spec::workers(1), |lab| {
        let (pod, node, agent) =
            (lab.add_pod("node1", "client")?, lab.ip("node1")?, lab.agent("node1")?);
        let _server = Echo::start(&lab.netns("peer")?, PORT)?;
        let lasting = Connection::open(&pod.netns, Protocol::Tcp, (PEER, PORT))?;
        for (settings, source) in [
            ("snat: {exclude: [10.100.0.0/16]}", pod.ip),
            ("{}", node),
            ("snat: {enabled: false}", pod.ip),
            ("{}", node),
        ] {
            agent.set_settings(settings)?;
            eventually(settings, || is_seen_as(&pod.netns, (PEER, PORT), source))?;
            lasting.round_trip()?;
        }

        lab.fault(Fault::AddVpcRange { cidr: "100.64.0.0/16".parse()? })?;
        lab.fault(Fault::AddSubnet(SubnetSpec::new("second", "100.64.0.0/24")))?;
        lab.add_node(NodeSpec::new("node2").subnet("second"))?;
        let far = lab.add_pod("node2", "server")?;
        let _server = Echo::start(&far.netns, PORT)?;
        eventually("the new range to be known", || is_seen_as(&pod.netns, (far.ip, PORT), pod.ip))
    })
}

#[test]
fn a_pod_reaches_an_address_that_the_node_gained_after_the_start() -> Result<()> {
    with_and_without_offloads(&Spec::workers(1), |lab| {
        let (pod, dns) = (lab.add_pod("node1", "client")?, (ipv4(169, 254, 20, 10), 53));
        let early = Connection::open(&pod.netns, Protocol::Udp, dns)?;
        early.socket.send(b"too early")?;
        lab.sh("node1", "ip link add name dns up type veth peer name dns-peer; ip address add 169.254.20.10 dev dns")?;
        let _server = Echo::named("dns", &lab.netns("node1")?, dns)?;
        eventually("the address to be reached", || {
            Connection::once(&pod.netns, Protocol::Tcp, dns)
        })?;
        is_seen_as(&pod.netns, dns, pod.ip)?;
        early.round_trip().map(drop)
    })
}

/// Stale endpoints send connections there at just this moment.
#[test]
fn a_deleted_pods_address_refuses_connections_at_once() -> Result<()> {
    let lab = TestLab::up(small_node())?;
    lab.netns("node1")?.set_sysctl("ipv4/icmp_ratemask", "0")?;
    lab.add_pod("node1", "near")?;
    for client in ["near", "peer", "node1"] {
        let (pod, netns) = (lab.add_pod("node1", "leaving")?, lab.netns(client)?);
        lab.del_pod("leaving")?;
        // With the agent stopped, no later pass can make up for what the DEL has left undone.
        lab.agent("node1")?.signal("STOP")?;
        let outcome = Connection::open(&netns, Protocol::Tcp, (pod.ip, PORT));
        lab.agent("node1")?.signal("CONT")?;
        let kind = outcome.err().and_then(|error| error.downcast_ref().map(std::io::Error::kind));
        let refusals =
            [std::io::ErrorKind::HostUnreachable, std::io::ErrorKind::NetworkUnreachable];
        ensure!(kind.is_some_and(|kind| refusals.contains(&kind)), "{client} has met {kind:?}");
    }
    Ok(())
}
