//! `kubectl podlane suggest`: the policies that allow what a namespace has been seen to do.
//!
//! [`inventory`] says who has each address. [`needs`] works out what each workload needs from the connections
//! that were seen, [`selectors`] finds the labels that pick a workload, and [`manifests`] writes the policies.

mod inventory;
mod manifests;
mod needs;
mod selectors;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Instant};

use anyhow::Result;
use podlane_messages::{
    output::{self, Output},
    record::Verdict,
};
use serde_json::json;

use self::{
    inventory::Inventory,
    manifests::Suggestion,
    needs::{Needs, Seen},
};
use super::session::Agents;

/// Watch a namespace, and print the smallest policies that allow what it has done
///
/// The connections that are open at the start count too. Those that network policy denies do not. The policies
/// have the annotation that audits them, so applying them changes no verdict. Ctrl-C ends the watch early.
#[derive(clap::Args)]
pub struct Suggest {
    /// How long to watch
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

impl Suggest {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect_to_namespace().await?;
        let (namespace, mut inventory) = (session.default_namespace(), Inventory::default());
        session.in_time(inventory.learn(&session.client, namespace)).await?;

        eprintln!("Watching the namespace {namespace} for {} s", self.seconds);
        let start = Instant::now();
        let (edges, observers) = session.edges(self.seconds, true).await?;
        observers.missing.ensure_all_answered()?;
        let seconds = start.elapsed().as_secs().min(self.seconds.into());

        session.in_time(inventory.learn(&session.client, namespace)).await?;
        let records: Vec<_> = edges
            .into_iter()
            .map(|it| it.record)
            .filter(|it| it.verdict != Verdict::Denied)
            .collect();
        session.in_time(inventory.learn_peers(&session.client, &records)).await?;
        let seen: BTreeSet<_> = records.into_iter().map(Seen::of).collect();
        let suggestion =
            Suggestion::of(&Needs::of(namespace, &seen, &inventory), &inventory, seconds);
        if self.output.is_json() {
            eprintln!("{}", suggestion.notes.join("\n"));
            let list = json!({"apiVersion": "v1", "kind": "List", "items": suggestion.policies});
            output::print(&serde_json::to_string_pretty(&list)?)
        } else {
            output::print(&suggestion.to_yaml()?)
        }
    }
}
