//! Pods' own IPv6 traffic.

use std::net::IpAddr;

use podlane_tests::{
    Connection, Echo, Families, Family, INTERNET_WITH_ERRORS, PodSpec, Protocol, Result, Spec,
    TestLab, ensure, eventually, forwarded, ping, settles, transfer,
};

use crate::{INTERNET, PEER, PORT, is_seen_as, nodes};

const HOST_PORT: u16 = 8080;

fn published(name: &str) -> PodSpec {
    PodSpec::from(name).host_port("tcp", HOST_PORT, PORT).host_port("udp", HOST_PORT, PORT)
}

/// Duplicate address detection must not delay a pod, so the first datagram each way has no second try.
/// <https://github.com/bottlerocket-os/bottlerocket/issues/3878>
#[test]
fn a_pod_is_reachable_from_its_first_packet_on_every_path() -> Result<()> {
    for offloads in [true, false] {
        let lab = TestLab::up(nodes(2).offloads(offloads))?;
        let (node, peer) = (lab.ip_in(Family::V6, "node1")?, lab.netns("peer")?);
        let (near, far) = (lab.add_pod("node1", "near")?, lab.add_pod("node2", "far")?);
        let _outside = Echo::start(&lab.netns("internet")?, PORT)?;
        let web = lab.add_pod("node1", published("web"))?;
        assert_eq!(lab.sh("web", "ip -6 address show scope global tentative")?, "");
        let _server = Echo::start(&web.netns, PORT)?;
        assert_eq!(Connection::once(&peer, Protocol::Udp, (web.ip, PORT))?.source.ip(), PEER);
        is_seen_as(&lab.netns("node1")?, (web.ip, PORT), node)?;
        is_seen_as(&lab.netns("node1")?, (node, HOST_PORT), node)?;
        is_seen_as(&web.netns, (node, HOST_PORT), node)?;

        let before = forwarded(&lab.netns("node1")?)?;
        for (client, to, seen) in [
            (&near.netns, (web.ip, PORT), near.ip),
            (&far.netns, (web.ip, PORT), far.ip),
            (&far.netns, (node, HOST_PORT), far.ip),
            (&peer, (node, HOST_PORT), PEER),
            (&web.netns, (INTERNET, PORT), web.ip),
        ] {
            is_seen_as(client, to, seen)?;
            transfer(client, to, 2_000_000)?;
        }
        assert_eq!(forwarded(&lab.netns("node1")?)?, before, "none of it crosses the stack");
        for to in [(web.ip, PORT), (node, HOST_PORT)] {
            Connection::open(&far.netns, Protocol::Udp, to)?.exchange(&vec![7; 20_000])?;
        }
        Connection::open(&lab.netns("node1")?, Protocol::Udp, (node, HOST_PORT))?
            .exchange(&vec![7; 20_000])?;
    }
    Ok(())
}

#[test]
fn a_dual_stack_pod_gets_and_gives_back_both_addresses() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).ip_family(Families::Dual).instance_type("t3.small"))?;
    let (_, client) = lab.pods_on_two_enis("node1")?;
    let (web, peer) = (lab.add_pod("node1", published("web"))?, lab.netns("peer")?);
    let _servers = [Echo::start(&web.netns, PORT)?, Echo::start(&peer, PORT)?];
    assert_eq!(web.ips.iter().map(|&ip| Family::of(ip)).collect::<Vec<_>>(), Family::BOTH);
    for family in Family::BOTH {
        let (node, outside) = (lab.ip_in(family, "node1")?, family.twin(podlane_tests::PEER));
        let own = client.ip_in(family);
        is_seen_as(&client.netns, (web.ip_in(family), PORT), own)?;
        is_seen_as(&client.netns, (outside, PORT), family.pick(node, own))?;
        is_seen_as(&peer, (node, HOST_PORT), outside)?;
    }
    lab.cni("CHECK", &web)?;
    lab.del_pod("web")?;
    let left = lab.sh("node1", "podlane pods; ip route; ip -6 route")?;
    let is_left = |ip: &IpAddr| left.split([' ', '\n', ',']).any(|word| word == ip.to_string());
    assert!(!web.ips.iter().any(is_left) && client.ips.iter().all(is_left), "{left}");
    Ok(())
}

