//! `podlane agent`: the daemon.

use std::path::PathBuf;

use anyhow::Result;

use super::log::Log;
use crate::daemon;

/// Run the node agent
#[derive(clap::Args)]
pub struct Args {
    /// A settings file, which is reloaded when it changes. A later one replaces top-level keys
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    log: Log,
}

pub async fn run(args: Args) -> Result<()> {
    args.log.start()?;
    daemon::run(args.config).await
}
