//! What an operator sees, and the modes.

use std::thread;

use podlane_tests::{Context, Result, ensure, eventually};
use serde_json::json;

use crate::probe::{await_table, check_calls};
use crate::site::{Site, for_xa};

fn podlane(site: &Site, command: &str) -> Result<String> {
    site.lab.sh("node1", &format!("podlane {command} 2>&1"))
}

pub fn has_line(text: &str, words: &[&str]) -> Result<()> {
    ensure!(
        text.lines().any(|line| words.iter().all(|word| line.contains(word))),
        "no line has {words:?}:\n{text}"
    );
    Ok(())
}

fn metrics(site: &Site) -> Result<String> {
    Ok(site.lab.agent("node1")?.get(9712, "/metrics")?.1)
}

pub fn the_commands_and_the_metrics_name_the_policy(site: &Site) -> Result<()> {
    let rules = json!([{"from": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"port": 80}]}]);
    let name = format!("NetworkPolicy x/{}-0", site.set_policies(&[for_xa("Ingress", &rules)])?);
    let call = [(&site.get("xc").netns, (site.get("xa").ip, 80), false)];
    check_calls(&call)?;
    has_line(&podlane(site, "status")?, &["Policy", "enforce, by default"])?;
    has_line(
        &podlane(site, "policies --pod xa")?,
        &["x/xa", "ingress", "accept", "192.0.2.0/24", "80/tcp", &name],
    )?;
    has_line(&podlane(site, "flows --pod xc")?, &["tcp", "x/xc", "x/xa", "denied", &name])?;
    has_line(&podlane(site, "drops")?, &[&name, "ingress", " 2 "])?;
    has_line(&metrics(site)?, &["podlane_policy_denials_total", &name, "\"denied\"} 2"])?;
    has_line(&metrics(site)?, &[r#"podlane_watch_current{kind="NetworkPolicy"} 1"#])?;
    let lab = &site.lab;
    let trace = thread::scope(|scope| {
        let tracing = scope.spawn(|| lab.sh("node1", "podlane trace --drops --pod xa --count 1"));
        while !tracing.is_finished() {
            check_calls(&call)?;
        }
        tracing.join().expect("it does not panic")
    })?;
    has_line(&trace, &["policy-denied by", &name])
}

pub fn a_policy_that_is_too_large_gets_an_event(site: &Site) -> Result<()> {
    let ports: Vec<_> = (1..=4097).map(|port| json!({"port": port})).collect();
    let round = site.set_policies(&[for_xa("Ingress", &json!([{"ports": ports}]))])?;
    site.await_event(&["PolicyRefused", &format!("networkpolicy/{round}-0"), "the limit is 4096"])?;
    await_table(site, &|c| c.to != "xa")
}

pub fn each_mode_does_what_it_says(site: &Site) -> Result<()> {
    let name = site.set_policies(&[for_xa("Ingress", &json!([]))])? + "-0";
    let in_mode = |mode: &str| site.install(&json!({"policy": {"mode": mode}}));
    in_mode("audit")?;
    await_table(site, &|_| true).context("audit")?;
    eventually("the audit's findings", || {
        has_line(&site.cluster.agent_log("node1"), &["would deny a connection", &name])?;
        has_line(&podlane(site, "flows --pod xa")?, &["audited", &name])?;
        has_line(&podlane(site, "status")?, &["NetworkPolicyNotEnforced"])?;
        let page = metrics(site)?;
        ensure!(
            page.lines().any(|line| line.contains("\"audited\"") && !line.ends_with(" 0")),
            page
        );
        Ok(())
    })?;
    in_mode("strict")?;
    site.set_policies(&[
        for_xa("Ingress", &json!([])),
        json!({"namespace": "y", "podSelector": {}, "ingress": [{}]}),
    ])?;
    await_table(site, &|c| (c.from == "xa" || c.from.starts_with('y')) && c.to.starts_with('y'))
        .context("strict")?;
    in_mode("off")?;
    await_table(site, &|_| true).context("off")?;
    in_mode("enforce")?;
    await_table(site, &|c| c.to != "xa").context("enforce")
}
