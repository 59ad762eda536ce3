//! The agent under EC2's faults: refusals, lost replies, stale reads and stalled calls.

use ipnet::IpNet;
use podlane_tests::*;

use crate::support::*;

const ASSIGN: &str = "AssignPrivateIpAddresses";

#[test]
fn each_cause_of_a_failed_add_names_itself_and_passes() -> Result<()> {
    let names = ["denied", "throttled", "cut-off"];
    let spec = Spec::of(names.map(NodeSpec::new)).node(NodeSpec::new("dry").subnet("small"));
    let spec = spec.subnet(SubnetSpec::new("small", "10.0.32.0/28"));
    let lab = TestLab::up(spec.settings(&with_short_cooldown(ON_DEMAND)))?;
    lab.fault(Fault::Deny(Calls::to(ASSIGN).from("denied")))?;
    lab.fault(Fault::Throttle(Calls::to(ASSIGN).from("throttled")))?;
    lab.fault(Fault::Disconnect(Calls::all().from("cut-off")))?;
    lab.fault(Fault::FillSubnet { subnet: "small".into(), leave: 0 })?;

    let small = subnet_id("small");
    let causes = [
        ("denied", ["IAM denies", "ec2:AssignPrivateIpAddresses"]),
        ("throttled", ["throttling", "RequestLimitExceeded"]),
        ("cut-off", ["unreachable", "endpoint"]),
        ("dry", ["subnet full", &small]),
    ];
    let messages = in_parallel(&causes, |(node, _)| refusal(&lab, node));
    for ((_, words), message) in causes.iter().zip(messages) {
        assert_says(&message?, words);
    }

    lab.fault(Fault::Clear)?;
    lab.fault(Fault::FreeSubnet { subnet: "small".into() })?;
    for (node, _) in causes {
        eventually("an ADD to succeed", || lab.add_pod(node, &format!("on-{node}")))?;
    }
    all_pods_work(&lab)
}

#[test]
fn throttled_agents_converge_and_their_rollout_changes_nothing() -> Result<()> {
    let nodes = ["node1", "node2", "node3"];
    let lab = TestLab::up(Spec::workers(3).instance_type("t3.small").settings(ON_DEMAND))?;
    lab.fault(Fault::Throttle(Calls::mutating().times(9)))?;
    for node in nodes {
        lab.agent(node)?.set_settings("pool: {warmIps: 4}")?;
    }
    for node in nodes {
        settles_at(&lab, node, 2, 4)?;
        eventually("the new ENI to be tied to the instance", || {
            ensure!(lab.node(node)?.enis[1].delete_on_termination, "it is not");
            Ok(())
        })?;
    }

    let (mutating, all) = (mutating_calls(&lab)?, lab.calls()?.len());
    for node in nodes {
        lab.agent(node)?.stop()?;
        lab.agent(node)?.start()?;
    }
    eventually("each agent's sweep, the last call of its start", || {
        let sweeps = |call: &&Call| call.parameters.values().any(|value| value == "available");
        ensure!(lab.calls()?[all..].iter().filter(sweeps).count() >= nodes.len(), "not yet");
        Ok(())
    })?;
    assert_eq!(mutating_calls(&lab)?, mutating);
    Ok(())
}

#[test]
fn lost_replies_and_short_pages_neither_double_nor_leak_anything() -> Result<()> {
    let lab = one_node("t3.small", ON_DEMAND)?;
    lab.fault(Fault::ShortPages { items: 1 })?;
    for action in [ASSIGN, "Create*", "Attach*", "Modify*", "Unassign*", "Detach*", "Delete*"] {
        lab.fault(Fault::LoseReply(Calls::to(action).times(1)))?;
    }
    let pods = add_pods(&lab, "node1", "pod", 7)?;
    settles_at(&lab, "node1", 3, 7)?;
    all_pods_work(&lab)?;
    only_detached(&lab, &[])?;
    del_pods(&lab, &pods)?;
    settles_at(&lab, "node1", 1, 0)?;
    only_detached(&lab, &[])
}

#[test]
fn pods_start_although_descriptions_lag() -> Result<()> {
    let lab = one_node("t3.small", ON_DEMAND)?;
    lab.fault(Fault::DescribeLag { millis: 2000 })?;
    add_pods(&lab, "node1", "pod", 5)?;
    settles_at(&lab, "node1", 2, 5)?;
    all_pods_work(&lab)?;
    only_detached(&lab, &[])
}

