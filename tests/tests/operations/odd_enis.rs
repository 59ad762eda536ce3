//! Nodes on which aws-node has left pods on unusual ENIs, or a trunk.

use std::net::IpAddr;

use podlane_tests::*;
use serde_json::json;

use crate::podlane;

const PORT: u16 = 80;
const INSTANCE_TAG: &str = "node.k8s.amazonaws.com/instance_id";

/// Attaches an ENI as aws-node would, and returns it with the name of its link.
fn attach(lab: &TestLab, spec: EniSpec) -> Result<(EniStatus, String)> {
    let id = lab.fault(Fault::AddEni(spec.tag(INSTANCE_TAG, &lab.node("node1")?.instance_id)))?;
    let eni = lab.node("node1")?.enis.into_iter().find(|eni| Some(&eni.id) == id.as_ref());
    let eni = eni.context("it is not attached")?;
    let link = eni.link.clone().context("it has no link")?;
    lab.sh("node1", &format!("ip link set {link} mtu 9001 up"))?;
    Ok((eni, link))
}

/// Gives a pod's address the rule and the table that aws-node has for an ENI on a further card.
fn route_by_card(lab: &TestLab, card: usize, kind: &str) -> Result<IpAddr> {
    let (eni, link) =
        attach(lab, EniSpec { card, ..EniSpec::on("node1").interface_type(kind).addresses(1) })?;
    let (own, pod, table) = (eni.primary_ip, eni.addresses[0], 10_000 + 100 * card);
    let script = format!(
        "echo 2 >/proc/sys/net/ipv4/conf/{link}/rp_filter; ip address add {own}/19 dev {link} noprefixroute
        ip route add 10.0.0.1 dev {link} table {table}; ip route add default via 10.0.0.1 table {table}
        ip rule add priority 1536 from {pod} table {table}"
    );
    lab.sh("node1", &script).map(|_| pod)
}

fn write_checkpoint(lab: &TestLab, file: &str, pods: &[(&Pod, IpAddr)]) -> Result<()> {
    let entry = |&(pod, address): &(&Pod, IpAddr)| {
        let (family, metadata) = (
            Family::of(address).pick("ipv4", "ipv6"),
            json!({"k8sPodNamespace": "default", "k8sPodName": pod.name}),
        );
        json!({"containerID": pod.container_id, "ifName": "eth0", family: address, "metadata": metadata})
    };
    let checkpoint = json!({"version": "vpc-cni-ipam/1", "allocations": pods.iter().map(entry).collect::<Vec<_>>()});
    lab.sh(
        "node1",
        &format!("mkdir -p /var/run/aws-node; echo '{checkpoint}' >/var/run/aws-node/{file}"),
    )
    .map(drop)
}

/// The agent must name the obstacle, and change nothing.
fn is_refused(lab: &TestLab, settings: &str, words: &str) -> Result<()> {
    let agent = lab.agent("node1")?;
    agent.set_settings(settings)?;
    agent.spawn()?;
    eventually(words, || {
        let (_, said) = podlane(lab, "status")?;
        ensure!(said.contains(words), said);
        Ok(())
    })?;
    ensure!(!lab.sh("node1", "ls /etc/cni/net.d /sys/fs/bpf || true")?.contains("podlane"));
    agent.stop()
}

/// Takes the node over while `peer` talks to each address, and then checks both directions anew.
fn keep_their_network(lab: &TestLab, settings: &str, pods: &[(&Pod, IpAddr)]) -> Result<()> {
    let (agent, peer) = (lab.agent("node1")?, lab.netns("peer")?);
    let _server = Echo::start(&peer, PORT)?;
    let talk = |&(_, address): &(_, IpAddr)| {
        eventually("the pod", || Stream::start(&peer, Protocol::Tcp, (address, PORT)))
    };
    let streams = pods.iter().map(talk).collect::<Result<Vec<_>>>()?;
    agent.set_settings(settings)?;
    agent.start()?;
    eventually("aws-node's rules to go", || {
        let rules = lab.sh("node1", "ip rule; ip -6 rule")?;
        ensure!(!rules.contains("1536:"), rules);
        Ok(())
    })?;
    for (stream, &(pod, address)) in streams.into_iter().zip(pods) {
        ensure!(stream.finish()? > 0);
        Connection::once(&peer, Protocol::Tcp, (address, PORT))?;
        let to = (Family::of(address).twin(PEER), PORT);
        Connection::open_from(&pod.netns, (address, 0).into(), Protocol::Tcp, to)?.round_trip()?;
    }
    Ok(())
}

