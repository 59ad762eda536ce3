//! What needs no cluster: IPv6 alone, the options of ENIs, idle connections and encryption.

use podlane_tests::*;
use serde_json::json;

use crate::{eni_of, network, with_subnets};

fn in_namespace(namespace: &str, name: &str) -> PodSpec {
    PodSpec { namespace: namespace.into(), ..name.into() }
}

#[test]
fn in_ipv6_a_network_has_a_prefix_of_its_own_which_uninstall_gives_back() -> Result<()> {
    let spec = with_subnets(Spec::workers(1), &["pci"]).ip_family(Families::Dual);
    let lab = TestLab::up(spec.no_agent().bin_dir(bin_dir()?))?;
    let allow = vec!["2001:db8::/56:7".parse()?];
    let mut pci = network("pci");
    pci["securityGroups"] = json!([lab.fault(Fault::AddGroup { name: "pci".into(), allow })?]);
    let agent = lab.agent("node1")?;
    agent.set_settings(&json!({"ipFamily": "ipv6", "networks": [pci]}).to_string())?;
    agent.start()?;
    let (db, near) =
        (lab.add_pod("node1", in_namespace("pci", "db"))?, lab.add_pod("node1", "near")?);
    ensure!(
        db.ip.is_ipv6() && eni_of(&lab, &db)?.subnet_id == subnet_id("pci"),
        "db has {:?}",
        db.ips
    );
    let _echoes = [Echo::start(&db.netns, 7)?, Echo::start(&db.netns, 8)?];
    transfer(&near.netns, (db.ip, 7), 100_000)?;
    ensure!(!connects(&near.netns, (db.ip, 8))?, "the group does not apply");
    lab.await_output("doctor", &["with its pods' own addresses", "and EC2 agree"])?;
    agent.stop()?;
    lab.sh("node1", "podlane uninstall --force")?;
    ensure!(
        lab.node("node1")?.enis.len() == 1 && lab.status()?.detached_enis.is_empty(),
        "an ENI is left"
    );
    Ok(())
}

#[test]
fn a_change_of_subnets_or_groups_applies_to_new_pods_and_doctor_names_the_others() -> Result<()> {
    let spec = with_subnets(Spec::workers(1).instance_type("m5.xlarge"), &["pci", "moved"]);
    let lab = TestLab::up(spec.settings(&json!({"networks": [network("pci")]}).to_string()))?;
    let (mut pci, mut outdated) = (network("pci"), Vec::new());
    lab.add_pod("node1", in_namespace("pci", "pod0"))?;
    let group = lab.fault(Fault::AddGroup { name: "pci".into(), allow: Vec::new() })?;
    for (number, (key, value)) in
        [("securityGroups", json!([group])), ("subnets", json!([subnet_id("moved")]))]
            .into_iter()
            .enumerate()
    {
        pci[key] = value;
        lab.agent("node1")?.set_settings(&json!({"networks": [pci]}).to_string())?;
        outdated.push(format!("pci/pod{number}"));
        lab.await_output("doctor", &[&format!("so replace them: {}.", outdated.join(", "))])?;
        let eni = eni_of(
            &lab,
            &lab.add_pod("node1", in_namespace("pci", &format!("pod{}", number + 1)))?,
        )?;
        assert_eq!(json!([[eni.subnet_id], eni.security_groups]), json!([pci["subnets"], [group]]));
    }
    Ok(())
}

/// Each kill comes after EC2 has carried the call out, and before the agent has heard of that.
#[test]
fn an_agent_that_is_killed_at_each_call_for_a_network_leaks_no_eni() -> Result<()> {
    let spec = with_subnets(Spec::workers(1), &["pci"]);
    let lab = TestLab::up(spec.settings("{cooldownSeconds: 1, pool: {warmIps: 1}}"))?;
    let agent = lab.agent("node1")?;
    agent.stop()?;
    agent.set_settings(
        &json!({"networks": [network("pci")], "pool": {"warmIps": 1, "reservedNetworks": ["pci"]}})
            .to_string(),
    )?;
    for action in
        ["CreateNetworkInterface", "AttachNetworkInterface", "ModifyNetworkInterfaceAttribute"]
    {
        let earlier = lab.calls()?.len();
        lab.fault(Fault::StallReply(Calls::to(action)))?;
        agent.spawn()?;
        eventually(action, || {
            ensure!(lab.calls()?[earlier..].iter().any(|call| call.action == action));
            Ok(())
        })?;
        agent.kill()?;
        lab.fault(Fault::Clear)?;
    }
    agent.start()?;
    let eni = eni_of(&lab, &lab.add_pod("node1", in_namespace("pci", "db"))?)?;
    assert_eq!(eni.subnet_id, subnet_id("pci"));
    assert_ne!(eni_of(&lab, &lab.add_pod("node1", "plain")?)?.id, eni.id);
    assert_eq!((lab.node("node1")?.enis.len(), lab.status()?.detached_enis.len()), (2, 0));
    Ok(())
}