#[test]
fn an_address_that_ec2_took_back_is_never_handed_out_whatever_imds_says() -> Result<()> {
    let lab = one_node("t3.small", "pool: {warmIps: 3}")?;
    settles_at(&lab, "node1", 1, 3)?;
    lab.fault(Fault::ImdsLag { millis: 0 })?;
    lab.fault(Fault::FreezeImds { node: "node1".into() })?;
    let agent = lab.agent("node1")?;
    agent.stop()?;
    let taken = lab.node("node1")?.addresses()[0];
    lab.fault(Fault::RemoveAddress { address: taken })?;
    lab.fault(Fault::FillSubnet { subnet: "main".into(), leave: 0 })?;
    agent.start()?;

    let pods = add_pods(&lab, "node1", "pod", 2)?;
    assert!(pods.iter().all(|pod| pod.ip != taken));
    assert_eq!(lab.podlane("node1", &["status"])?["pool"]["free"], 0);
    all_pods_work(&lab)
}

#[test]
fn an_eni_that_imds_omits_keeps_its_pods_across_a_restart() -> Result<()> {
    let lab = one_node("t3.small", ON_DEMAND)?;
    lab.fault(Fault::FreezeImds { node: "node1".into() })?;
    let (_, on_secondary) = lab.pods_on_two_enis("node1")?;
    let _echo = Echo::start(&on_secondary.netns, 80)?;
    let stream = Stream::start(&lab.netns("peer")?, Protocol::Udp, (on_secondary.ip, 80))?;
    lab.agent("node1")?.kill()?;
    lab.agent("node1")?.start()?;
    add_pods(&lab, "node1", "later", 2)?;
    stream.finish()?;
    settles_at(&lab, "node1", 2, 6)?;
    all_pods_work(&lab)
}

#[test]
fn an_address_on_its_way_back_to_ec2_is_not_given_out() -> Result<()> {
    let lab = one_node("t3.small", "pool: {warmIps: 3}")?;
    settles_at(&lab, "node1", 1, 3)?;
    lab.fault(Fault::Stall(Calls::to("Unassign*")))?;
    lab.agent("node1")?.set_settings(&with_short_cooldown("pool: {warmIps: 1}"))?;
    let release = eventually("the unassign call", || {
        lab.calls()?.into_iter().find(|call| call.action.starts_with("Unassign")).context("none")
    })?;

    let first = lab.add_pod("node1", "first")?;
    assert!(!release.parameters.values().any(|value| *value == first.ip.to_string()));
    let second = std::thread::scope(|scope| {
        let add = scope.spawn(|| lab.add_pod("node1", "second"));
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!(!add.is_finished(), "the second pod did not wait for a new address");
        lab.fault(Fault::Clear)?;
        add.join().unwrap()
    })?;
    settles_at(&lab, "node1", 1, 3)?;
    assert!(lab.node("node1")?.addresses().contains(&second.ip));
    all_pods_work(&lab)
}

#[test]
fn the_policy_that_is_scoped_to_the_cluster_allows_an_enis_whole_life() -> Result<()> {
    let settings = with_short_cooldown(&format!("clusterName: {CLUSTER_NAME}\n{ON_DEMAND}"));
    let spec = Spec::workers(1).instance_type("t3.micro").iam(Iam::Scoped);
    let lab = TestLab::up(spec.settings(&settings))?;
    del_pods(&lab, &add_pods(&lab, "node1", "pod", 2)?)?;
    settles_at(&lab, "node1", 1, 0)?;
    only_detached(&lab, &[])?;
    let denied = |call: &Call| call.error.as_deref() == Some("UnauthorizedOperation");
    assert!(!lab.calls()?.iter().any(denied));
    Ok(())
}

#[test]
fn a_spare_eni_that_is_removed_from_outside_is_replaced() -> Result<()> {
    let spec = Spec::workers(1).instance_type("t3.small");
    let lab = TestLab::up(spec.env("MINIMUM_IP_TARGET", "6"))?;
    add_pods(&lab, "node1", "before", 3)?;
    eventually("the spare ENI to be ready", || {
        let state = &lab.podlane("node1", &["status"])?["pool"]["enis"][1]["state"];
        ensure!(state == "ready", "it is {state}");
        Ok(())
    })?;
    let removed = lab.node("node1")?.enis.remove(1);
    lab.fault(Fault::RemoveEni { eni: removed.id.clone() })?;
    eventually("the agent to miss the ENI", || {
        let enis = &lab.podlane("node1", &["status"])?["pool"]["enis"];
        let is_trusted =
            |eni: &serde_json::Value| eni["id"] == removed.id && eni["state"] == "ready";
        ensure!(!enis.as_array().into_iter().flatten().any(is_trusted), "it has {enis}");
        Ok(())
    })?;
    lab.add_pod("node1", "after")?;
    all_pods_work(&lab)
}

