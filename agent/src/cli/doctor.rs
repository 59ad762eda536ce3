//! `podlane doctor`: prints what the checks have found.

use anyhow::{Result, ensure};
use podlane_messages::checks::{Check, Grade};

use super::output::{Output, table};
use crate::doctor;

/// Check the node, EC2 and the agent against each other; fails if a check does
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: &Args) -> Result<()> {
    let report = Box::pin(doctor::examine()).await?;
    let checks = &report.checks;
    let row = |Check { name, status, message }: &Check| {
        [format!("{status:?}").to_lowercase(), name.clone(), message.clone()]
    };
    args.output
        .print(&serde_json::to_value(&report)?, |_| table(["", "", ""], checks.iter().map(row)))?;
    let failed = checks.iter().filter(|check| check.status == Grade::Fail);
    let failed: Vec<_> = failed.map(|check| check.name.as_str()).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}
