//! Agents that die at the worst moment, and runtimes that miss or repeat a DEL.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use podlane_tests::*;

use crate::support::*;

const LEDGER: &str = "/var/run/podlane/ledger.json";
const INSTANCE_TAG: &str = "node.k8s.amazonaws.com/instance_id";
const CLUSTER_TAG: &str = "cluster.k8s.amazonaws.com/name";
const CREATED_TAG: &str = "node.k8s.amazonaws.com/createdAt";

/// The nodes whose agent is killed. One dies before a call takes effect, one after it, and one
/// after it and also loses its ledger.
const CRASHING_NODES: [&str; 3] = ["before", "after", "no-ledger"];

fn pool_of(addresses: usize) -> String {
    with_short_cooldown(&format!("clusterName: lab\npool: {{warmIps: {addresses}}}"))
}

/// Starts the agents of [`CRASHING_NODES`], and kills each at its first call of `action`.
fn kill_at(lab: &TestLab, action: &str, addresses: usize) -> Result<()> {
    let earlier = lab.calls()?.len();
    let outcomes = in_parallel(CRASHING_NODES, |node| {
        let calls = Calls::to(action).from(node);
        lab.fault(if node == "before" {
            Fault::Disconnect(calls)
        } else {
            Fault::StallReply(calls)
        })?;
        let agent = lab.agent(node)?;
        agent.set_settings(&pool_of(addresses))?;
        agent.spawn()?;
        eventually(&format!("{node} to call {action}"), || {
            let is_it = |call: &Call| call.action == action && call.node.as_deref() == Some(node);
            ensure!(lab.calls()?[earlier..].iter().any(is_it), "it has not");
            Ok(())
        })?;
        agent.kill()
    });
    outcomes.into_iter().collect::<Result<()>>()?;
    fs::remove_file(lab.path("no-ledger", LEDGER)?)?;
    lab.fault(Fault::Clear).map(drop)
}

#[test]
fn no_eni_leaks_when_the_agent_is_killed_at_every_ec2_step() -> Result<()> {
    let spec = Spec::of(CRASHING_NODES.map(NodeSpec::new)).instance_type("t3.micro");
    let lab = TestLab::up(spec.settings(&pool_of(0)))?;
    lab.fault(Fault::DetachTime { millis: 100 })?;
    let old = |cluster| {
        (EniSpec::detached().tag(INSTANCE_TAG, "i-0dead").tag(CLUSTER_TAG, cluster))
            .tag(CREATED_TAG, "2020-01-01T00:00:00Z")
    };
    let foreign = [add_eni(&lab, EniSpec::detached())?, add_eni(&lab, old("another"))?];
    CRASHING_NODES.iter().try_for_each(|node| lab.agent(node)?.stop())?;

    for (action, addresses) in [
        ("AssignPrivateIpAddresses", 1),
        ("CreateNetworkInterface", 2),
        ("AttachNetworkInterface", 2),
        ("ModifyNetworkInterfaceAttribute", 2),
        ("DetachNetworkInterface", 1),
        ("DeleteNetworkInterface", 1),
        ("UnassignPrivateIpAddresses", 0),
    ] {
        kill_at(&lab, action, addresses)?;
    }

    // An ENI that a terminated instance of this cluster left behind is deleted too.
    add_eni(&lab, old("lab"))?;
    CRASHING_NODES.iter().try_for_each(|node| lab.agent(node)?.spawn())?;
    CRASHING_NODES.iter().try_for_each(|node| settles_at(&lab, node, 1, 0))?;
    only_detached(&lab, &foreign)
}