#[test]
fn pods_on_further_cards_are_taken_over_by_their_own_cards() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).instance_type("p4d.24xlarge").no_agent())?;
    let aws_node = Baseline::install(&lab, "node1")?;
    lab.fault(Fault::AddEni(EniSpec {
        card: 1,
        ..EniSpec::on("node1").interface_type("efa-only")
    }))?;
    // The first card has had no address left for this pod.
    let plain = aws_node.add_pod_at(route_by_card(&lab, 3, "interface")?, "plain".into())?;
    // This one's first further interface is on the third card, since the second has no IP.
    let (trainer, further) = (aws_node.add_pod("trainer")?, route_by_card(&lab, 2, "efa")?);
    let script = format!(
        "ip link add enifurther address 02:00:00:00:00:01 mtu 9001 up type veth peer mNicIf1 mtu 9001 netns trainer
        ip route add {further} dev enifurther; ip rule add priority 512 to {further} table main
        ip -n trainer -batch - <<END
link set mNicIf1 up
address add {further} dev mNicIf1
neighbour add 169.254.1.2 lladdr 02:00:00:00:00:01 dev mNicIf1
route add default via 169.254.1.2 dev mNicIf1 onlink table 1
rule add from {further} table 1
END"
    );
    lab.sh("node1", &script)?;
    let pods = [(&trainer, trainer.ip), (&trainer, further), (&plain, plain.ip)];
    for (file, pod) in ["ipam.json", "ipam-nic-2.json", "ipam-nic-3.json"].into_iter().zip(pods) {
        write_checkpoint(&lab, file, &[pod])?;
    }
    let _servers = [Echo::start(&plain.netns, PORT)?, Echo::start(&trainer.netns, PORT)?];
    is_refused(&lab, "{}", "is on a further network card; set multiNic")?;
    keep_their_network(&lab, "multiNic: true", &pods)?;
    let listed = lab.podlane("node1", &["pods"])?;
    assert_eq!(crate::find(&listed, "pod", "default/plain")?["network_card"], 3);
    lab.del_pod("trainer")?;
    eventually("both its addresses to be released", || {
        ensure!(lab.held_addresses("node1")? == [plain.ip]);
        Ok(())
    })
}

#[test]
fn pods_of_an_ipv6_prefix_on_a_secondary_eni_keep_it_and_new_ones_share_it() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).ip_family(Families::Ipv6).no_agent())?;
    let aws_node = Baseline::install_in(Family::V6, &lab, "node1")?;
    let unwanted = lab.node("node1")?.enis[0].ipv6_prefixes[0];
    lab.fault(Fault::RemoveAddress { address: unwanted.addr() })?;
    let (eni, link) = attach(&lab, EniSpec::on("node1"))?;
    let prefix = lab.fault(Fault::AddIpv6Prefix { eni: eni.id.clone() })?.context("no prefix")?;
    let address = prefix.replace("/80", "7").parse()?;
    let script = format!(
        "ip route add ::/0 via fe80:ec2::1 dev {link} table 2; ip -6 rule add priority 1536 from {address} table 2"
    );
    lab.sh("node1", &script)?;
    let web = aws_node.add_pod_at(address, "web".into())?;
    write_checkpoint(&lab, "ipam.json", &[(&web, web.ip)])?;
    let _server = Echo::start(&web.netns, PORT)?;

    let hands_off = |value| Fault::Tag {
        resource: eni.id.clone(),
        key: "node.k8s.amazonaws.com/no_manage".into(),
        value,
    };
    lab.fault(hands_off(Some("true".into())))?;
    is_refused(&lab, "{}", "is in no prefix that podlane uses")?;
    lab.fault(hands_off(None))?;
    keep_their_network(&lab, "{}", &[(&web, web.ip)])?;
    let fresh = lab.add_pod("node1", "fresh")?;
    ping(&lab.netns("peer")?, fresh.ip)?;
    assert!(lab.node("node1")?.enis[0].ipv6_prefixes.is_empty());

    // The stack must choose that ENI too.
    lab.agent("node1")?.set_settings("datapath: {fastPath: false}")?;
    eventually("the stack to carry it", || {
        ensure!(lab.podlane("node1", &["status"])?["datapath"]["fast_path"] == false);
        ping(&lab.netns("peer")?, fresh.ip).map(drop)
    })
}

#[test]
fn a_node_is_not_taken_over_while_a_pods_address_is_on_no_eni() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let web = Baseline::install(&lab, "node1")?.add_pod("web")?;
    write_checkpoint(&lab, "ipam.json", &[(&web, web.ip)])?;
    lab.fault(Fault::RemoveAddress { address: web.ip })?;
    is_refused(&lab, "{}", "default/web would lose its network")
}

#[test]
fn a_trunk_is_brought_up_although_pods_have_no_security_groups() -> Result<()> {
    for families in [Families::Ipv4, Families::Ipv6] {
        let lab = TestLab::up(Spec::workers(1).ip_family(families).no_agent())?;
        lab.fault(Fault::AddTrunk { node: "node1".into() })?;
        let link = lab.node("node1")?.enis.remove(1).link.context("it has no link")?;
        lab.agent("node1")?.start()?;
        eventually("the trunk to be up", || {
            lab.sh("node1", &format!("ip link show up | grep {link}"))
        })?;
    }
    Ok(())
}
