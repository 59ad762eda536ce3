//! Taking over pods whose branch ENIs aws-node has set up, with real VLAN links.

use std::time::Duration;

use podlane_tests::{
    Context, Echo, EniStatus, Fault, Pod, Protocol, Result, Spec, Stream, TestLab, ensure, wait_for,
};

use crate::await_agent;

const FOR_PEER: u16 = 7;
const FOR_VPC: u16 = 8;

/// Does what aws-node's plugin does.
fn add_pod(
    lab: &TestLab,
    name: &str,
    trunk: &str,
    branch: &EniStatus,
    is_strict: bool,
) -> Result<Pod> {
    let (ip, mac, id) = (branch.primary_ip, &branch.mac, branch.vlan.context("it has no VLAN")?);
    let (vlan, table) = (format!("vlan.eth.{id}"), 100 + u32::from(id));
    let link = format!("{}{id}abc", if is_strict { "vlan" } else { "eni" });
    let routing = if is_strict {
        format!(
            "ip route add {ip} dev {link} table {table}
            ip rule add priority 10 iif {link} table {table}
            ip rule add priority 10 iif {vlan} table {table}"
        )
    } else {
        format!(
            "ip route add {ip} dev {link}
            ip rule add priority 512 to {ip} table main
            ip rule add priority 1536 from {ip} table {table}"
        )
    };
    let pod = Pod { ip, ..lab.add_sandbox("node1", name)? };
    let script = format!(
        "ip link add link {trunk} name {vlan} address {mac} up type vlan id {id}
        ip route add 10.0.0.1 dev {vlan} table {table}
        ip route add default via 10.0.0.1 dev {vlan} table {table}
        ip link add {link} address 02:00:00:00:00:01 mtu 9001 up type veth peer eth0 mtu 9001 netns {name}
        echo 0 | tee /proc/sys/net/ipv4/conf/{vlan}/rp_filter /proc/sys/net/ipv4/conf/{link}/rp_filter
        ip neighbour add 10.0.0.1 lladdr 02:a0:0a:00:00:01 dev {vlan}
        {routing}
        ip -n {name} link set eth0 up
        ip -n {name} address add {ip}/32 dev eth0
        ip -n {name} route add default via 169.254.1.1 dev eth0 onlink
        ip -n {name} neighbour add 169.254.1.1 lladdr 02:00:00:00:00:01 dev eth0"
    );
    lab.sh("node1", &script).map(|_| pod)
}

#[test]
#[ignore = "it needs VLAN links, and so runs in the stage linux-6.1"]
fn inherited_branch_pods_keep_their_connections_and_their_groups() -> Result<()> {
    let lab =
        TestLab::up(Spec::workers(1).no_agent().settings("podSecurityGroups: {enabled: true}"))?;
    let allow = vec![
        format!("10.100.0.0/24:{FOR_PEER}").parse()?,
        format!("10.0.0.0/16:{FOR_VPC}").parse()?,
    ];
    lab.fault(Fault::AddGroup { name: "db".into(), allow })?;
    lab.fault(Fault::AddTrunk { node: "node1".into() })?;
    for _ in 0..2 {
        lab.fault(Fault::AddBranch { node: "node1".into(), groups: vec!["db".into()] })?;
    }
    let trunk = lab.node("node1")?.enis[1].link.clone().context("the trunk has no link")?;
    let script = format!(
        "ip link set {trunk} mtu 9001 up
        echo 1 >/proc/sys/net/ipv4/ip_forward; echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter
        ip rule add priority 20 table local; ip rule del priority 0
        mkdir -p /var/run/aws-node; echo '{{}}' >/var/run/aws-node/ipam.json"
    );
    lab.sh("node1", &script)?;
    let (branches, peer, node) = (lab.status()?.branches, lab.netns("peer")?, lab.netns("node1")?);
    let strict = add_pod(&lab, "strict", &trunk, &branches[0], true)?;
    let standard = add_pod(&lab, "standard", &trunk, &branches[1], false)?;
    let (mut servers, mut streams) = (Vec::new(), Vec::new());
    for pod in [&strict, &standard] {
        servers.extend([Echo::start(&pod.netns, FOR_PEER)?, Echo::start(&pod.netns, FOR_VPC)?]);
        let pause = Duration::from_millis(200);
        streams.push(Stream::with_pause(&peer, Protocol::Tcp, (pod.ip, FOR_PEER), pause)?);
    }

    lab.agent("node1")?.spawn()?;
    await_agent(&lab)?;
    wait_for("aws-node's links and rules to go", Duration::from_mins(2), || {
        let left = lab.sh("node1", "ip link; ip rule")?;
        ensure!(
            !["vlan.eth.", "iif vlan", "1536:"].iter().any(|sign| left.contains(sign)),
            "{left}"
        );
        Ok(())
    })?;
    for stream in streams {
        assert!(stream.finish()? > 0);
    }
    let connects = |from: &podlane_tests::Netns, pod: &Pod, port| {
        let to = (pod.ip, port).into();
        from.enter(|| Ok(std::net::TcpStream::connect_timeout(&to, Duration::from_secs(3)).is_ok()))
    };
    for (from, pod, port, is_admitted) in [
        (&peer, &strict, FOR_PEER, true),
        (&peer, &standard, FOR_PEER, true),
        (&peer, &standard, FOR_VPC, false),
        (&node, &strict, FOR_VPC, true),
        (&node, &strict, FOR_PEER, false),
        (&node, &standard, FOR_PEER, true),
    ] {
        assert_eq!(connects(from, pod, port)?, is_admitted, "to {}:{port}", pod.name);
    }
    Ok(())
}