#[test]
fn crashes_under_churn_double_no_address_and_forget_no_cooldown() -> Result<()> {
    // The cooldown outlasts the test, so no address may be seen twice.
    let spec = Spec::workers(1).instance_type("m5.24xlarge");
    let lab = TestLab::up(spec.settings("cooldownSeconds: 600"))?;
    let mut seen: BTreeSet<_> = add_pods(&lab, "node1", "stays", 3)?.iter().map(|p| p.ip).collect();
    let (agent, done) = (lab.agent("node1")?, AtomicBool::new(false));
    let churn = |worker: usize| {
        let mut served = Vec::new();
        for n in (0..60).take_while(|_| !done.load(Ordering::Relaxed)) {
            // An ADD that the crash cuts short may fail; the runtime then cleans up and retries.
            if let Ok(pod) = lab.add_pod("node1", &format!("churn-{worker}-{n}")) {
                lab.del_pod(&pod.name)?;
                served.push(pod.ip);
            }
        }
        anyhow::Ok(served)
    };
    let ledger = lab.path("node1", LEDGER)?;
    let crash = |damage: usize| {
        agent.kill()?;
        match damage {
            0 => {}
            1 => fs::write(&ledger, &fs::read(&ledger)?[..200])?,
            _ => fs::remove_file(&ledger)?,
        }
        agent.start()?;
        lab.add_pod("node1", &format!("after-{damage}"))
    };
    let (late, churned) = std::thread::scope(|scope| {
        let churned = scope.spawn(|| in_parallel(0..2, churn));
        let late: Vec<_> = [0, 1, 2].map(crash).into();
        done.store(true, Ordering::Relaxed);
        (late, churned.join().unwrap())
    });

    let late = late.into_iter().map(|pod| Ok(vec![pod?.ip]));
    for address in churned.into_iter().chain(late).collect::<Result<Vec<_>>>()?.concat() {
        assert!(seen.insert(address), "{address} went to two pods");
    }
    assert!(seen.len() > 6, "no pod came and went");
    eventually("the agent to know exactly the running pods", || {
        let used = &lab.podlane("node1", &["status"])?["pool"]["used"];
        ensure!(*used == 6, "it counts {used}");
        Ok(())
    })?;
    all_pods_work(&lab)
}

#[test]
fn a_missed_del_leaks_nothing_and_a_repeated_one_frees_nothing() -> Result<()> {
    let lab = one_node("t3.micro", "")?;
    let old = add_pods(&lab, "node1", "old", 2)?;
    let agent = lab.agent("node1")?;
    agent.stop()?;
    lab.del_pod(&old[0].name)?;
    agent.start()?;
    lab.remove_sandbox(&old[1])?;
    lab.cni("DEL", &old[1])?;

    // The node has two addresses in all, so these pods have the old ones'.
    add_pods(&lab, "node1", "new", 2)?;
    for pod in &old {
        lab.cni("DEL", pod)?;
    }
    assert_says(&refusal(&lab, "node1")?, &["ENI limit"]);
    all_pods_work(&lab)
}

#[test]
fn a_first_start_needs_no_api_server_and_writes_no_conflist_before_ec2_answers() -> Result<()> {
    let lab = TestLab::up(Spec::of([NodeSpec::control_plane("cp1")]).no_agent())?;
    let account = "mkdir -p /run/secrets/kubernetes.io/serviceaccount; cd $_
        printf token >token; printf kube-system >namespace
        openssl req -x509 -newkey ed25519 -nodes -keyout key -subj /CN=lab -out ca.crt";
    lab.command("cp1", "bash")?.args(["-ec", account]).run()?;
    lab.fault(Fault::Disconnect(Calls::all()))?;
    let agent = lab.agent("cp1")?;
    // Nothing listens on this port of the node.
    agent.set_env([("CLUSTER_ENDPOINT", "https://127.0.0.1:6443")])?;
    agent.spawn()?;
    eventually("the agent to say what it waits for", || {
        let (status, reason) = agent.get(9712, "/readyz")?;
        ensure!(status == 503 && reason.contains("EC2 is unreachable"), "{status}: {reason}");
        Ok(())
    })?;
    assert_eq!(agent.get(9712, "/healthz")?.0, 200, "a restart would not bring EC2 back");
    assert!(lab.conflist("cp1").is_err(), "the runtime would mark the node Ready");

    lab.fault(Fault::Clear)?;
    agent.wait_until_ready()?;
    // Only a static pod starts without the API server, and kubelet gives it a digest as its uid.
    let uid = Some("0123456789abcdef".repeat(2));
    let pod = lab.add_pod("cp1", PodSpec { uid, ..PodSpec::from("etcd-operator") })?;
    assert_eq!(lab.node("cp1")?.addresses(), [pod.ip]);
    let status = lab.podlane("cp1", &["status"])?;
    assert_eq!(status["profile"]["name"], "control-plane");
    assert_says(&status["warnings"].to_string(), &["ApiServerUnreachable"]);
    Ok(())
}
