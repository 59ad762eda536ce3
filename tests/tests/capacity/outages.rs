//! What an operator does on call: adding a subnet, upgrading with a mistake, and uninstalling.

use podlane_tests::*;
use serde_json::{Value, json};

use crate::full_nodes::workload;
use crate::kube::*;
use crate::support::{assert_says, with_short_cooldown};

struct Site {
    lab: TestLab,
    cluster: Cluster,
}

#[test]
fn a_cluster_survives_a_full_subnet_and_its_operators_mistakes() -> Result<()> {
    let node = NodeSpec::new("node1").subnet("small").kubelet_config(json!({"maxPods": 110}));
    let spec = Spec::of([node])
        .subnet(SubnetSpec::new("small", "10.0.32.0/28"))
        .settings(&with_short_cooldown(""));
    let values = json!({"clusterEndpoint": API_SERVER.to_string()});
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let all = checks![
        status_shows_no_room_and_names_the_subnet,
        a_pod_that_would_come_straight_back_is_not_handed_back,
        pods_start_once_a_subnet_is_added,
        bad_settings_fail_the_upgrade_and_change_nothing,
        an_uninstall_is_refused_and_the_way_out_works,
    ];
    run_checks(&Site { cluster: lab.cluster()?, lab }, "on call", all)
}

fn status_shows_no_room_and_names_the_subnet(Site { lab, cluster }: &Site) -> Result<()> {
    cluster.apply(&[workload("Deployment", "web", &json!({"replicas": 11}))])?;
    eventually("the node to be full", || {
        let (pods, status) = (Pods::of(cluster)?, lab.podlane("node1", &["status"])?);
        ensure!(pods.unschedulable > 0 && pods.running + pods.unschedulable == 11, "{pods:?}");
        ensure!(status["pool"]["room"]["pods"] == 0 && status["kept_addresses"] == 1, "{status}");
        ensure!(status["warnings"].to_string().contains("subnet full"), "{status}");
        ensure!(
            cluster.get("configmap podlane-fleet -n kube-system")?["data"]["waitingNodes"] == "1"
        );
        Ok(())
    })
}

fn a_pod_that_would_come_straight_back_is_not_handed_back(
    Site { cluster, .. }: &Site,
) -> Result<()> {
    let specs = [
        ("tolerant", json!({"tolerations": [{"operator": "Exists"}]})),
        ("tied", json!({"nodeName": "node1"})),
    ];
    for (name, spec) in &specs {
        cluster.apply(&[workload("Deployment", name, &json!({"template": {"spec": spec}}))])?;
        await_event(cluster, name, "FailedCreatePodSandBox", &[])?;
    }
    for (name, _) in specs {
        let events = cluster.list("events --field-selector reason=SuccessfulCreate")?;
        let is_its =
            |event: &&Value| event["message"].to_string().contains(&format!("pod: {name}-"));
        ensure!(events.iter().filter(is_its).count() == 1, "{name} was replaced");
    }
    // Without them, no ADD waits, and only the node's lack of room makes it look at the subnets.
    cluster.run("delete deployment tolerant tied --cascade=foreground").map(drop)
}

fn pods_start_once_a_subnet_is_added(Site { lab, cluster }: &Site) -> Result<()> {
    let subnet = SubnetSpec::new("more", "10.0.64.0/24").tag("kubernetes.io/role/cni", "1");
    lab.fault(Fault::AddSubnet(subnet))?;
    Pods::running(11).reached_in(cluster)
}

fn bad_settings_fail_the_upgrade_and_change_nothing(Site { lab, cluster }: &Site) -> Result<()> {
    for (values, words) in [
        (json!({"settings": {"pool": {"subnets": ["subent-0123"]}}}), "is not a subnet id"),
        (json!({"env": {"WARM_IP_TARGT": "2"}}), "did you mean WARM_IP_TARGET"),
    ] {
        let error = cluster.install_checked(&values).err().context("the upgrade went through")?;
        assert_says(&format!("{error:#}"), &["podlane-check-settings"]);
        assert_says(&cluster.run("logs -n kube-system job/podlane-check-settings")?, &[words]);
        let applied =
            cluster.run("get -n kube-system configmap/podlane daemonset/podlane -o yaml")?;
        ensure!(!applied.contains("subent") && !applied.contains("TARGT"), applied);
    }
    // This is what Helm makes of `mode: off`.
    cluster.install_checked(&json!({"settings": {"policy": {"mode": false}}}))?;
    eventually("policy to be off", || {
        ensure!(lab.podlane("node1", &["status"])?["policy"]["mode"] == "off");
        Ok(())
    })
}

fn an_uninstall_is_refused_and_the_way_out_works(Site { cluster, .. }: &Site) -> Result<()> {
    let helm = |line: &str| {
        cluster.client("helm")?.args(line.split(' ')).arg("--namespace=kube-system").run()
    };
    let revision =
        serde_json::from_str::<Value>(&helm("status podlane --output=json")?)?["version"].take();
    let error = helm("uninstall podlane").err().context("it was uninstalled")?;
    let job = "podlane-needs-cleanup-first-see-this-jobs-log";
    assert_says(&format!("{error:#}"), &[job]);
    assert_says(
        &cluster.run(&format!("logs -n kube-system job/{job}"))?,
        &["node1", "cleanup.enabled=true"],
    );
    cluster.agent_pod("node1")?;
    helm(&format!("rollback podlane {revision}"))?;
    cluster.install_checked(&json!({"cleanup": {"enabled": true, "force": true}}))?;
    cluster.run("rollout status -n kube-system --timeout=2m daemonset/podlane")?;
    helm("uninstall podlane").map(drop)
}
