//! `podlane watchdog`: the cluster's one watcher of the agents.

use anyhow::Result;

use super::log::Log;
use crate::{settings::DEFAULT_TAINT_KEY, watchdog};

/// Keep new pods off nodes whose agent is not ready; the chart runs one for the cluster
#[derive(clap::Args)]
pub struct Args {
    /// The setting capacity.taintKey, which critical pods that fit nowhere are made to tolerate
    #[arg(long, value_name = "KEY", default_value = DEFAULT_TAINT_KEY)]
    taint_key: String,
    #[command(flatten)]
    log: Log,
}

pub async fn run(args: &Args) -> Result<()> {
    args.log.start()?;
    watchdog::run(&args.taint_key).await
}
