//! A node that an IPv6 aws-node has set up, with its pods running.

use podlane_tests::{
    Baseline, Connection, Echo, Family, Pod, Protocol, Result, Stream, TestLab, ensure, eventually,
    forwarded,
};
use serde_json::json;

use crate::{INTERNET, PEER, PORT, await_status, is_seen_as, nodes};

/// Gives pods the second veth, the rules and the checkpoint that aws-node would.
fn add_egress(lab: &TestLab, pods: &[Pod]) -> Result<()> {
    let node = lab.ip("node1")?;
    for (Pod { name, .. }, number) in pods.iter().zip(2..) {
        let (link, ip, chain) =
            (format!("veth{number}"), format!("169.254.172.{number}"), format!("CNI-E4-{number}"));
        let script = format!(
            "ip link add {link} mtu 9001 up type veth peer v4if0 mtu 9001 netns {name}
            ip address add 169.254.172.1/32 dev {link}
            ip route add {ip} dev {link}
            ip -n {name} link set v4if0 up
            ip -n {name} address add {ip}/22 dev v4if0
            ip -n {name} route add default via 169.254.172.1
            iptables -t nat -N {chain}
            iptables -t nat -A {chain} -j SNAT --to-source {node} --random-fully
            iptables -t nat -A POSTROUTING -s {ip} -j {chain}"
        );
        lab.sh("node1", &script)?;
    }
    let entry = |pod: &Pod| {
        let metadata = json!({"k8sPodNamespace": "default", "k8sPodName": pod.name});
        json!({"networkName": "aws-cni", "containerID": pod.container_id, "ifName": "eth0", "ipv6": pod.ip, "metadata": metadata})
    };
    let allocations: Vec<_> = pods.iter().map(entry).collect();
    let checkpoint = json!({"version": "vpc-cni-ipam/1", "allocations": allocations});
    let script = format!(
        "echo 1 >/proc/sys/net/ipv4/ip_forward
        iptables -I FORWARD -d 169.254.172.0/22 -m conntrack --ctstate NEW -j REJECT \\
            -m comment --comment 'Block Node Local Pod access via IPv4'
        mkdir -p /var/run/aws-node
        echo '{checkpoint}' >/var/run/aws-node/ipam.json"
    );
    lab.sh("node1", &script).map(drop)
}

#[test]
fn its_pods_keep_their_connections_in_both_families() -> Result<()> {
    let lab = TestLab::up(nodes(1).no_agent())?;
    let (aws_node, agent) = (Baseline::install_in(Family::V6, &lab, "node1")?, lab.agent("node1")?);
    let pods = [aws_node.add_pod("web")?, aws_node.add_pod("client")?];
    add_egress(&lab, &pods)?;
    let ([web, client], node) = (&pods, lab.ip("node1")?);
    let _servers = [Echo::start(&web.netns, PORT)?, Echo::start(&lab.netns("internet")?, PORT)?];
    let (outside, by_ipv4) = ((INTERNET, PORT), (podlane_tests::INTERNET, PORT));
    let streams = [
        Stream::start(&client.netns, Protocol::Tcp, (web.ip, PORT))?,
        Stream::start(&lab.netns("peer")?, Protocol::Tcp, (web.ip, PORT))?,
        Stream::start(&client.netns, Protocol::Tcp, outside)?,
        Stream::start(&client.netns, Protocol::Tcp, by_ipv4)?,
    ];
    let idle = Connection::open(&web.netns, Protocol::Tcp, by_ipv4)?;
    let source = idle.round_trip()?.source;

    agent.set_settings("ipFamily: ipv4")?;
    agent.spawn()?;
    await_status(&lab, "node1", "aws-node's pods have IPv6 addresses")?;
    agent.stop()?;
    agent.set_settings("{}")?;
    agent.start()?;
    eventually("aws-node's SNAT to be unhooked", || {
        ensure!(!lab.sh("node1", "iptables -t nat -S POSTROUTING")?.contains("CNI-E4"), "hooked");
        Ok(())
    })?;
    assert_eq!(idle.round_trip()?.source, source, "an open connection keeps its port");
    for stream in streams {
        assert!(stream.finish()? > 0);
    }
    is_seen_as(&client.netns, by_ipv4, node)?;
    let before = forwarded(&lab.netns("node1")?)?;
    is_seen_as(&lab.netns("peer")?, (web.ip, PORT), PEER)?;
    assert!(forwarded(&lab.netns("node1")?)? - before < 6, "new IPv6 connections skip the stack");

    let fresh = lab.add_pod("node1", "fresh")?;
    is_seen_as(&fresh.netns, (web.ip, PORT), fresh.ip)?;
    is_seen_as(&fresh.netns, by_ipv4, node)?;
    is_seen_as(&web.netns, by_ipv4, node)?;
    assert_eq!(lab.node("node1")?.enis[0].ipv6_prefixes.len(), 1);

    pods.iter().try_for_each(|pod| lab.del_pod(&pod.name))?;
    eventually("aws-node's links and rules to go", || {
        let left = lab.sh("node1", "iptables-save; ip -6 rule; ip -brief link")?;
        let signs = ["CNI-E4", "Block Node", "512:\tfrom all to", "veth2", "veth3"];
        ensure!(!signs.iter().any(|sign| left.contains(sign)), "{left}");
        Ok(())
    })?;
    // Until now, aws-node's rule in FORWARD has kept IPv4 on the stack.
    await_status(&lab, "node1", "fast path on")
}
