//! Settings and aws-node's variables, as a running agent takes them.

use podlane_tests::*;

use crate::support::*;

#[test]
fn aws_nodes_variables_give_aws_nodes_pool_sizes() -> Result<()> {
    let mut cases = rows(include_str!("../../../agent/ipam/tests/data/warm-pool.csv"));
    // One row for each set of variables. The planner's own tests have them all.
    cases.retain(|row| row["pods"] == "5");
    let lab =
        TestLab::up(Spec::workers(cases.len()).instance_type("t3.small").settings(ON_DEMAND))?;
    for (index, row) in cases.iter().enumerate() {
        let node = format!("node{}", index + 1);
        let agent = lab.agent(&node)?;
        agent.stop()?;
        agent.set_settings("")?;
        agent.set_env([
            ("ENABLE_PREFIX_DELEGATION", row["prefix_delegation"]),
            ("WARM_ENI_TARGET", row["warm_eni_target"]),
            ("WARM_PREFIX_TARGET", row["warm_prefix_target"]),
            ("WARM_IP_TARGET", row["warm_ip_target"]),
            ("MINIMUM_IP_TARGET", row["minimum_ip_target"]),
        ])?;
        agent.start()?;
        add_pods(&lab, &node, &node, 5)?;
        settles_at(&lab, &node, row["enis"].parse()?, row["pool_addresses"].parse()?)?;
    }
    Ok(())
}

#[test]
fn variables_name_links_and_tag_enis_and_those_without_effect_warn_once() -> Result<()> {
    let spec = (Spec::workers(1).instance_type("t3.micro"))
        .env("CLUSTER_NAME", "prod")
        .env("ADDITIONAL_ENI_TAGS", r#"{"owner": "R&D <net>; $(id)"}"#)
        .env("AWS_VPC_K8S_CNI_VETHPREFIX", "pod")
        .env("POD_MTU", "1400")
        .env("AWS_VPC_K8S_CNI_CONNMARK", "0x80");
    let lab = TestLab::up(spec)?;
    let pods = add_pods(&lab, "node1", "pod", 2)?;
    assert!(pods[0].host_link().is_some_and(|name| name.starts_with("pod")));
    assert_says(&lab.sh("pod-0", "ip link show eth0")?, &["mtu 1400"]);
    let tags = &lab.node("node1")?.enis[1].tags;
    assert_eq!(tags["cluster.k8s.amazonaws.com/name"], "prod");
    assert_eq!(tags["owner"], "R&D <net>; $(id)");
    assert_eq!(lab.agent("node1")?.log().matches("AWS_VPC_K8S_CNI_CONNMARK").count(), 1);
    Ok(())
}

#[test]
fn bad_settings_stop_only_an_agent_that_has_never_had_good_ones() -> Result<()> {
    const MISSPELT: &str = "cooldownSeconds: 1\npool:\n  warmIp: 6\n";
    let lab = one_node("m5.large", "pool: {warmIps: 3}")?;
    let agent = lab.agent("node1")?;
    agent.set_settings(MISSPELT)?;
    eventually("the agent to object", || {
        ensure!(agent.log().contains("line 3"), "its log names no line");
        Ok(())
    })?;
    lab.add_pod("node1", "pod")?;
    settles_at(&lab, "node1", 1, 1 + 3)?;
    agent.set_settings("\u{feff}cooldownSeconds: 1\r\npool:\r\n  warmIps: 1 \r\n")?;
    settles_at(&lab, "node1", 1, 1 + 1)?;
    for (index, bad) in
        [MISSPELT, "maxPods: default_enis * ip_per_eni", "maxPods: default_enis - 5"]
            .into_iter()
            .enumerate()
    {
        agent.stop()?;
        agent.set_settings(bad)?;
        agent.start()?;
        lab.add_pod("node1", &format!("later-{index}"))?;
        settles_at(&lab, "node1", 1, 2 + index + 1)?;
        eventually("the bad settings to be reported", || {
            ensure!(lab.sh("node1", "podlane status")?.contains("InvalidSettings"), "they are not");
            Ok(())
        })?;
    }

    agent.stop()?;
    lab.sh("node1", "rm /var/run/podlane/settings.json")?;
    for (settings, variable, words) in [
        (MISSPELT, ("", ""), ["line 3", "did you mean \"warmIps\""]),
        ("", ("POD_SECURITY_GROUP_ENFORCING_MODE", "lax"), ["ENFORCING_MODE", "strict"]),
        ("", ("WARM_IP_TARGET", "two"), ["WARM_IP_TARGET", "not a whole number"]),
    ] {
        agent.set_settings(settings)?;
        agent.set_env([variable].into_iter().filter(|(name, _)| !name.is_empty()))?;
        agent.spawn()?;
        assert_ne!(agent.wait_for_exit()?, 0);
        assert_says(&agent.log_tail(3), &words);
    }
    all_pods_work(&lab)
}
