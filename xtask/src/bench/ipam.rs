//! `cargo xtask bench ipam`: the real planner on a simulated fleet, in virtual time.

use anyhow::{Result, ensure};
use podlane_lab::tools;

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes share the account's rate limits
    #[arg(long, default_value_t = 1000)]
    nodes: u64,
    /// The same seed gives the same figures on any machine
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run this workload alone
    #[arg(long, value_parser = ["steady", "rolling", "cron", "cold"])]
    workload: Option<String>,
    #[arg(long, default_value = "table", value_parser = ["table", "json"])]
    output: String,
}

pub fn run(Args { nodes, seed, workload, output }: &Args) -> Result<()> {
    let status = tools::cargo()
        .args(["run", "--quiet", "--package=podlane-ipam", "--example=fleet"])
        // Only the planner needs optimising, so its dependencies are not compiled again.
        .args(["--config=profile.dev.package.podlane-ipam.opt-level=2", "--"])
        .args([format!("--nodes={nodes}"), format!("--seed={seed}"), format!("--output={output}")])
        .args(workload.iter().map(|name| format!("--workload={name}")))
        .status()?;
    ensure!(status.success(), "the simulation failed ({status})");
    Ok(())
}
