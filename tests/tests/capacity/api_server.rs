//! What an agent costs the API server, by the server's own metrics, and how it takes an outage.

use std::thread::sleep;
use std::time::Duration;

use podlane_tests::*;
use serde_json::{Value, json};

/// Makes the API server count a client's requests under `name`.
fn flow_schema(name: &str, subject: &Value) -> Value {
    let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]});
    json!({
        "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
        "kind": "FlowSchema",
        "metadata": {"name": name},
        "spec": {
            "matchingPrecedence": 50,
            "priorityLevelConfiguration": {"name": "workload-high"},
            "rules": [{"subjects": [subject], "resourceRules": [everything]}],
        },
    })
}

/// The sum of the series whose lines have all of `words`.
fn total(cluster: &Cluster, words: &[&str]) -> Result<u64> {
    let page = cluster.run("get --raw /metrics")?;
    let lines = page
        .lines()
        .filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
    lines.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
}

fn requests(cluster: &Cluster, client: &str) -> Result<u64> {
    total(
        cluster,
        &["apiserver_flowcontrol_dispatched_requests_total", &format!("flow_schema=\"{client}\"")],
    )
}

fn lists_from_etcd(cluster: &Cluster) -> Result<u64> {
    let of = |resource| total(cluster, &["etcd_requests_total", "operation=\"list\"", resource]);
    ["\"endpointslices\"", "\"networkpolicies\"", "\"servicecidrs\""].into_iter().map(of).sum()
}

fn await_warning(lab: &TestLab, reason: &str, stands: bool) -> Result<()> {
    eventually(reason, || {
        let warnings = lab.podlane("node1", &["status"])?["warnings"].to_string();
        ensure!(warnings.contains(reason) == stands, "the warnings are {warnings}");
        Ok(())
    })
}

#[test]
fn an_agent_lists_each_kind_once_then_asks_nothing_and_reports_an_outage() -> Result<()> {
    let values = json!({"watchdog": {"enabled": false}});
    let lab = TestLab::up(Spec::workers(1).kubernetes(KubeProxy::Iptables.with_values(values)))?;
    let cluster = lab.cluster()?;
    let user = json!({"kind": "User", "user": {"name": "system:kube-proxy"}});
    cluster.apply(&[flow_schema("kube-proxy", &user)])?;
    cluster.run("wait flowschema podlane kube-proxy --for=condition=Dangling=false")?;

    // The chart's own FlowSchema has counted the agent's requests since its first start.
    let (before, earlier) = (lists_from_etcd(&cluster)?, requests(&cluster, "podlane")?);
    let since_restart = || requests(&cluster, "podlane").map(|now| now - earlier);
    cluster.signal_agent("node1", "SIGKILL")?;
    lab.service("node1", "kube-proxy")?.kill()?;
    cluster.start_kube_proxy("node1", KubeProxy::Iptables)?;
    // A list and a watch for each of seven kinds, for three definitions of kinds of policy, and for
    // the DNS Service and its EndpointSlices.
    eventually("both to start", || {
        ensure!(since_restart()? >= 24 && requests(&cluster, "kube-proxy")? >= 8);
        Ok(())
    })?;
    cluster.run("-n kube-system rollout status daemonset/podlane")?;
    let at_start = eventually("the requests to stop", || {
        let count = since_restart()?;
        sleep(Duration::from_secs(10));
        ensure!(since_restart()? == count, "there were {count}, and more have come");
        Ok(count)
    })?;
    println!(
        "requests at the start: podlane {at_start}, kube-proxy {}",
        requests(&cluster, "kube-proxy")?
    );
    // The others are Events about the node's problems.
    assert!(at_start <= 28, "{at_start} requests");
    sleep(Duration::from_secs(65));
    assert_eq!(since_restart()?, at_start);
    // A list must have the latest state. With an etcd as old as conda-forge's, the server's cache
    // cannot vouch for that, and etcd is read once for each of the three kinds and once for the DNS
    // Service's EndpointSlices.
    let from_etcd = lists_from_etcd(&cluster)? - before;
    assert!(from_etcd <= 4, "{from_etcd} lists from etcd");

    cluster.stop_api_server()?;
    await_warning(&lab, "ApiServerUnreachable", true)?;
    cluster.start_api_server()?;
    await_warning(&lab, "ApiServerUnreachable", false)
}
