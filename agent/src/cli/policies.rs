//! `podlane policies`: the rules that the maps have for each pod.

use anyhow::Result;
use podlane_messages::policies::describe;

use super::{output::Output, report_or_warn};
use crate::{inspect::policies, settings::PolicyMode};

/// Show the network policy rules in force for each pod
///
/// In each direction the first rule that matches decides. What no rule matches is allowed. An
/// exemption is a rule that podlane adds by itself. Below the rules come those that audited policies would
/// give, and the policies that are not enforced as they are written.
#[derive(clap::Args)]
pub struct Args {
    /// Only this pod, as NAME or NAMESPACE/NAME
    #[arg(long)]
    pod: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    let rows = policies::list(&report, args.pod.as_deref())?;
    if rows.iter().any(|row| !row.enforced) {
        eprintln!("policy.mode is audit, so what these rules deny is only recorded");
    } else if report.policy.is_some_and(|policy| policy.mode == PolicyMode::Off) {
        eprintln!("network policy is off on this node; see the setting policy.mode");
    }
    args.output.print(&rows, |rows| describe(&Vec::from_iter(rows)))
}
