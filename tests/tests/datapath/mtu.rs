//! Large packets on narrow paths.

use podlane_tests::{
    Connection, Echo, INTERNET, PEER, Protocol, Result, Spec, TestLab, ensure, eventually, transfer,
};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};

use crate::{PORT, with_and_without_offloads};

/// What the option for timestamps takes from each segment.
const TIMESTAMPS: u32 = 12;

fn segment_size(lab: &TestLab, pod: &str, to: std::net::IpAddr) -> Result<u32> {
    let connection = Connection::open(&lab.netns(pod)?, Protocol::Tcp, (to, PORT))?;
    Ok(connection.socket.tcp_mss()? + TIMESTAMPS)
}

#[test]
fn tcp_crosses_a_silent_narrow_hop_and_keeps_jumbo_segments_in_the_vpc() -> Result<()> {
    with_and_without_offloads(&Spec::workers(2), |lab| {
        let (pod, far) = (lab.add_pod("node1", "pod")?, lab.add_pod("node2", "far")?);
        let _servers = [&lab.netns("internet")?, &far.netns].map(|at| Echo::start(at, PORT));
        for (to, size) in [(INTERNET, 1460), (far.ip, 8961)] {
            transfer(&pod.netns, (to, PORT), 10 << 20)?;
            assert_eq!(segment_size(lab, "pod", to)?, size);
        }
        Ok(())
    })
}

#[test]
fn large_datagrams_are_fragmented_or_refused_with_the_paths_mtu() -> Result<()> {
    with_and_without_offloads(&crate::small_node(), |lab| {
        let ((first, second), peer) = (lab.pods_on_two_enis("node1")?, lab.netns("peer")?);
        second.netns.set_sysctl("ipv4/ip_no_pmtu_disc", "1")?;
        let servers = [&lab.netns("internet")?, &first.netns, &second.netns];
        let _servers = servers.map(|at| Echo::start(at, PORT));
        // No router can shrink the server's fragments: the narrow hop is silent.
        lab.sh("internet", "ip route change default via 169.254.0.1 dev eth0 onlink mtu 1500")?;
        let large: Vec<u8> = (0..=250).cycle().take(20_000).collect();

        // With conntrack, the stack reassembles what it forwards.
        for rule in ["true", "iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP"] {
            println!("after `{rule}`");
            lab.sh("node1", rule)?;
            for (from, to) in
                [(&second.netns, INTERNET), (&second.netns, first.ip), (&peer, second.ip)]
            {
                let connection = Connection::open(from, Protocol::Udp, (to, PORT))?;
                sockopt::set_ip_mtu_discover(&connection.socket, Ipv4PathMtuDiscovery::DONT)?;
                for length in [20_000, 10, 5000, 20_000] {
                    connection
                        .exchange(&large[..length])
                        .map_err(|error| error.context(format!("{length} to {to}")))?;
                }
            }
            lab.sh(&second.name, &format!("ping -c1 -W10 -M dont -s 4000 {INTERNET}"))?;
            let connection = Connection::open(&first.netns, Protocol::Udp, (INTERNET, PORT))?;
            assert_eq!(sockopt::ip_mtu(&connection.socket)?, 9001);
            assert!(connection.exchange(&large[..5000]).is_err());
            assert_eq!(sockopt::ip_mtu(&connection.socket)?, 1500);
            connection.exchange(&large[..5000])?;
            lab.sh(&first.name, "ip route flush cache")?;
        }
        Ok(())
    })
}

#[test]
fn the_settings_decide_the_pods_mtu_and_each_paths() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1).settings("mtu: {overhead: 50, paths: {10.100.0.0/16: 8500}}"),
    )?;
    let (agent, _server) = (lab.agent("node1")?, Echo::start(&lab.netns("peer")?, PORT)?);
    let mtu_of_new_pod = |name: &str| {
        lab.add_pod("node1", name).and_then(|_| lab.sh(name, "cat /sys/class/net/eth0/mtu"))
    };
    assert_eq!(mtu_of_new_pod("first")?, "8951\n");
    assert_eq!(segment_size(&lab, "first", PEER)?, 8460);

    agent.set_settings("mtu: {pod: 4000, paths: {10.100.0.0/16: 1300}}")?;
    eventually("the new path MTU", || {
        ensure!(segment_size(&lab, "first", PEER)? == 1260);
        Ok(())
    })?;
    assert_eq!(mtu_of_new_pod("second")?, "4000\n");
    transfer(&lab.netns("second")?, (PEER, PORT), 1 << 20)?;

    agent.stop()?;
    agent.set_settings("mtu: {eni: 1500, pod: 9001}")?;
    agent.spawn()?;
    eventually("the agent to serve, but to halt a rollout", || {
        let (status, reason) = agent.get(9712, "/readyz")?;
        ensure!(status == 503 && reason.contains("1500") && reason.contains("9001"), "{reason}");
        Ok(())
    })?;
    assert_eq!(mtu_of_new_pod("third")?, "4000\n");
    Ok(())
}