#[test]
fn ec2_refuses_the_options_that_a_type_lacks() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).instance_type("t2.medium").no_agent())?;
    let (node, spare) = (
        lab.node("node1")?,
        lab.fault(Fault::AddEni(EniSpec::detached()))?.context("it has no id")?,
    );
    let attach = format!(
        "Action=AttachNetworkInterface&NetworkInterfaceId={spare}&InstanceId={}&DeviceIndex=1",
        node.instance_id
    );
    let modify =
        format!("Action=ModifyNetworkInterfaceAttribute&NetworkInterfaceId={}", node.enis[0].id);
    for (call, option) in [
        (&attach, "EnaSrdSpecification.EnaSrdEnabled=true"),
        (&attach, "EnaQueueCount=2"),
        (&modify, "EnaSrdSpecification.EnaSrdEnabled=true"),
        (&modify, "ConnectionTrackingSpecification.TcpEstablishedTimeout=600"),
    ] {
        let answer = lab.call_ec2(&format!("{call}&{option}"))?;
        ensure!(answer.contains("not supported on instance type t2.medium"), "{option}: {answer}");
    }
    Ok(())
}

#[test]
fn an_eni_gets_the_options_of_the_primary_or_the_profile_where_its_type_has_them() -> Result<()> {
    let nodes = [
        NodeSpec::new("node1").instance_type("m6i.32xlarge"),
        NodeSpec::new("node2").instance_type("t2.medium"),
    ];
    let lab = TestLab::up(with_subnets(Spec::of(nodes), &["pci"]).no_agent().bin_dir(bin_dir()?))?;
    let primary = &lab.node("node1")?.enis[0].id;
    lab.call_ec2(
        &format!(
            "Action=ModifyNetworkInterfaceAttribute&NetworkInterfaceId={primary}&EnaSrdSpecification.EnaSrdEnabled=true"
        ),
    )?;
    let settings = |pool| json!({"networks": [network("pci")], "pool": pool}).to_string();
    let all = json!({"enaExpress": "tcp-and-udp", "enaQueues": 64, "connectionTracking": {"tcpSeconds": 600}});
    let mut pods = Vec::new();
    for (node, pool) in [("node1", json!({"enaQueues": 64})), ("node2", all.clone())] {
        lab.agent(node)?.set_settings(&settings(pool))?;
        lab.agent(node)?.start()?;
        pods.push(lab.add_pod(node, in_namespace("pci", &format!("on-{node}")))?);
    }
    let udp = "EnaSrdUdpSpecification.EnaSrdUdpEnabled";
    assert_eq!(
        json!(eni_of(&lab, &pods[0])?.options),
        json!({"EnaSrdEnabled": "true", udp: "false", "EnaQueueCount": "32", "TcpEstablishedTimeout": "86400"})
    );
    assert_eq!(json!(eni_of(&lab, &pods[1])?.options), json!({}));

    lab.agent("node1")?.set_settings(&settings(all))?;
    eventually("every ENI to follow the profile", || {
        let enis = lab.node("node1")?.enis;
        let follows = |eni: &EniStatus| {
            json!([eni.options.get(udp), eni.options.get("TcpEstablishedTimeout")])
                == json!(["true", "600"])
        };
        ensure!(enis.iter().all(follows), "{enis:?}");
        Ok(())
    })?;
    assert!(lab.calls()?.iter().all(|call| call.error.is_none()), "EC2 has refused a call");
    Ok(())
}

/// The shortest timeout that EC2 takes is a minute, so this waits for one.
#[test]
fn doctor_names_an_idle_pod_and_a_subnet_with_no_way_out() -> Result<()> {
    let settings = json!({"networks": [network("public")], "pool": {"connectionTracking": {"tcpSeconds": 60}}});
    let lab = TestLab::up(
        Spec::workers(1)
            .subnet(SubnetSpec::new("public", "10.0.64.0/24"))
            .settings(&settings.to_string()),
    )?;
    let near = lab.add_pod("node1", in_namespace("public", "near"))?;
    let _echoes = [Echo::start(&lab.netns("peer")?, 7)?, Echo::start(&near.netns, 7)?];
    let mut connections = Vec::new();
    for (name, server) in [("busy", PEER), ("quiet", PEER), ("beside", near.ip)] {
        let connection =
            Connection::open(&lab.add_pod("node1", name)?.netns, Protocol::Tcp, (server, 7))?;
        connection.exchange(b"hello")?;
        connections.push(connection);
    }
    lab.await_output("doctor", &["the network public has no way out", "after 60 s"])?;
    wait_for("doctor to name all but the busy pod", 4 * PATIENCE, || {
        std::thread::sleep(std::time::Duration::from_secs(8));
        connections[0].exchange(b"hello")?;
        let said = lab.sh("node1", "podlane doctor || true")?;
        ensure!(
            ["will hang: default/beside (", "default/quiet (", "public/near ("]
                .iter()
                .all(|it| said.contains(it))
                && !said.contains("default/busy"),
            "{said}"
        );
        Ok(())
    })
}

#[test]
fn where_encryption_is_required_a_node_that_cannot_takes_no_pod() -> Result<()> {
    let nodes = [
        NodeSpec::new("node1").instance_type("m5.large"),
        NodeSpec::new("node2").instance_type("c7g.large"),
    ];
    let lab = TestLab::up(Spec::of(nodes).settings("encryption: required"))?;
    lab.add_pod("node2", "encrypted")?;
    let refusal = lab.add_pod("node1", "plain").err().context("the pod has started")?;
    ensure!(format!("{refusal:#}").contains("no encryption"), "{refusal:#}");
    lab.await_output("status", &["0 more pods", "Nitro encrypts the traffic of a m5.large"])
}
