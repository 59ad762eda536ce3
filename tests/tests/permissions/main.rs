//! What the tokens of the agent and of the watchdog may do, on real Kubernetes.

mod identities;
mod nodes;
mod pods;
mod request;

use std::process::Command;

use podlane_tests::{
    BUSYBOX, Cluster, KubeProxy, Result, Run, Spec, TestLab, ensure, eventually, tools,
};
use serde_json::json;

use crate::request::{Case, Tokens, Verdict};

/// Not the default, to show that the policy follows the setting.
const STARTUP_TAINT: &str = "example.com/starting";

/// Waits until the real agent has written through the policy, both to the spec and to the status.
fn the_agent_does_its_work(cluster: &Cluster) -> Result<()> {
    let autoscalers = "startup-taint.cluster-autoscaler.kubernetes.io/podlane";
    cluster
        .run(&format!("taint node node1 {STARTUP_TAINT}:NoSchedule {autoscalers}:NoSchedule"))?;
    eventually("the agent to update its Node", || {
        let node = cluster.get("node node1")?;
        ensure!(node["status"]["allocatable"]["podlane.io/address"].is_string(), "no resource");
        ensure!(
            !node["spec"].to_string().contains("/starting")
                && !node["spec"].to_string().contains(autoscalers),
            "a taint is still there"
        );
        Ok(())
    })?;
    cluster.run(&format!("run annotated --image {BUSYBOX} -- sleep 9999"))?;
    eventually("the agent to annotate a pod", || {
        let pod = cluster.get("pod annotated")?;
        let annotation = &pod["metadata"]["annotations"]["vpc.amazonaws.com/pod-ips"];
        ensure!(
            annotation.is_string() && *annotation == pod["status"]["podIP"],
            "it has {annotation}"
        );
        Ok(())
    })
}

/// Ends all that writes to the API server, so that objects stay as the test makes them.
fn freeze(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    for (machine, service) in
        [("aws", "kube-controller-manager"), ("aws", "kube-scheduler"), ("node1", "kubelet")]
    {
        lab.service(machine, service)?.kill()?;
    }
    eventually("the containers to end", || {
        let tasks = cluster.ctr("node1", &["tasks", "list", "--quiet"])?;
        for task in tasks.lines() {
            cluster.ctr("node1", &["tasks", "kill", "--signal", "SIGKILL", task])?;
        }
        ensure!(tasks.is_empty(), "these still run: {tasks}");
        Ok(())
    })
}

fn tokens(cluster: &Cluster) -> Result<Tokens> {
    let create = "create token --namespace=kube-system";
    let bound =
        format!("--bound-object-kind=Pod --bound-object-name={}", cluster.agent_pod("node1")?);
    Ok(Tokens {
        agent: cluster.run(&format!("{create} podlane {bound}"))?,
        agent_without_node: cluster.run(&format!("{create} podlane"))?,
        watchdog: cluster.run(&format!("{create} podlane-watchdog"))?,
    })
}

fn check(lab: &TestLab, tokens: &Tokens, cases: &[Case]) -> Result<()> {
    let outcomes = cases.iter().map(|case| case.check(lab, tokens));
    let failures: Vec<_> =
        outcomes.filter_map(Result::err).map(|error| error.to_string()).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn the_policies_confine_each_token_to_podlanes_own_things() -> Result<()> {
    let settings = json!({"capacity": {"advertise": true, "startupTaint": STARTUP_TAINT}, "cni": {"annotatePodIp": true}});
    let spec = Spec::workers(1).settings(&settings.to_string());
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None))?;
    let cluster = lab.cluster()?;
    the_agent_does_its_work(&cluster)?;
    identities::the_agent_publishes(&cluster, "annotated")?;
    for policy in cluster.list("validatingadmissionpolicies")? {
        assert_eq!(policy["status"]["typeChecking"], json!({}), "{}", policy["metadata"]["name"]);
    }
    let tokens = tokens(&cluster)?;
    freeze(&lab, &cluster)?;
    let mut cases = nodes::cases(&cluster)?;
    cases.extend(pods::cases(&cluster)?);
    cases.extend(identities::cases(&cluster)?);
    check(&lab, &tokens, &cases)?;

    // Without the policies the same requests pass, so nothing else was what refused them.
    cluster.run("delete validatingadmissionpolicybindings --all")?;
    cases.retain(|case| matches!(case.verdict, Verdict::RefusedBy(_)));
    for case in &mut cases {
        case.verdict = Verdict::Allowed;
    }
    eventually("the requests to pass without the policies", || check(&lab, &tokens, &cases))
}

