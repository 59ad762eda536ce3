//! `podlane policies`: the rules that the maps have for each pod.

use std::{collections::BTreeSet, net::IpAddr, thread::sleep, time::Duration};

use anyhow::{Result, bail};
use podlane_abi::{PolicySwitch, wide::Subject};
use podlane_policy::{ListedRefusal, ListedRule, Listing};
use serde::Serialize;

use super::{
    output::{self, Output, joined},
    report_or_warn,
};
use crate::{datapath, names::Names, report::PodReport, settings::PolicyMode, store};

/// Show the network policy rules in force for each pod
///
/// In each direction the first rule that matches decides. What no rule matches is allowed. An
/// exemption is a rule that podlane adds by itself. Policies that are not enforced as they are written
/// are listed below the rules.
#[derive(clap::Args)]
pub struct Args {
    /// Only this pod, as NAME or NAMESPACE/NAME
    #[arg(long)]
    pod: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Row<'a> {
    pod: &'a str,
    address: IpAddr,
    /// False if what the rules deny is only recorded.
    enforced: bool,
    rules: Vec<ListedRule>,
    /// The policies of its namespace or of the cluster that are not enforced as they are written.
    refusals: Vec<&'a ListedRefusal>,
}

impl Row<'_> {
    fn lines(&self) -> Vec<[String; 6]> {
        let list = |items: &Option<Vec<String>>| match items.as_deref() {
            None => "any".to_owned(),
            Some([]) => "none".to_owned(),
            Some(items) => joined(items),
        };
        let line = |rule: &ListedRule| {
            let (direction, action) =
                (rule.direction.to_string(), rule.action.to_string().to_lowercase());
            [
                self.pod.to_owned(),
                direction,
                action,
                list(&rule.peers),
                list(&rule.ports),
                rule.policy.clone(),
            ]
        };
        if self.rules.is_empty() {
            return vec![[self.pod, "both", "accept", "any", "any", "-"].map(str::to_owned)];
        }
        self.rules.iter().map(line).collect()
    }
}

fn as_text(rows: &[Row<'_>]) -> String {
    let header = ["POD", "DIRECTION", "ACTION", "PEERS", "PORTS", "POLICY"];
    let rules = output::table(header, rows.iter().flat_map(Row::lines));
    let refusals = rows.iter().flat_map(|row| &row.refusals);
    let refusals: BTreeSet<_> = refusals.map(|it| [it.policy.clone(), it.reason.clone()]).collect();
    if refusals.is_empty() {
        return rules;
    }
    format!("{rules}\n\n{}", output::table(["NOT ENFORCED AS WRITTEN", "REASON"], refusals))
}

/// The agent writes the words for a generation just after it has put that in force.
fn in_force() -> Result<(PolicySwitch, Vec<Subject>, Listing)> {
    for _ in 0..20 {
        let ((switch, subjects), listing) =
            (datapath::subjects_in_force()?, store::read_policy_rules()?);
        if listing.generation == switch.generation {
            return Ok((switch, subjects, listing));
        }
        sleep(Duration::from_millis(100));
    }
    bail!("the agent has not recorded the rules that are in force; see `podlane status`")
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    let (names, (switch, subjects, listing)) = (Names::of(&report), in_force()?);
    if switch.is_audit != 0 {
        eprintln!("policy.mode is audit, so what these rules deny is only recorded");
    } else if report.policy.is_some_and(|policy| policy.mode == PolicyMode::Off) {
        eprintln!("network policy is off on this node; see the setting policy.mode");
    }
    let only = args.pod.as_deref().map(|pod| names.interface_of(pod)).transpose()?;
    let pods =
        names.interfaces().iter().filter(|pod| only.is_none_or(|only| only.address == pod.address));
    let mut rows: Vec<_> = pods
        .map(|&PodReport { ref pod, address, .. }| {
            let subject = subjects.iter().find(|subject| subject.address == address);
            let sets = subject.into_iter().flat_map(|subject| [subject.ingress, subject.egress]);
            let rules = sets.flat_map(|set| listing.enforced(set)).collect();
            let namespace = pod.split_once('/').map_or("", |(namespace, _)| namespace);
            let refusals = listing.refusals(namespace).collect();
            Row { pod, address, enforced: switch.is_audit == 0, rules, refusals }
        })
        .collect();
    rows.sort_by_key(|row| row.pod);
    args.output.print(&rows, |rows| as_text(rows))
}
