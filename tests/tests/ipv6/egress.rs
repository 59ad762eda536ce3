//! Connections in the family of which a pod has no address of its own.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use podlane_tests::{
    Connection, Context, Echo, Family, INTERNET, PEER, Pod, Protocol, Result, Spec, TestLab,
    forwarded, in_parallel, ping, transfer,
};
use rustix::net::sockopt;

use crate::{PORT, is_seen_as, nodes};

/// Runs `test` with the family of the egress, on nodes whose pods have the other.
fn in_both(test: impl Fn(&TestLab, Family) -> Result<()>) -> Result<()> {
    let spec = Spec::workers(2).ip_family(podlane_tests::Families::Dual);
    test(&TestLab::up(nodes(2))?, Family::V4).context("IPv4 egress")?;
    let lab = TestLab::up(spec.settings("{ipFamily: ipv4, otherFamilyEgress: true}"))?;
    test(&lab, Family::V6).context("IPv6 egress")
}

fn egress_address(lab: &TestLab) -> Result<IpAddr> {
    Ok(serde_json::from_value(lab.podlane("node1", &["pods"])?[0]["egress_address"].take())?)
}

/// The metadata service sends its tokens with a hop limit of 1, as this server does. No pod may get them.
/// <https://github.com/aws/containers-roadmap/issues/2440>
fn answer_arrives(lab: &TestLab, pod: &Pod, to: IpAddr, hops: u8) -> Result<bool> {
    let server = lab.netns("peer")?.enter(|| Ok(UdpSocket::bind((to, 53))?))?;
    match to {
        IpAddr::V4(_) => server.set_ttl(hops.into())?,
        IpAddr::V6(_) => sockopt::set_ipv6_unicast_hops(&server, Some(hops))?,
    }
    let client = pod.netns.enter(|| Ok(UdpSocket::bind((Family::of(to).any(), 0))?))?;
    server.set_read_timeout(Some(podlane_tests::PATIENCE))?;
    client.set_read_timeout(Some(Duration::from_secs(2)))?;
    client.send_to(b"a token, please", (to, 53))?;
    server.send_to(b"a token", server.recv_from(&mut [0; 64])?.1)?;
    Ok(client.recv(&mut [0; 64]).is_ok())
}

#[test]
fn it_leaves_from_the_nodes_address_and_nothing_comes_in() -> Result<()> {
    in_both(|lab, family| {
        let (pod, other) = (lab.add_pod("node1", "web")?, lab.add_pod("node1", "other")?);
        assert!(family.find(pod.ips.clone()).is_none(), "the result has {:?}", pod.ips);
        let (node, before) = (lab.ip_in(family, "node1")?, forwarded(&lab.netns("node1")?)?);
        for host in ["internet", "peer", "node2"] {
            let to = (lab.ip_in(family, host)?, PORT);
            let _server = Echo::start(&lab.netns(host)?, PORT)?;
            is_seen_as(&pod.netns, to, node)?;
            transfer(&pod.netns, to, 2_000_000)?;
            ping(&pod.netns, to.0)?;
        }
        assert_eq!(forwarded(&lab.netns("node1")?)?, before, "none of it crosses the stack");
        ping(&pod.netns, node)?;

        let to = family.twin(PEER);
        assert!(!answer_arrives(lab, &pod, to, 1)? && answer_arrives(lab, &pod, to, 2)?);

        lab.del_pod("other")?;
        let (private, _server) = (egress_address(lab)?, Echo::start(&pod.netns, PORT)?);
        let other = lab.add_pod("node1", &other.name)?;
        let attempt = Connection::open(&other.netns, Protocol::Udp, (private, PORT))?;
        attempt.socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        assert!(attempt.round_trip().is_err(), "another pod reaches {private}");
        let rule = "chain in { type filter hook prerouting priority 0; meta mark set 0x1bd20; }";
        lab.sh("node1", &format!("nft 'table inet vpn {{ {rule}; }}'"))?;
        assert!(attempt.round_trip().is_err(), "a mark takes another pod to {private}");
        Ok(())
    })
}

#[test]
fn it_can_be_turned_off_with_aws_nodes_variables() -> Result<()> {
    let lab = TestLab::up(nodes(1).no_agent())?;
    let agent = lab.agent("node1")?;
    agent.set_env([
        ("ENABLE_IPv6", "true"),
        ("ENABLE_IPv4", "false"),
        ("ENABLE_V4_EGRESS", "false"),
    ])?;
    agent.start()?;
    ping(&lab.add_pod("node1", "web")?.netns, crate::PEER)?;
    assert_eq!(lab.sh("web", "ip -4 address show dev eth0; ip -4 route")?, "");
    Ok(())
}

/// A new pod gets the egress address of one whose namespace lingers. Under aws-node, it had no route.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/3702>
#[test]
fn under_churn_every_pod_reaches_the_internet() -> Result<()> {
    let lab = TestLab::up(nodes(1))?;
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    for round in 0..5 {
        let visit = |number: usize| {
            let pod = lab.add_pod("node1", &format!("pod{round}-{number}"))?;
            Connection::once(&pod.netns, Protocol::Udp, (INTERNET, PORT))?;
            lab.cni("DEL", &pod).map(drop)
        };
        in_parallel(0..8, visit).into_iter().collect::<Result<()>>()?;
        // An agent hands the addresses out in turn, and a new one begins with the first again.
        lab.agent("node1")?.kill()?;
        lab.agent("node1")?.start()?;
    }
    assert_eq!(lab.held_addresses("node1")?.len(), 0);
    Ok(())
}
