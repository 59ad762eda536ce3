//! The series, and the chart's use of them.

use std::{collections::BTreeSet, fs, process::Command};

use podlane_tests::{
    Connection, Context, Echo, INTERNET, PodSpec, Protocol, Result, Run, Spec, TestLab, eventually,
    tools,
};

fn series_in(text: &str, prefix: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(prefix) && *word != prefix).map(String::from).collect()
}

fn value(page: &str, series: &str) -> Result<f64> {
    let found = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    Ok(found.with_context(|| format!("there is no {series} in\n{page}"))?.parse()?)
}

#[test]
fn every_series_of_the_chart_and_of_aws_nodes_dashboards_is_served() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let agent = lab.agent("node1")?;
    let pod = lab.add_pod("node1", PodSpec::from("web").host_port("tcp", 80, 80))?;
    assert!(lab.add_pod("node1", PodSpec::from("twin").host_port("tcp", 80, 80)).is_err());
    let _server = Echo::start(&lab.netns("internet")?, 80)?;
    Connection::once(&pod.netns, Protocol::Udp, (INTERNET, 80))?;
    agent.set_settings("nonsense: 1")?;

    let page = eventually("the problem's series", || {
        let (_, page) = agent.get(9712, "/metrics")?;
        value(&page, r#"podlane_problem{reason="InvalidSettings"}"#).map(|_| page)
    })?;
    for (series, wanted) in [
        (r#"podlane_addresses{state="used"}"#, 1.0),
        (r#"podlane_packets_total{path="snat"}"#, 2.0),
        (r#"podlane_add_failures_total{reason="HostPortTaken"}"#, 1.0),
        ("podlane_add_duration_seconds_count", 2.0),
        (r#"podlane_add_failures_total{reason="SubnetFull"}"#, 0.0),
        (r#"podlane_ec2_errors_total{action="DetachNetworkInterface"}"#, 0.0),
    ] {
        assert!((value(&page, series)? - wanted).abs() < 0.5, "{series} in\n{page}");
    }

    let mut helm = Command::new(tools::find("helm")?);
    helm.arg("template")
        .arg(tools::repository().join("deploy/chart"))
        .args(["--kube-version", "1.34.0"]);
    let chart = helm
        .args([
            "--set",
            "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true",
        ])
        .run()?;
    let samples: Vec<_> = page.lines().filter(|line| !line.starts_with('#')).collect();
    let (mut used, served) =
        (series_in(&chart, "podlane_"), series_in(&samples.join("\n"), "podlane_"));
    // Only an ENA has these. The agent's unit tests check their names.
    assert!(used.remove("podlane_ena_allowance_exceeded_total"));
    assert!(used.remove("podlane_ena_conntrack_allowance_available"));
    // Only a node of a cluster has watches and policies. The suite `policy` reads these.
    assert!(used.remove("podlane_watch_current") && used.remove("podlane_policy_denials_total"));
    assert!(used.len() > 10 && used.is_subset(&served), "not served: {:?}", &used - &served);

    let manual = fs::read_to_string(tools::repository().join("docs/metrics.md"))?;
    assert!(
        served.iter().all(|series| series.contains("duration") || manual.contains(series)),
        "the manual lacks one of {served:?}"
    );
    let (_, page) = agent.get(61678, "/metrics")?;
    assert_eq!(series_in(&page, "awscni_"), series_in(&manual, "awscni_"));
    assert!((value(&page, "awscni_assigned_ip_addresses")? - 1.0).abs() < 0.5);
    value(&page, r#"awscni_ec2api_req_count{fn="DescribeNetworkInterfaces"}"#).map(drop)
}
