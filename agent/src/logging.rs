//! The log on standard error, whose level follows the settings.

use std::{io, sync::OnceLock};

use anyhow::Result;
use tracing_subscriber::{EnvFilter, Registry, fmt, prelude::*, reload};

use crate::settings::LogLevel;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum LogFormat {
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

pub fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        let _ = handle.reload(filter(level));
    }
}

pub fn start(format: LogFormat) -> Result<()> {
    let (filter, handle) = reload::Layer::new(filter(LogLevel::default()));
    FILTER.get_or_init(|| handle);
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(false).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).try_init()?;
    Ok(())
}
