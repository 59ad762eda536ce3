//! How many addresses a node holds, and how pods get them.

use std::collections::VecDeque;
use std::thread::sleep;
use std::time::Duration;

use podlane_tests::*;

use crate::support::*;

#[test]
fn an_m5_large_runs_exactly_27_pods_and_then_gives_its_enis_back() -> Result<()> {
    let lab = one_node("m5.large", "")?;
    let pods = add_pods(&lab, "node1", "pod", 27)?;
    all_pods_work(&lab)?;

    // If the agent expected EC2 to help, this ADD would wait until its deadline and then name EC2
    // as the cause.
    lab.fault(Fault::Stall(Calls::all()))?;
    assert_says(&refusal(&lab, "node1")?, &["ENI limit", "m5.large", "27"]);
    lab.fault(Fault::Clear)?;

    let node = lab.node("node1")?;
    for eni in &node.enis[1..] {
        assert_eq!(eni.tags["node.k8s.amazonaws.com/instance_id"], node.instance_id);
        assert_eq!(eni.security_groups, node.enis[0].security_groups);
    }
    del_pods(&lab, &pods)?;
    eventually("the spare ENIs to go", || {
        ensure!(lab.node("node1")?.enis.len() == 1, "they are attached");
        Ok(())
    })?;
    only_detached(&lab, &[])
}

#[test]
fn a_node_that_has_just_been_launched_fills_two_enis_unless_it_is_a_control_plane() -> Result<()> {
    let nodes = [NodeSpec::new("node1"), NodeSpec::control_plane("cp1")];
    let lab = TestLab::up(Spec::of(nodes.map(|node| NodeSpec { is_new: true, ..node })))?;
    eventually("the head start", || {
        let held = |node| anyhow::Ok(lab.node(node)?.addresses().len());
        ensure!((held("node1")?, held("cp1")?) == (18, 0));
        Ok(())
    })
}

#[test]
fn each_role_holds_its_own_pool_and_a_control_plane_none() -> Result<()> {
    let profiles = "profiles:
      - {name: gpu, match: {instanceTypes: ['p3*']}, pool: {warmIps: 5}}
      - {name: batch, match: {ec2Tags: {team: batch}}, pool: {warmEnis: 1}}";
    let nodes = [
        NodeSpec::control_plane("cp1"),
        NodeSpec::new("gpu").instance_type("p3dn.24xlarge"),
        NodeSpec::new("batch").tag("team", "batch"),
        NodeSpec::new("worker"),
    ];
    let lab = TestLab::up(Spec::of(nodes).settings(&with_short_cooldown(profiles)))?;
    for (node, addresses, why) in [
        ("cp1", 0, "EC2 tag k8s.io/role/control-plane"),
        ("gpu", 5, "instance type p3dn.24xlarge"),
        ("batch", 9, "EC2 tag team=batch"),
        ("worker", 2, "no other profile matches"),
    ] {
        settles_at(&lab, node, 1, addresses)?;
        assert_says(&lab.sh(node, "podlane status")?, &[why]);
    }

    let pod = lab.add_pod("cp1", "dns")?;
    assert_eq!(lab.node("cp1")?.addresses(), [pod.ip]);
    all_pods_work(&lab)?;
    lab.del_pod("dns")?;
    settles_at(&lab, "cp1", 1, 0)
}

#[test]
fn nodes_that_share_a_small_subnet_all_start_their_pods() -> Result<()> {
    // 48 pods and 8 ENIs take 56 of the subnet's 59 addresses, which leaves three to be spare.
    let spec = Spec::workers(4).subnet(SubnetSpec::new("main", "10.0.0.0/26"));
    let lab = TestLab::up(spec.settings("cooldownSeconds: 5"))?;
    for node in ["node1", "node2", "node3", "node4"] {
        add_pods(&lab, node, node, 12)?;
    }
    all_pods_work(&lab)
}

#[test]
fn a_burst_of_100_adds_is_served_in_few_calls() -> Result<()> {
    let spec = Spec::workers(1).instance_type("m5.4xlarge").env("WARM_IP_TARGET", "2");
    let lab = TestLab::up(spec)?;
    let pods = in_parallel(0..100, |n| lab.add_sandbox("node1", &format!("pod-{n}")));
    let pods = pods.into_iter().collect::<Result<Vec<_>>>()?;
    // EC2 is slower than the simulator, and what arrives during one call shares the next.
    lab.fault(Fault::Delay { calls: Calls::mutating(), millis: 1000 })?;
    let before = mutating_calls(&lab)?;
    let results = in_parallel(&pods, |pod| lab.cni("ADD", pod));
    let mut addresses = std::collections::BTreeSet::new();
    for result in results {
        addresses.insert(result?["ips"][0]["address"].to_string());
    }
    assert_eq!(addresses.len(), 100);
    // Nine of the calls create and attach the three ENIs that these pods need, and set them to be
    // deleted on termination.
    let calls = mutating_calls(&lab)? - before;
    assert!(calls <= 25, "{calls} calls");
    Ok(())
}

#[test]
fn cooling_addresses_do_not_count_as_free_under_churn() -> Result<()> {
    // The cooldown outlasts the test, so every pod needs an address that no other has had.
    let spec = Spec::workers(1).instance_type("m5.4xlarge").env("WARM_IP_TARGET", "2");
    let lab = TestLab::up(spec.env("IP_COOLDOWN_PERIOD", "600"))?;
    let (mut running, mut used) = (VecDeque::new(), Vec::new());
    for n in 0..15 {
        let pod = lab.add_pod("node1", &format!("pod-{n}"))?;
        assert!(!used.contains(&pod.ip), "{} was reused while it cooled", pod.ip);
        used.push(pod.ip);
        running.push_back(pod.name);
        if running.len() > 2 {
            lab.del_pod(&running.pop_front().unwrap())?;
        }
        // This is the pace of the churn: one pod a second.
        sleep(Duration::from_secs(1));
    }
    settles_at(&lab, "node1", 1, 15 + 2)
}
