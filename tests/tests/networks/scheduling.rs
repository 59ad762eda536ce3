//! More networks than a node has ENI slots, with the real scheduler, kubelet and chart.

use podlane_tests::*;
use serde_json::json;

use crate::{eni_of, network, with_subnets};

const NETWORKS: [&str; 3] = ["red", "green", "blue"];

/// Each node has two slots besides its primary ENI, with three addresses in each.
#[test]
fn sixty_pods_of_three_networks_end_as_running_or_unscheduled_and_keep_no_other_pod_out()
-> Result<()> {
    let node = |name| {
        NodeSpec::new(name).instance_type("t3.small").kubelet_config(json!({"maxPods": 110}))
    };
    let spec = with_subnets(Spec::of([node("node1"), node("node2")]), &NETWORKS);
    let spec = spec.settings(&json!({"networks": NETWORKS.map(network)}).to_string());
    let values = json!({"clusterEndpoint": API_SERVER.to_string(), "watchdog": {"enabled": false}});
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let (cluster, mut deployments) = (lab.cluster()?, Vec::new());
    for name in NETWORKS {
        cluster.run(&format!("create namespace {name}"))?;
        let (labels, container) = (
            json!({"test": name}),
            json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"]}),
        );
        let pod = json!({"containers": [container], "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": false});
        let spec = json!({"replicas": 20, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        deployments.push(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": name, "name": name}, "spec": spec}));
    }
    cluster.apply(&deployments)?;
    wait_for("every pod to run or to be unschedulable", 4 * PATIENCE, || {
        let pods = cluster.list("pods -A --selector test")?;
        let running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running").count();
        let left_out = pods
            .iter()
            .filter(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
            .count();
        ensure!(
            (pods.len(), running, left_out) == (60, 12, 48),
            "of {}, {running} run and {left_out} are unschedulable",
            pods.len()
        );
        Ok(())
    })?;
    for pod in lab.pods()? {
        let network = pod.name.split('-').next().unwrap_or_default();
        ensure!(eni_of(&lab, &pod)?.subnet_id == subnet_id(network), "{} has {}", pod.name, pod.ip);
    }
    let status = cluster.run("podlane status")?;
    let rows = status
        .lines()
        .skip_while(|line| !line.starts_with("NETWORK"))
        .skip(1)
        .take_while(|line| !line.is_empty());
    let counts =
        rows.map(|row| Ok(row.split_whitespace().nth(2).context("a short row")?.parse::<u32>()?));
    ensure!(counts.sum::<Result<u32>>()? == 12, "{status}");

    cluster.run(&format!("run ordinary --image {BUSYBOX} --command -- sleep 9999"))?;
    cluster.run("wait pod/ordinary --for condition=Ready --timeout 120s")?;

    let mut mistaken = network("red");
    mistaken["namespaces"] = json!({});
    let refusal = cluster
        .install_checked(&json!({"settings": {"networks": [mistaken]}}))
        .err()
        .context("the upgrade has passed")?;
    ensure!(format!("{refusal:#}").contains("network red"), "{refusal:#}");
    Ok(())
}
