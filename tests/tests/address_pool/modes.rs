//! Prefixes, custom networking, discovered subnets, and ENIs that belong to others.

use podlane_tests::*;

use crate::support::*;

const PREFIXES: &str = "pool: {prefixDelegation: true, warmIps: 0}";
const ROLE_TAG: &str = "kubernetes.io/role/cni";

fn is_in_a_prefix(lab: &TestLab, pod: &Pod) -> Result<bool> {
    Ok(lab.node(&pod.node)?.prefixes().iter().any(|prefix| prefix.contains(&pod.ip)))
}

fn eni_of(lab: &TestLab, pod: &Pod) -> Result<EniStatus> {
    lab.node(&pod.node)?.eni_of(pod.ip).cloned().context("no ENI has the pod's address")
}

#[test]
fn prefix_delegation_is_switched_on_and_off_while_pods_run() -> Result<()> {
    let lab = one_node("m5.large", ON_DEMAND)?;
    let agent = lab.agent("node1")?;
    lab.add_pod("node1", "single")?;

    agent.set_settings(&with_short_cooldown("pool: {prefixDelegation: true, warmPrefixes: 1}"))?;
    settles_at(&lab, "node1", 1, 1 + 16)?;
    // All sixteen addresses of a prefix carry traffic, the first and the last too.
    let pods = add_pods(&lab, "node1", "pod", 16)?;
    assert!(pods.iter().all(|pod| is_in_a_prefix(&lab, pod).unwrap()));
    settles_at(&lab, "node1", 1, 1 + 32)?;

    agent.set_settings(&with_short_cooldown(ON_DEMAND))?;
    settles_at(&lab, "node1", 1, 1 + 16)?;
    all_pods_work(&lab)?;
    del_pods(&lab, &pods)?;
    settles_at(&lab, "node1", 1, 1)
}

#[test]
fn single_addresses_stand_in_where_there_are_no_prefixes() -> Result<()> {
    let spec = Spec::workers(1).node(NodeSpec::new("xen").instance_type("t2.medium"));
    let spec = spec.subnet(SubnetSpec::new("main", "10.0.0.0/24"));
    let lab = TestLab::up(spec.settings(&with_short_cooldown(PREFIXES)))?;
    assert!(!is_in_a_prefix(&lab, &lab.add_pod("xen", "on-xen")?)?);

    lab.fault(Fault::FragmentSubnet { subnet: "main".into() })?;
    assert!(!is_in_a_prefix(&lab, &lab.add_pod("node1", "fragmented")?)?);

    lab.fault(Fault::FreeSubnet { subnet: "main".into() })?;
    let mut number = 0;
    eventually("a pod to get an address in a prefix", || {
        number += 1;
        let pod = lab.add_pod("node1", &format!("pod-{number}"))?;
        if !is_in_a_prefix(&lab, &pod)? {
            std::thread::sleep(std::time::Duration::from_secs(2));
            bail!("{} is a single address", pod.ip);
        }
        Ok(())
    })?;
    all_pods_work(&lab)
}

#[test]
fn a_profile_puts_pods_in_a_subnet_that_was_added_after_the_node_started() -> Result<()> {
    let spec = Spec::workers(2).security_group("pods");
    let lab = TestLab::up(spec.settings(&with_short_cooldown(ON_DEMAND)))?;
    let plain = lab.add_pod("node2", "plain")?;
    lab.fault(Fault::AddVpcRange { cidr: "100.64.0.0/16".parse()? })?;
    lab.fault(Fault::AddSubnet(SubnetSpec::new("near", "100.64.0.0/24")))?;
    lab.fault(Fault::AddSubnet(SubnetSpec::new("far", "100.64.16.0/20").zone("us-west-2b")))?;
    let (far, near, group) = (subnet_id("far"), subnet_id("near"), security_group_id("pods"));
    let pool = format!("{{warmIps: 1, subnets: [{far}, {near}], securityGroups: [{group}]}}");
    lab.agent("node1")?
        .set_settings(&with_short_cooldown(&format!("profiles: [{{name: own, pool: {pool}}}]")))?;
    settles_at(&lab, "node1", 2, 1)?;

    let pod = lab.add_pod("node1", "custom")?;
    let eni = eni_of(&lab, &pod)?;
    assert_eq!((eni.subnet_id, eni.security_groups), (near, vec![group]));
    let _echo = Echo::start(&plain.netns, 80)?;
    assert_eq!(Connection::once(&pod.netns, Protocol::Tcp, (plain.ip, 80))?.source.ip(), pod.ip);
    ping(&pod.netns, INTERNET)?;
    all_pods_work(&lab)
}

