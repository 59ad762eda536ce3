//! The chart's rules in a real Prometheus, which scrapes a real agent as the PodMonitor says.

use std::fs;
use std::process::Command;

use podlane_tests::{
    Cluster, Context, Family, KubeProxy, Result, Run, Spec, TestLab, bail, ensure, eventually,
    http_get, tools,
};
use serde_json::{Value, json};

use crate::alerts;

const TOKEN_FILE: &str = "/run/scrape-token";

fn template(file: &str, value: &str) -> Result<String> {
    (Command::new(tools::find("helm")?).arg("template"))
        .arg(tools::repository().join("deploy/chart"))
        .args([
            "--kube-version=1.34.0",
            "--namespace=kube-system",
            &format!("--show-only=templates/{file}"),
        ])
        .arg(format!("--set=monitoring.{value}"))
        .run()
}

/// The spec of an object that the chart renders for the Prometheus operator.
pub fn rendered(value: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str::<Value>(&template("monitoring.yaml", value)?)?["spec"].take())
}

/// The scrape configuration that the operator makes of the PodMonitor, with the targets in a file,
/// since Debian's Prometheus is built without discovery through Kubernetes.
fn scrape_configs() -> Result<Vec<Value>> {
    let monitor = rendered("podMonitor=true")?;
    let endpoints = monitor["podMetricsEndpoints"].as_array().context("there are no endpoints")?;
    let configs = endpoints.iter().enumerate().map(|(index, endpoint)| {
        let relabelings = (endpoint["relabelings"].to_string())
            .replace("sourceLabels", "source_labels")
            .replace("targetLabel", "target_label");
        Ok(json!({
            "job_name": format!("podMonitor/kube-system/podlane/{index}"),
            "authorization": endpoint.get("authorization").map(|_| json!({"credentials_file": TOKEN_FILE})),
            "honor_labels": endpoint["honorLabels"] == true,
            "file_sd_configs": [{"files": ["/run/targets.json"], "refresh_interval": "1s"}],
            "relabel_configs": serde_json::from_str::<Value>(&relabelings)?,
        }))
    });
    configs.collect()
}

/// Makes the agent's pod the target, and returns it. As in discovery, that takes an address and a
/// pod that has not ended.
fn discover(lab: &TestLab, cluster: &Cluster) -> Result<Value> {
    let name = cluster.agent_pod("node1")?;
    let pod = cluster.get(&format!("pod --namespace kube-system {name}"))?;
    let address = pod["status"]["podIP"].as_str().context("the pod has no address")?;
    let phase = &pod["status"]["phase"];
    ensure!(phase == "Pending" || phase == "Running", "the pod is {phase}");
    let port = &pod["spec"]["containers"][0]["ports"][0]["containerPort"];
    let labels = json!({
        "job": "kube-system/podlane",
        "pod": name,
        "__meta_kubernetes_pod_ip": address,
        "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"],
    });
    let targets = json!([{"targets": [format!("{address}:{port}")], "labels": labels}]);
    fs::write(lab.path("node1", "/run/targets.json")?, targets.to_string())?;
    Ok(pod)
}

/// The token in the Secret that the PodMonitor names.
fn token(cluster: &Cluster) -> Result<String> {
    let secret =
        rendered("podMonitor=true")?["podMetricsEndpoints"][0]["authorization"]["credentials"]
            .take();
    let [name, key] = ["name", "key"].map(|field| secret[field].as_str().unwrap_or_default());
    let template = format!("--output=go-template={{{{.data.{key} | base64decode}}}}");
    eventually("the token", || {
        cluster.kubectl(["get", "secret", "--namespace=kube-system", name, &template])
    })
}

fn start_prometheus(lab: &TestLab, token: &str) -> Result<()> {
    fs::write(lab.path("node1", TOKEN_FILE)?, token)?;
    let config = json!({
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": ["/run/rules.json"],
        "scrape_configs": scrape_configs()?,
    });
    fs::write(lab.path("node1", "/run/rules.json")?, rendered("alerts=true")?.to_string())?;
    fs::write(lab.path("node1", "/run/prometheus.json")?, config.to_string())?;
    (lab.service("node1", "prometheus")?.launcher(tools::find("prometheus")?)?)
        .args(["--config.file=/run/prometheus.json", "--storage.tsdb.path=/run/prometheus"])
        .arg("--web.listen-address=127.0.0.1:9090")
        .run()
        .map(drop)
}

