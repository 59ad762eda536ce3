//! Agents that have a bad image or bad settings, or hang and are killed.

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::NODES;

const TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready";
const PORT: u16 = 8080;

pub fn each_is_harmless_and_heals(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    cluster.run("-n kube-system rollout status deployment/podlane-watchdog --timeout=3m")?;
    let paths = paths(lab, cluster)?;
    let before = readiness(cluster)?;
    let roll_back = || cluster.install(&json!({"maxUnavailable": 2}));
    let signal = |name| NODES.iter().try_for_each(|(node, _)| cluster.signal_agent(node, name));
    while_requesting(&paths, || {
        cluster.install(&json!({"maxUnavailable": 2, "image": {"tag": "missing"}}))?;
        is_closed_until(cluster, "after-image", || {
            doctor_runs_beside_a_missing_agent(cluster)?;
            roll_back()
        })?;
        cluster.install(
            &json!({"maxUnavailable": 2, "settings": {"mtu": {"eni": 1500, "pod": 9001}}}),
        )?;
        is_closed_until(cluster, "after-settings", roll_back)?;
        signal("SIGSTOP")?;
        is_closed_until(cluster, "after-kill", || signal("SIGKILL"))
    })?;
    assert_eq!(readiness(cluster)?, before);
    Ok(())
}

/// A client, the ClusterIP of a server on the other node, and that server.
struct Path(Netns, IpAddr, #[expect(dead_code, reason = "it serves until it is dropped")] Echo);

fn paths(lab: &TestLab, cluster: &Cluster) -> Result<[Path; 2]> {
    let path = |client: &str, server: &str| {
        cluster.run(&format!("expose pod {server} --port={PORT}"))?;
        let address = cluster.get(&format!("service {server}"))?["spec"]["clusterIP"].take();
        let (client, address) = (lab.netns(client)?, serde_json::from_value(address)?);
        let echo = Echo::start(&lab.netns(server)?, PORT)?;
        eventually("the Service", || Connection::once(&client, Protocol::Tcp, (address, PORT)))?;
        anyhow::Ok(Path(client, address, echo))
    };
    Ok([path("on-old", "on-new")?, path("on-new", "on-old")?])
}

/// Fails if any of the new connections that it makes during `work` does.
fn while_requesting(paths: &[Path], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (working, done) = mpsc::channel::<()>();
    let targets: Vec<_> = paths.iter().map(|Path(client, address, _)| (client, *address)).collect();
    thread::scope(|scope| {
        let client = scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                for &(client, address) in &targets {
                    Connection::once(client, Protocol::Tcp, (address, PORT))?;
                }
            }
            anyhow::Ok(())
        });
        let outcome = work();
        drop(working);
        client.join().expect("the client does not panic").context("a request failed").and(outcome)
    })
}

/// The Ready condition of the Nodes and of the first pods, with the time at which it last changed.
fn readiness(cluster: &Cluster) -> Result<Vec<Value>> {
    let objects = cluster.list("node/old node/new pod/on-old pod/on-new")?;
    let conditions =
        objects.iter().filter_map(|it| it["status"]["conditions"].as_array()).flatten();
    let ready = conditions.filter(|condition| condition["type"] == "Ready");
    Ok(ready.map(|it| json!([it["status"], it["lastTransitionTime"]])).collect())
}

/// Checks that the watchdog closes one of the two nodes, that a new pod cannot go there, and that the pod
/// runs after `mend`.
fn is_closed_until(cluster: &Cluster, pod: &str, mend: impl FnOnce() -> Result<()>) -> Result<()> {
    let closed = wait_for("a node to be tainted", 2 * PATIENCE, || {
        let mut nodes = cluster.list("nodes")?.into_iter();
        nodes.find(|node| node["spec"].to_string().contains(TAINT)).context("none is")
    })?;
    let selector = json!({"kubernetes.io/hostname": closed["metadata"]["name"]});
    let spec = json!({"spec": {"terminationGracePeriodSeconds": 0, "nodeSelector": selector}});
    cluster.run(&format!("run {pod} --image={BUSYBOX} --overrides={spec} -- sleep 9999"))?;
    cluster.run(&format!("wait pod {pod} --for=condition=PodScheduled=false --timeout=1m"))?;
    mend()?;
    cluster.wait_until_ready()?;
    cluster.run(&format!("wait pod {pod} --for=condition=Ready --timeout=3m"))?;
    eventually("the taints to go", || {
        ensure!(!cluster.get("nodes")?.to_string().contains(TAINT), "one is still there");
        Ok(())
    })
}

/// This is the command of docs/failures.md, aimed at the lab's EC2 and IMDS.
fn doctor_runs_beside_a_missing_agent(cluster: &Cluster) -> Result<()> {
    let (pod, mounts) = (cluster.agent_pod("new")?, tools::repository().join("deploy/debug.json"));
    cluster.run(&format!(
        "-n kube-system debug {pod} --container=doctor --image=localhost/podlane:{} --profile=sysadmin \
         --custom={} --env=AWS_ENDPOINT_URL_EC2=http://{EC2} \
         --env=AWS_EC2_METADATA_SERVICE_ENDPOINT=http://{IMDS} -- podlane doctor",
        env!("CARGO_PKG_VERSION"),
        mounts.display()
    ))?;
    eventually("doctor's findings", || {
        let said = cluster.run(&format!("-n kube-system logs {pod} --container=doctor"))?;
        ensure!(said.contains("the agent is down") && said.contains("are pinned"), "{said}");
        Ok(())
    })
}
