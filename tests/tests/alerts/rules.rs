//! When each alert fires, and when it stays silent.

use std::fs;
use std::process::Command;

use podlane_tests::{Result, Run, tools};
use serde_json::{Value, json};

use crate::{alerts, rule_file};

/// Series, each with one value a minute in promtool's notation.
type Input = &'static [(&'static str, &'static str)];

const UP: &str = r#"up{job="kube-system/podlane", instance="10.0.0.1:9712", pod="a"}"#;
const UP_NEXT_POD: &str = r#"up{job="kube-system/podlane", instance="10.0.0.1:9712", pod="b"}"#;
const UP_AWS_PORT: &str = r#"up{job="kube-system/podlane", instance="10.0.0.1:61678"}"#;
const UP_OTHER_JOB: &str = r#"up{job="other", instance="10.0.0.1:9712"}"#;
const UP_OTHER_NODE: &str = r#"up{job="podlane", instance="10.0.0.2:9712"}"#;
const AWS_NODE_RETURNED: &str = r#"podlane_problem{reason="AwsNodeReturned"}"#;
const REPAIR_FAILED: &str = r#"podlane_problem{reason="RepairFailed"}"#;
const CROWDED: &str = r#"podlane_problem{reason="FlowTableCrowded"}"#;
const WATCH: &str = r#"podlane_watch_current{kind="NetworkPolicy"}"#;
const ADD_FAILURES: &str = r#"podlane_add_failures_total{reason="SubnetFull"}"#;
const RETURNED: &str = "podlane_returned_pods_total";
const FREE: &str = r#"podlane_subnet_free_addresses{subnet="subnet-1"}"#;
const THROTTLED: &str = "podlane_ec2_throttled_total";
const EVICTED: &str = r#"podlane_flow_table_events_total{event="evicted"}"#;
const NO_PORT: &str = r#"podlane_drops_total{reason="no-free-port"}"#;
const OVER_PPS: &str = r#"podlane_ena_allowance_exceeded_total{allowance="pps"}"#;
const CALLS: (&str, &str) = ("podlane_ec2_calls_total", "0+10x120");
const LIMIT: (&str, &str) = ("podlane_flows_limit", "100x120");
const RISING: &str = "0+1x120";

