//! `podlane policies`: the rules that the maps have for each pod.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, bail};
use podlane_abi::wide::Subject;
use podlane_messages::policies::{self, PodRules};
use podlane_policy::{ListedRule, Listing};

use super::{output::Output, report_or_warn};
use crate::{
    datapath::SubjectsInForce, names::Names, report::PodReport, settings::PolicyMode, store,
};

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

fn rules_of(pod: &PodReport, subjects: &[Subject], listing: &Listing) -> Vec<ListedRule> {
    let subject = subjects.iter().find(|subject| subject.address == pod.address);
    let sets = subject.into_iter().flat_map(|subject| [subject.ingress, subject.egress]);
    sets.flat_map(|set| listing.enforced(set)).collect()
}

/// The agent writes the words for a generation just after it has put that in force.
fn in_force() -> Result<(SubjectsInForce, Listing)> {
    for _ in 0..20 {
        let (subjects, listing) = (SubjectsInForce::read()?, store::read_policy_rules()?);
        if listing.generation == subjects.switch.generation {
            return Ok((subjects, listing));
        }
        sleep(Duration::from_millis(100));
    }
    bail!("the agent has not recorded the rules that are in force; see `podlane status`")
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    let (names, (subjects, listing)) = (Names::of(&report), in_force()?);
    let enforced = subjects.switch.is_audit == 0;
    if !enforced {
        eprintln!("policy.mode is audit, so what these rules deny is only recorded");
    } else if report.policy.is_some_and(|policy| policy.mode == PolicyMode::Off) {
        eprintln!("network policy is off on this node; see the setting policy.mode");
    }
    let only = args.pod.as_deref().map(|pod| names.interface_of(pod)).transpose()?;
    let pods =
        names.interfaces().iter().filter(|pod| only.is_none_or(|only| only.address == pod.address));
    let row = |pod: &PodReport| {
        let namespace = pod.pod.split_once('/').map_or("", |(namespace, _)| namespace);
        let audited = listing.audit.as_ref().map(|audit| rules_of(pod, &subjects.audited, audit));
        PodRules {
            pod: pod.pod.clone(),
            address: pod.address,
            enforced,
            rules: rules_of(pod, &subjects.enforced, &listing),
            audited_rules: audited.unwrap_or_default(),
            refusals: listing.refusals(namespace).cloned().collect(),
        }
    };
    let mut rows: Vec<_> = pods.map(row).collect();
    rows.sort_by(|a, b| a.pod.cmp(&b.pod));
    args.output.print(&rows, |rows| policies::describe(&Vec::from_iter(rows)))
}
