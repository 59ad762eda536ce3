//! `podlane agent`: the daemon, and its log.

use std::{io, path::PathBuf, sync::OnceLock};

use anyhow::Result;
use tracing_subscriber::{EnvFilter, Registry, fmt, prelude::*, reload};

use crate::{
    daemon::{self, Launch},
    settings::LogLevel,
};

/// Run the node agent
#[derive(clap::Args)]
pub struct Args {
    /// A settings file, which is reloaded when it changes. A later one replaces top-level keys
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// How to write the log. RUST_LOG overrides the setting logLevel
    #[arg(long, value_enum, default_value_t, env = "PODLANE_LOG_FORMAT", ignore_case = true)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// The libraries' own lines would repeat the agent's, and at lower levels hold credentials.
fn filter(level: LogLevel) -> EnvFilter {
    let ours = format!("error,kube_client=off,podlane={}", level.as_str());
    EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(ours))
}

fn set_log_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        let _ = handle.reload(filter(level));
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (filter, handle) = reload::Layer::new(filter(LogLevel::default()));
    FILTER.get_or_init(|| handle);
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(false).with_target(false);
    let lines = match args.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).try_init()?;
    daemon::run(Launch { files: args.config, set_log_level }).await
}