/// The list at `pointer` in an answer of Prometheus's API.
fn ask(lab: &TestLab, path: &str, pointer: &str) -> Result<Vec<Value>> {
    let (_, body) =
        http_get(&lab.netns("node1")?, (Family::V4.loopback(), 9090), &format!("/api/v1/{path}"))?;
    let answer: Value = serde_json::from_str(&body)?;
    Ok(answer.pointer(pointer).and_then(Value::as_array).context(body)?.clone())
}

/// The alert for a dead agent, if it is pending or firing.
fn agent_down(lab: &TestLab) -> Result<Option<Value>> {
    let mut active = ask(lab, "alerts", "/data/alerts")?.into_iter();
    Ok(active.find(|alert| alert["labels"]["alertname"] == "PodlaneAgentDown"))
}

fn wait_until_healthy(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    eventually("Prometheus to see a healthy agent", || {
        discover(lab, cluster)?;
        let ready = ask(lab, "query?query=podlane_ready", "/data/result")?;
        ensure!(ready.iter().any(|series| series["value"][1] == "1"), "{ready:?}");
        agent_down(lab)?.map_or(Ok(()), |alert| bail!("{alert} is active"))
    })
}

#[test]
fn prometheus_finds_both_ports_of_an_agent_in_either_family() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let target =
        |ip, address| json!({"targets": [address], "labels": {"__meta_kubernetes_pod_ip": ip}});
    let targets = json!([target("127.0.0.1", "127.0.0.1:9712"), target("::1", "[::1]:9712")]);
    fs::write(lab.path("node1", "/run/targets.json")?, targets.to_string())?;
    start_prometheus(&lab, "none")?;
    eventually("the targets", || {
        let active = ask(&lab, "targets", "/data/activeTargets")?;
        let mut found: Vec<_> =
            active.iter().filter_map(|it| it["labels"]["instance"].as_str()).collect();
        found.sort_unstable();
        ensure!(
            found == ["127.0.0.1:61678", "127.0.0.1:9712", "[::1]:61678", "[::1]:9712"],
            "{found:?}"
        );
        Ok(())
    })
}

#[test]
fn a_killed_agent_and_a_bad_image_each_raise_the_alert() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).kubernetes(KubeProxy::None))?;
    let cluster = lab.cluster()?;
    discover(&lab, &cluster)?;
    // The cluster lacks the operator's kinds, so it gets only the account from the chart.
    let account = template("metrics-reader.yaml", "podMonitor=true")?;
    cluster.client("kubectl")?.args(["apply", "--filename=-"]).feed(&account)?;
    start_prometheus(&lab, &token(&cluster)?)?;
    wait_until_healthy(&lab, &cluster)?;
    eventually("Prometheus to be shown the names", || {
        let withheld = ask(&lab, "query?query=podlane_names_withheld", "/data/result")?;
        ensure!(withheld.iter().any(|series| series["value"][1] == "0"), "{withheld:?}");
        Ok(())
    })?;
    eventually("every rule to be evaluated", || {
        let rules = ask(&lab, "rules", "/data/groups/0/rules")?;
        let healthy = rules.iter().filter(|rule| rule["health"] == "ok").count();
        ensure!(healthy == alerts()?.len(), "{rules:?}");
        Ok(())
    })?;

    // Without kubelet, nothing starts the agent again.
    lab.service("node1", "kubelet")?.kill()?;
    cluster.signal_agent("node1", "SIGKILL")?;
    let alert = eventually("the alert", || agent_down(&lab)?.context("it is not active"))?;
    let summary = alert["annotations"]["summary"].as_str().unwrap_or_default();
    assert!(summary.contains("on node1 "), "{alert}");
    cluster.restart_kubelet(&lab.spec()?.nodes[0])?;
    wait_until_healthy(&lab, &cluster)?;

    cluster.install(&json!({"image": {"tag": "missing", "pullPolicy": "Never"}}))?;
    let pod = eventually("a pod that cannot start", || {
        let pod = discover(&lab, &cluster)?;
        let state = &pod["status"]["containerStatuses"][0]["state"];
        ensure!(state["waiting"]["reason"] == "ErrImageNeverPull", "{state}");
        Ok(pod)
    })?;
    eventually("the alert for that pod", || {
        let targets = ask(&lab, "query?query=up", "/data/result")?;
        let is_new = |series: &Value| series["metric"]["pod"] == pod["metadata"]["name"];
        ensure!(!targets.is_empty() && targets.iter().all(is_new), "{targets:?}");
        agent_down(&lab)?.map(drop).context("it is not active")
    })
}
