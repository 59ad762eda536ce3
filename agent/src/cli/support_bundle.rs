//! `podlane support-bundle`: one archive to attach to a bug report.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::output;
use crate::{host::files, inspect::support_bundle};

/// Write the node's state to one archive, with no credentials in it
#[derive(clap::Args)]
pub struct Args {
    /// Where to write it; - is standard output, for `kubectl exec`
    #[arg(default_value = "/tmp/podlane-support.tar.gz")]
    file: PathBuf,
}

pub async fn run(args: &Args) -> Result<()> {
    let archive = support_bundle::pack().await?;
    if args.file == Path::new("-") {
        return Ok(io::stdout().write_all(&archive)?);
    }
    files::write(&args.file, &archive, 0o600)?;
    output::print(&format!("wrote {}", args.file.display()))
}