#[test]
fn with_no_prefix_left_for_a_new_eni_pods_get_single_addresses() -> Result<()> {
    let spec = Spec::workers(1).subnet(SubnetSpec::new("pods", "10.0.32.0/24")).no_agent();
    let settings = format!("pool: {{prefixDelegation: true, subnets: [{}]}}", subnet_id("pods"));
    let lab = TestLab::up(spec.settings(&settings))?;
    lab.fault(Fault::FragmentSubnet { subnet: "pods".into() })?;
    lab.agent("node1")?.start()?;
    add_pods(&lab, "node1", "pod", 2)?;
    let refusals = lab
        .calls()?
        .into_iter()
        .filter(|call| call.error.as_deref() == Some("InvalidParameterValue"));
    assert!(refusals.count() > 0);
    all_pods_work(&lab)
}

#[test]
fn a_security_group_that_the_node_loses_is_taken_from_its_pods_too() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).instance_type("t3.small").security_group("strict"))?;
    lab.pods_on_two_enis("node1")?;
    lab.fault(Fault::SetSecurityGroup {
        eni: lab.node("node1")?.enis.remove(0).id,
        group: "strict".into(),
    })?;
    eventually("every ENI to follow", || {
        let enis = lab.node("node1")?.enis;
        ensure!(
            enis.iter().all(|eni| eni.security_groups == [security_group_id("strict")]),
            "{enis:?}"
        );
        Ok(())
    })
}

#[test]
fn an_eni_that_imds_has_not_numbered_yet_is_not_taken_for_the_primary() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).env("ENABLE_IMDS_ONLY_MODE", "true").no_agent())?;
    lab.fault(Fault::ImdsLag { millis: 0 })?;
    lab.fault(Fault::UnnumberImds { node: "node1".into() })?;
    add_eni(&lab, EniSpec::on("node1").addresses(1))?;
    lab.agent("node1")?.spawn()?;
    let await_enis = || {
        eventually("the ENIs", || {
            let enis = lab.podlane("node1", &["status"])?["pool"]["enis"].take();
            let indexes =
                enis.as_array().into_iter().flatten().map(|eni| eni["device_index"].to_string());
            Some(indexes.collect::<Vec<_>>())
                .filter(|all| !all.is_empty())
                .context("there are none")
        })
    };
    assert_eq!(await_enis()?, ["0"]);
    lab.fault(Fault::Clear)?;
    eventually("the second ENI", || {
        ensure!(await_enis()? == ["0", "1"]);
        Ok(())
    })
}

#[test]
fn the_modes_that_change_nothing_use_what_others_attach() -> Result<()> {
    let modes = ["DISABLE_NETWORK_RESOURCE_PROVISIONING", "ENABLE_IMDS_ONLY_MODE"];
    let outcomes = in_parallel(modes, |mode| {
        let spec = Spec::workers(1).env(mode, "true").env("CLUSTER_NAME", CLUSTER_NAME).no_agent();
        let lab = TestLab::up(spec.settings(&with_short_cooldown(ON_DEMAND)))?;
        lab.fault(Fault::ImdsLag { millis: 0 })?;
        lab.fault(Fault::AddAddresses {
            eni: lab.node("node1")?.enis.remove(0).id,
            count: 1,
            prefixes: false,
        })?;
        lab.agent("node1")?.start()?;
        lab.add_pod("node1", "first")?;
        assert_says(&refusal(&lab, "node1")?, &[mode]);
        add_eni(&lab, EniSpec::on("node1").addresses(2))?;
        eventually("the new ENI to be used", || lab.add_pod("node1", "second"))?;
        all_pods_work(&lab)?;
        assert_eq!((mutating_calls(&lab)?, lab.calls()?.is_empty()), (0, mode == modes[1]));
        Ok(())
    });
    outcomes.into_iter().collect()
}

#[test]
fn an_address_that_is_unassigned_from_outside_is_noticed_from_imds() -> Result<()> {
    for families in [Families::Ipv4, Families::Ipv6] {
        let lab = TestLab::up(Spec::workers(1).ip_family(families))?;
        let pod = lab.add_pod("node1", "web")?;
        eventually("the agent to read the address in IMDS", || {
            let listed = lab.status()?.listed_by_imds;
            let has_it = |text: &String| {
                text.parse() == Ok(pod.ip)
                    || text.parse::<IpNet>().is_ok_and(|it| it.contains(&pod.ip))
            };
            ensure!(listed.iter().any(has_it), "{listed:?}");
            Ok(())
        })?;
        lab.fault(Fault::RemoveAddress { address: pod.ip })?;
        eventually("the loss to be reported", || {
            let warnings = lab.podlane("node1", &["status"])?["warnings"].to_string();
            ensure!(warnings.contains("unassigned from outside"), warnings);
            Ok(())
        })?;
    }
    Ok(())
}