fn render(values: &str) -> Result<String> {
    (Command::new(tools::find("helm")?).arg("template"))
        .arg(tools::repository().join("deploy/chart"))
        .args(["--kube-version=1.30.0", "--skip-schema-validation", "--set", values])
        .run()
}

fn daemon_set(values: &str) -> Result<serde_json::Value> {
    let chart = render(values)?;
    let document = chart.split("\n---").find(|document| document.contains("\nkind: DaemonSet"));
    Ok(serde_saphyr::from_str(document.unwrap_or_default())?)
}

#[test]
fn every_setting_that_waits_for_a_restart_rolls_the_agents() -> Result<()> {
    let unchanged = daemon_set("settings.cooldownSeconds=1")?;
    assert_eq!(daemon_set("settings.cooldownSeconds=2")?, unchanged);
    for setting in [
        "services.mode=ebpf",
        "datapath.maxFlows=1000",
        "ipFamily=dual",
        "otherFamilyEgress=true",
        "multiNic=true",
        "podSecurityGroups.enabled=true",
    ] {
        assert!(daemon_set(&format!("settings.{setting}"))? != unchanged, "{setting}");
    }
    Ok(())
}

#[test]
fn the_right_to_delete_pods_comes_only_with_its_policy() -> Result<()> {
    for (values, is_granted) in [
        ("ownNodePolicy.enabled=true", true),
        ("settings.capacity.returnPods=true", true),
        ("settings.capacity.returnPods=false", false),
        ("ownNodePolicy.enabled=false", false),
    ] {
        let chart = render(values)?;
        assert_eq!(chart.contains("verbs: [delete]"), is_granted, "{values}");
        assert_eq!(chart.contains("policyName: podlane-return-pods"), is_granted, "{values}");
    }
    Ok(())
}

#[test]
fn a_watchdog_that_is_turned_off_has_no_account() -> Result<()> {
    assert!(render("watchdog.enabled=true")?.contains("name: podlane-watchdog"));
    assert!(!render("watchdog.enabled=false")?.contains("name: podlane-watchdog"));
    Ok(())
}

#[test]
fn the_right_to_change_pods_comes_only_with_the_annotation() -> Result<()> {
    for (values, is_granted) in [
        ("env.ANNOTATE_POD_IP=True", true),
        ("env.ANNOTATE_POD_IP=true,settings.cni.annotatePodIp=false", false),
        ("env.OTHER=true", false),
    ] {
        let chart = render(&format!("watchdog.enabled=false,{values}"))?;
        assert_eq!(chart.contains("resources: [pods]\n    verbs: [patch]"), is_granted, "{values}");
    }
    Ok(())
}

#[test]
fn the_pod_takes_the_operators_volumes_variables_and_placement() -> Result<()> {
    let term = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0].matchExpressions[0]";
    let set = daemon_set(&format!(
        "extraVolumes[0].name=ca,extraVolumeMounts[0].mountPath=/ca,envFrom[0].secretRef.name=proxy,\
         tolerations[0].key=gpu,priorityClassName=high,{term}.key=pool"
    ))?;
    let (pod, text) = (&set["spec"]["template"]["spec"], set.to_string());
    assert_eq!(
        (&pod["tolerations"], &pod["priorityClassName"]),
        (&json!([{"key": "gpu"}]), &json!("high"))
    );
    assert_eq!(pod["containers"][0]["envFrom"], json!([{"secretRef": {"name": "proxy"}}]));
    for part in [
        r#"{"name":"ca"}"#,
        r#"{"mountPath":"/ca"}"#,
        r#"[{"key":"pool"},{"key":"eks.amazonaws.com/compute-type""#,
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    Ok(())
}