#[test]
fn a_full_subnet_spills_into_one_that_is_tagged_for_this_cluster() -> Result<()> {
    let offered = |name, range| SubnetSpec::new(name, range).tag(ROLE_TAG, "1");
    let reserved = |cluster| format!("cni.networking.k8s.aws/cluster/{cluster}");
    let spec = Spec::workers(1)
        .subnet(SubnetSpec::new("main", "10.0.0.0/26"))
        .subnet(offered("ours", "10.0.1.0/25").tag(&reserved("lab"), "shared"))
        .subnet(offered("theirs", "10.0.2.0/24").tag(&reserved("another"), "shared"))
        .subnet(offered("far", "10.0.3.0/24").zone("us-west-2b"))
        .subnet(SubnetSpec::new("withheld", "10.0.4.0/24").tag(ROLE_TAG, "0"))
        .subnet(SubnetSpec::new("untagged", "10.0.5.0/24"));
    let lab =
        TestLab::up(spec.env("CLUSTER_NAME", "lab").settings(&with_short_cooldown(ON_DEMAND)))?;
    lab.fault(Fault::FillSubnet { subnet: "main".into(), leave: 1 })?;
    assert_eq!(eni_of(&lab, &lab.add_pod("node1", "last")?)?.subnet_id, subnet_id("main"));
    assert_eq!(eni_of(&lab, &lab.add_pod("node1", "spilt")?)?.subnet_id, subnet_id("ours"));
    all_pods_work(&lab)
}

#[test]
fn enis_of_others_take_a_slot_and_are_left_alone() -> Result<()> {
    let nodes = [
        NodeSpec::new("crowded").instance_type("m5.xlarge"),
        NodeSpec::new("cards").instance_type("p5.48xlarge"),
    ];
    let lab = TestLab::up(Spec::of(nodes).settings(&with_short_cooldown(ON_DEMAND)))?;
    let hidden = EniSpec::on("crowded").tag("node.k8s.amazonaws.com/no_manage", "true");
    let specs = [
        hidden.addresses(2),
        EniSpec::on("crowded").interface_type("trunk"),
        EniSpec::on("crowded").addresses(2),
        EniSpec { card: 1, ..EniSpec::on("cards").interface_type("efa") },
    ];
    let ids = specs.into_iter().map(|spec| add_eni(&lab, spec)).collect::<Result<Vec<_>>>()?;

    let pods = add_pods(&lab, "crowded", "pod", 14)?;
    eventually("the agent to find that no slot is left", || {
        let message = refusal(&lab, "crowded")?;
        ensure!(message.contains("ENI limit"), "{message}");
        Ok(())
    })?;
    del_pods(&lab, &pods)?;
    settles_at(&lab, "crowded", 4, 4)?;
    only_detached(&lab, &[])?;

    // The default card of a p5.48xlarge takes two ENIs, whatever the other 31 cards hold.
    lab.agent("cards")?.set_settings("pool: {warmIps: 500}")?;
    settles_at(&lab, "cards", 3, 2 * 49)?;
    for call in lab.calls()?.iter().filter(|call| call.is_mutating()) {
        assert!(!call.parameters.values().any(|value| ids.contains(value)), "{call:?}");
    }
    Ok(())
}
