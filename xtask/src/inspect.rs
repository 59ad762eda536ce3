//! `cargo xtask inspect`: podlane's own commands, run on a node.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use podlane_lab::Lab;

#[derive(clap::Args)]
pub struct Args {
    /// The lab [default: `default`]
    #[arg(long)]
    name: Option<String>,
    /// The node [default: the first]
    #[arg(long)]
    node: Option<String>,
    /// What to pass to podlane, such as `status --output json`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let lab = Lab::open(args.name.as_deref().unwrap_or("default"))?;
    let first = lab.spec()?.nodes.first().map(|node| node.name.clone());
    let node = args.node.clone().or(first).context("the lab has no nodes")?;
    Err(lab.command(&node, "podlane")?.args(&args.command).exec().into())
}
