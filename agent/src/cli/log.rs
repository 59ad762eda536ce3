//! The flag for the log of the commands that keep running.

use anyhow::Result;

use crate::logging::{self, LogFormat};

#[derive(clap::Args)]
pub struct Log {
    /// How to write the log. RUST_LOG overrides the setting logLevel
    #[arg(long, value_enum, default_value_t, env = "PODLANE_LOG_FORMAT", ignore_case = true)]
    log_format: LogFormat,
}

impl Log {
    pub fn start(&self) -> Result<()> {
        logging::start(self.log_format)
    }
}
