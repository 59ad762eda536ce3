//! What operators use: inspection, doctor, metrics, the takeover from aws-node, and uninstalling.

mod agent;
mod aws_check;
mod aws_node;
mod doctor;
mod health;
mod impostors;
mod inspect;
mod metrics;
mod migration;
mod odd_enis;
mod open_flows;
mod policy_agent;
mod services;
mod takeover;
mod uninstall;
mod whole_cluster;

use podlane_tests::{Context, Result, Run, TestLab};
use serde_json::Value;

/// Runs a podlane command on node1, and returns whether it succeeded and all that it printed.
fn podlane(lab: &TestLab, line: &str) -> Result<(bool, String)> {
    let output = lab.command("node1", "podlane")?.args(line.split(' ')).output_for(b"")?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

/// The first item of a JSON array whose `field` is `value`.
fn find<'a>(items: &'a Value, field: &str, value: &str) -> Result<&'a Value> {
    let found = items.as_array().into_iter().flatten().find(|item| item[field] == value);
    found.with_context(|| format!("no {field} is {value} in {items}"))
}
