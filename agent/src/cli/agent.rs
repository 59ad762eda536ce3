//! `podlane agent`: the daemon.

use std::path::PathBuf;

use anyhow::Result;

use super::{
    log::{Log, set_log_level},
    observe::connection_log,
};
use crate::{
    daemon::{self, Launch},
    settings::Settings,
};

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
    daemon::run(Launch { files: args.config, set_log_level, set_logs }).await
}

fn set_logs(settings: &Settings) {
    set_log_level(settings.log_level);
    connection_log::configure(settings.connection_log);
}
