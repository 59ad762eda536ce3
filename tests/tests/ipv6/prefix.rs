//! The /80, and the instances that can have one.

use podlane_tests::{
    Calls, Context, EniSpec, Families, Fault, NodeSpec, Result, Spec, SubnetSpec, TestLab, ensure,
    eventually, ping,
};

use crate::{PEER, await_status, nodes};

const ASSIGN: &str = "AssignIpv6Addresses";

fn prefixes(lab: &TestLab) -> Result<usize> {
    Ok(lab.node("node1")?.enis[0].ipv6_prefixes.len())
}

fn await_prefix(lab: &TestLab) -> Result<()> {
    eventually("the prefix", || (prefixes(lab)? > 0).then_some(()).context("there is none"))
}

/// A lab of this family grants only the policy that podlane ships for it. aws-node crashed without
/// `DescribeSubnets`.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/3704>
#[test]
fn the_short_policy_is_enough_and_a_denied_assign_is_named() -> Result<()> {
    let lab = TestLab::up(nodes(1).no_agent())?;
    lab.fault(Fault::Deny(Calls::to(ASSIGN)))?;
    lab.agent("node1")?.spawn()?;
    await_status(&lab, "node1", "ec2:AssignIpv6Addresses")?;
    lab.fault(Fault::Clear)?;
    lab.agent("node1")?.wait_until_ready()?;

    // An m5.large has room for 27 pods in IPv4.
    let pods = (0..40).map(|number| lab.add_pod("node1", &format!("pod{number}")));
    let (pods, node) = (pods.collect::<Result<Vec<_>>>()?, lab.node("node1")?);
    assert_eq!((node.enis.len(), node.addresses().len(), prefixes(&lab)?), (1, 0, 1));
    assert!(pods.iter().all(|pod| pod.ips == [pod.ip] && node.eni_of(pod.ip).is_some()));
    let calls = lab.calls()?;
    let mut refused = calls.iter().filter(|call| call.error.is_some() && call.action != ASSIGN);
    assert_eq!(refused.next().map(|call| &call.action), None);
    Ok(())
}

#[test]
fn the_short_policy_finds_the_trunk_beside_an_eni_in_another_subnet() -> Result<()> {
    let spec = nodes(1).subnet(SubnetSpec::new("other", "10.0.64.0/20"));
    let lab = TestLab::up(spec.no_agent())?;
    lab.fault(Fault::AddEni(EniSpec { subnet: "other".into(), ..EniSpec::on("node1") }))?;
    lab.fault(Fault::AddEni(EniSpec::on("node1").interface_type("trunk")))?;
    let agent = lab.agent("node1")?;
    agent.set_settings("{ipFamily: ipv6, podSecurityGroups: {enabled: true}}")?;
    agent.start()?;
    await_status(&lab, "node1", "Trunk")?;
    assert!(lab.podlane("node1", &["status"])?["trunk"].is_object());
    Ok(())
}

#[test]
fn a_lost_reply_or_a_crash_brings_no_second_prefix() -> Result<()> {
    for crashes in [false, true] {
        let lab = TestLab::up(nodes(1).no_agent())?;
        let (agent, calls) = (lab.agent("node1")?, Calls::to(ASSIGN));
        lab.fault(Fault::DescribeLag { millis: 3000 })?;
        lab.fault(if crashes { Fault::StallReply(calls) } else { Fault::LoseReply(calls) })?;
        agent.spawn()?;
        await_prefix(&lab)?;
        if crashes {
            agent.kill()?;
            agent.spawn()?;
        }
        agent.wait_until_ready()?;
        ping(&lab.add_pod("node1", "web")?.netns, PEER)?;
        assert_eq!(prefixes(&lab)?, 1);
    }
    Ok(())
}

#[test]
fn pods_keep_their_addresses_when_the_ledger_is_lost() -> Result<()> {
    for families in [Families::Ipv6, Families::Dual] {
        let lab = TestLab::up(Spec::workers(1).ip_family(families))?;
        let (pod, agent) = (lab.add_pod("node1", "web")?, lab.agent("node1")?);
        let listed = || {
            let row = lab.podlane("node1", &["pods"])?[0].take();
            anyhow::Ok(["pod", "addresses", "egress_address"].map(|field| row[field].clone()))
        };
        let before = listed()?;
        for script in ["true", "rm /run/podlane/ledger.json"] {
            agent.kill()?;
            lab.sh("node1", script)?;
            agent.start()?;
            assert_eq!(listed()?, before);
            ping(&pod.netns, PEER)?;
            ping(&pod.netns, podlane_tests::PEER)?;
        }
        assert_eq!(prefixes(&lab)?, 1);
    }
    Ok(())
}

/// aws-node crashed on bare metal and on Xen.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1929>
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1935>
#[test]
fn bare_metal_works_and_what_cannot_have_ipv6_is_refused_by_name() -> Result<()> {
    let old = SubnetSpec { ipv4_only: true, ..SubnetSpec::new("old", "10.0.32.0/19") };
    let machines = [
        NodeSpec::new("metal").instance_type("m5.metal"),
        NodeSpec::new("xen").instance_type("t2.medium"),
        NodeSpec::new("stranded").subnet("old"),
    ];
    let spec = Spec::of(machines).ip_family(Families::Ipv6).subnet(old);
    let lab = TestLab::up(spec.no_agent())?;
    lab.agent("metal")?.start()?;
    ping(&lab.add_pod("metal", "web")?.netns, PEER)?;
    let subnet = lab.node("stranded")?.enis[0].subnet_id.clone();
    for (node, cause) in [
        ("xen", "a t2.medium takes no prefixes".into()),
        ("stranded", format!("{subnet} has no IPv6 range")),
    ] {
        lab.agent(node)?.spawn()?;
        await_status(&lab, node, &cause)?;
        ensure!(lab.conflist(node).is_err(), "{node} offers a network");
    }
    Ok(())
}

/// Somebody else's ENI that had only IPv6 crashed aws-node.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/2386>
#[test]
fn an_eni_that_has_only_the_other_family_is_left_alone() -> Result<()> {
    let old = SubnetSpec { ipv4_only: true, ..SubnetSpec::new("old", "10.0.32.0/19") };
    let lab = TestLab::up(Spec::workers(2).ip_family(Families::Dual).subnet(old).no_agent())?;
    lab.fault(Fault::AddEni(EniSpec { subnet: "old".into(), ..EniSpec::on("node1") }))?;
    lab.fault(Fault::AddEni(EniSpec { ipv6_only: true, ..EniSpec::on("node2") }))?;
    lab.agent("node1")?.set_settings("ipFamily: ipv6")?;
    lab.agent("node2")?.set_settings("ipFamily: ipv4")?;
    for node in ["node1", "node2"] {
        lab.agent(node)?.start()?;
        let pod = lab.add_pod(node, &format!("{node}-web"))?;
        assert_eq!(pod.ip.is_ipv6(), node == "node1");
        ping(&pod.netns, podlane_tests::PEER)?;
        let foreign = &lab.node(node)?.enis[1];
        assert!(foreign.addresses.is_empty() && foreign.ipv6_prefixes.is_empty());
    }
    Ok(())
}
