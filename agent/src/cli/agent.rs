//! `podlane agent`: the daemon.

use std::path::PathBuf;

use anyhow::Result;

use super::log::{Log, set_log_level};
use crate::daemon::{self, Launch};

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
    daemon::run(Launch { files: args.config, set_log_level }).await
}
