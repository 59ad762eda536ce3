//! The chart's alerts: against made-up series with promtool, and against an agent in Prometheus.

mod prometheus;
mod rules;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use podlane_tests::{Context, Result, tools};
use serde_json::Value;

fn rule_file() -> PathBuf {
    tools::repository().join("deploy/chart/files/alerts.yaml")
}

/// Each alert's name and rule.
fn alerts() -> Result<Vec<(String, Value)>> {
    let file: Value = serde_saphyr::from_str(&fs::read_to_string(rule_file())?)?;
    let groups = file["groups"].as_array().context("there are no groups")?;
    let rules = groups.iter().filter_map(|group| group["rules"].as_array()).flatten();
    rules
        .map(|rule| Ok((rule["alert"].as_str().context("no name")?.into(), rule.clone())))
        .collect()
}

#[test]
fn each_alert_links_to_its_own_section_of_the_manual() -> Result<()> {
    let manual = fs::read_to_string(tools::repository().join("docs/alerts.md"))?;
    let sections: BTreeSet<_> =
        manual.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    let alerts = alerts()?;
    assert_eq!(sections, alerts.iter().map(|(name, _)| name.as_str()).collect());
    for (name, rule) in &alerts {
        let link = format!("docs/alerts.md#{}", name.to_lowercase());
        assert_eq!(rule["annotations"]["runbook"], link);
    }
    let linked =
        prometheus::rendered("alerts=true,monitoring.runbookUrl=https://example.com/alerts")?;
    let first = &linked["groups"][0]["rules"][0]["annotations"];
    assert_eq!(first["runbook_url"], "https://example.com/alerts#podlaneagentdown");
    Ok(())
}

#[test]
fn the_dashboard_shows_denials_subnets_and_allowances_for_the_chosen_cluster() -> Result<()> {
    let file = fs::read_to_string(tools::repository().join("deploy/chart/files/dashboard.json"))?;
    let dashboard: Value = serde_json::from_str(&file)?;
    let panels = dashboard["panels"].as_array().context("there are no panels")?;
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let queries: Vec<_> = targets.filter_map(|target| target["expr"].as_str()).collect();
    for series in ["policy_denials_total", "subnet_free_addresses", "ena_allowance_exceeded_total"]
    {
        assert!(queries.iter().any(|query| query.contains(series)), "{series}");
    }
    for query in queries {
        assert_eq!(
            query.matches("podlane_").count(),
            query.matches("cluster=~\"$cluster\"").count(),
            "{query}"
        );
    }
    Ok(())
}