/// An alert without its prefix, the minute in which it begins to fire, and the series.
const FIRING: &[(&str, u32, Input)] = &[
    ("AgentDown", 5, &[(UP, "1 1 0x120")]),
    ("AgentDown", 3, &[(UP, "0 0 stale"), (UP_NEXT_POD, "_ _ 0x120")]),
    ("NotScraped", 15, &[(UP_OTHER_JOB, "1x120")]),
    ("NotReady", 5, &[("podlane_ready", "0x120")]),
    ("AwsNodeReturned", 2, &[(AWS_NODE_RETURNED, "_ _ 1x120")]),
    ("WatchBehind", 5, &[(WATCH, "0x120"), (r#"podlane_problem{reason="WatchBehind"}"#, "1x120")]),
    ("Problem", 15, &[(REPAIR_FAILED, "1x120")]),
    ("PodsCannotStart", 11, &[(ADD_FAILURES, RISING)]),
    ("PodsKeepReturning", 31, &[(RETURNED, RISING)]),
    ("SubnetAlmostFull", 15, &[(FREE, "31x120")]),
    ("Ec2Throttled", 16, &[CALLS, (THROTTLED, "0+3x120")]),
    ("FlowTableFilling", 10, &[LIMIT, ("podlane_flows", "81x120")]),
    ("FlowTableCrowded", 10, &[(CROWDED, "1x120")]),
    ("FlowsEvicted", 11, &[(EVICTED, RISING)]),
    ("ConnectionsRefused", 6, &[(NO_PORT, RISING)]),
    ("ConnectionsRefused", 6, &[(r#"podlane_drops_total{reason="flow-table-full"}"#, RISING)]),
    ("AllowanceExceeded", 11, &[(OVER_PPS, RISING)]),
    (
        "MaxPodsMismatch",
        60,
        &[
            ("podlane_max_pods_mismatch", "1x120"),
            (r#"podlane_problem{reason="MaxPodsMismatch"}"#, "1x120"),
        ],
    ),
];

/// Series that come close to an alert, and for which none may fire.
const SILENT: &[(&str, Input)] = &[
    ("AgentDown", &[(UP, "1 0 0 1x120")]),
    ("AgentDown", &[(UP, "1x120"), (UP_AWS_PORT, "0x120"), (UP_OTHER_JOB, "0x120")]),
    ("NotScraped", &[(UP, "_x10 1x120")]),
    ("NotReady", &[("podlane_ready", "0x3 1x120")]),
    ("AwsNodeReturned", &[(r#"podlane_problem{reason="AwsNodeActive"}"#, "1x120")]),
    ("WatchBehind", &[(WATCH, "1 0 0 0 1x120")]),
    ("Problem", &[(REPAIR_FAILED, "1x10 stale")]),
    ("Problem", &[(r#"podlane_problem{reason="FastPathOff"}"#, "1x120")]),
    ("PodsCannotStart", &[(ADD_FAILURES, "0 1 2 3x120")]),
    ("PodsKeepReturning", &[(RETURNED, "0 5 10 14x120")]),
    ("SubnetAlmostFull", &[(FREE, "32x120")]),
    ("SubnetAlmostFull", &[(FREE, "0x10 200x120")]),
    ("Ec2Throttled", &[CALLS, (THROTTLED, RISING)]),
    ("Ec2Throttled", &[(CALLS.0, "0x120"), (THROTTLED, "0x120")]),
    ("FlowTableFilling", &[LIMIT, ("podlane_flows", "99x5 80x120")]),
    ("FlowTableCrowded", &[(CROWDED, "1x5 stale")]),
    ("FlowsEvicted", &[(EVICTED, "0 900x120")]),
    ("FlowsEvicted", &[(r#"podlane_flow_table_events_total{event="removed"}"#, RISING)]),
    ("ConnectionsRefused", &[(NO_PORT, "0 7x120")]),
    ("ConnectionsRefused", &[(r#"podlane_drops_total{reason="other"}"#, RISING)]),
    ("AllowanceExceeded", &[(OVER_PPS, "0 900x120")]),
    (
        "AllowanceExceeded",
        &[(r#"podlane_ena_allowance_exceeded_total{allowance="bw_in"}"#, RISING)],
    ),
    ("MaxPodsMismatch", &[("podlane_max_pods_mismatch", "1x50 0x120")]),
];

/// Expects that until `minute`, `alert` has fired and no other one has.
fn fired_until(minute: u32, alert: Option<&str>) -> Value {
    let sample = |name| json!({"labels": format!(r#"{{alertname="Podlane{name}"}}"#), "value": 1});
    json!({
        "expr": r#"count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[3h]))"#,
        "eval_time": format!("{minute}m"),
        "exp_samples": alert.into_iter().map(sample).collect::<Vec<_>>(),
    })
}

fn scenario(alert: &str, input: Input, expectations: &[Value]) -> Value {
    let healthy_node = (alert != "NotScraped").then_some(&(UP_OTHER_NODE, "1x120"));
    let series = input.iter().chain(healthy_node);
    let series: Vec<_> =
        series.map(|(name, values)| json!({"series": name, "values": values})).collect();
    json!({"name": alert, "interval": "1m", "input_series": series, "promql_expr_test": expectations})
}

#[test]
fn each_alert_fires_when_it_should_and_only_then() -> Result<()> {
    let firing = FIRING.iter().map(|&(alert, minute, input)| {
        let expectations = [(minute - 1, None), (minute, Some(alert)), (120, Some(alert))];
        scenario(alert, input, &expectations.map(|(minute, alert)| fired_until(minute, alert)))
    });
    let silent =
        SILENT.iter().map(|(alert, input)| scenario(alert, input, &[fired_until(120, None)]));
    let tests: Vec<_> = firing.chain(silent).collect();
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, json!({"rule_files": [rule_file()], "tests": tests}).to_string())?;
    let report =
        Command::new(tools::find("promtool")?).args(["test", "rules"]).arg(file.path()).run()?;
    assert!(report.contains("SUCCESS"), "{report}");
    Ok(())
}

#[test]
fn each_alert_has_a_firing_and_a_silent_case() -> Result<()> {
    for (name, _) in alerts()? {
        let short = name.trim_start_matches("Podlane");
        assert!(FIRING.iter().any(|case| case.0 == short), "{name} has no firing case");
        assert!(SILENT.iter().any(|case| case.0 == short), "{name} has no silent case");
    }
    Ok(())
}
