//! `podlane config`: checks settings files and prints their schema.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use crate::settings;

/// Check settings files, or print their JSON Schema
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Check settings as the agent would read them, together with aws-node's variables
    Check {
        /// A settings file, or the chart's values. A later file replaces an earlier one's top-level keys
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the JSON Schema of a settings file
    Schema,
}

#[expect(clippy::unused_async, reason = "every command has this signature")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match args.command {
        Command::Schema => out.write_all(settings::schema().as_bytes())?,
        Command::Check { files } => {
            let loaded =
                settings::load_with_values(&files, settings::Environment::variables().collect())?;
            for warning in &loaded.warnings {
                eprintln!("warning: {warning}");
            }
            for file in &files {
                writeln!(out, "{}: ok", file.display())?;
            }
        }
    }
    Ok(())
}