/// The agent is told nothing of the narrow hop, so the pod learns of it only from the error. Under
/// Cilium, that never reached a backend.
/// <https://github.com/cilium/cilium/issues/16080>
#[test]
fn packet_too_big_reaches_the_pod_behind_a_host_port() -> Result<()> {
    let lab = TestLab::up(nodes(1).settings("mtu: {paths: {'::/0': 9001}}"))?;
    let web = lab.add_pod("node1", published("web"))?;
    let _server = Echo::start(&web.netns, PORT)?;
    let to = (lab.ip_in(Family::V6, "node1")?, HOST_PORT);
    // The client's own packets fit, and it lets the pod believe that larger ones do.
    lab.sh(
        "internet",
        &format!("ip route add {} via fe80::1 dev eth0 mtu 1500 advmss 8941", to.0),
    )?;
    let client = Connection::open_from(
        &lab.netns("internet")?,
        (INTERNET_WITH_ERRORS, 0).into(),
        Protocol::Tcp,
        to,
    )?;
    client.exchange(&vec![7; 30_000])?;
    let route = lab.sh("web", &format!("ip route get {INTERNET_WITH_ERRORS}"))?;
    assert!(route.contains("mtu 1500"), "{route}");
    Ok(())
}

#[test]
fn the_hosts_firewall_and_routes_bind_pods() -> Result<()> {
    let lab = TestLab::up(nodes(1))?;
    let (pod, _server) = (lab.add_pod("node1", "web")?, Echo::start(&lab.netns("peer")?, PORT)?);
    let becomes = |is_open: bool, why: &str| {
        settles(why, || {
            let connection = Connection::open(&pod.netns, Protocol::Udp, (PEER, PORT))?;
            connection.socket.set_read_timeout(Some(std::time::Duration::from_millis(500)))?;
            let before = forwarded(&lab.netns("node1")?)?;
            ensure!(connection.round_trip().is_ok() == is_open, "it has not taken effect");
            ensure!(!is_open || forwarded(&lab.netns("node1")?)? == before, "it takes the stack");
            Ok(())
        })
    };
    let table = format!(
        "table inet guard {{ chain it {{ type filter hook forward priority 0; ip6 daddr {PEER} drop; }}; }}"
    );
    for (close, open) in [
        (format!("ip6tables-nft -A FORWARD -d {PEER} -j DROP"), "ip6tables-nft -F"),
        (format!("ip6tables-legacy -A FORWARD -d {PEER} -j DROP"), "ip6tables-legacy -F"),
        (format!("nft '{table}'"), "nft delete table inet guard"),
        (format!("ip route add prohibit {PEER} proto 99"), "ip -6 route flush proto 99"),
        (format!("ip -6 rule add priority 9 to {PEER} blackhole"), "ip -6 rule del priority 9"),
    ] {
        lab.sh("node1", &close)?;
        becomes(false, &close)?;
        ping(&pod.netns, INTERNET)?;
        lab.sh("node1", open)?;
        becomes(true, open)?;
    }
    Ok(())
}

#[test]
fn what_somebody_removes_is_repaired() -> Result<()> {
    let lab = TestLab::up(nodes(1))?;
    let (pod, node) = (lab.add_pod("node1", "web")?, lab.netns("node1")?);
    let link = pod.host_link().unwrap_or_default();
    for damage in [
        format!("ip route del {}", pod.ip),
        format!("ip link set {link} down"),
        format!("ip -6 neighbour del {} dev {link}", pod.ip),
    ] {
        lab.sh("node1", &damage)?;
        eventually(&damage, || ping(&node, pod.ip))?;
    }
    Ok(())
}
