//! `podlane uninstall`.

use anyhow::Result;

use crate::uninstall::{self, Options};

/// Remove podlane from this node, once its agent has stopped
///
/// The chart's cleanup.enabled runs this on every node.
#[derive(clap::Args)]
pub struct Args {
    /// Go on although pods use podlane; they lose their network
    #[arg(long)]
    force: bool,
    /// Leave the ENIs and addresses attached, for aws-node to adopt
    #[arg(long)]
    keep_enis: bool,
    /// Try until it works and then idle, answering the DaemonSet's probes
    #[arg(long)]
    stay: bool,
}

pub async fn run(&Args { force, keep_enis, stay }: &Args) -> Result<()> {
    let options = Options { force, keep_enis };
    if stay { uninstall::run_and_stay(&options).await } else { uninstall::run(&options).await }
}
