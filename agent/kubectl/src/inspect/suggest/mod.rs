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
    record::{Record, RecordFilter, Verdict},
};
use serde_json::json;
use tokio::signal::ctrl_c;

use self::{
    inventory::Inventory,
    manifests::Suggestion,
    needs::{Needs, Seen},
};
use super::{agents::Agents, records::follow_nodes};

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
    pub async fn run(mut self) -> Result<()> {
        let namespace = self.agents.default_namespace().await?;
        self.agents.namespace = Some(namespace.clone());
        let (nodes, client) = (self.agents.find().await?, self.agents.client().await?);
        let mut inventory = Inventory::default();
        self.agents.in_time(inventory.learn(client.clone())).await?;

        eprintln!("Watching the namespace {namespace} for {} s", self.seconds);
        let filter = RecordFilter {
            verdict: vec![Verdict::Opened, Verdict::Audited],
            ..RecordFilter::default()
        };
        let flags = [filter.flags(), vec![format!("--seconds={}", self.seconds)]].concat();
        let (mut seen, start) = (BTreeSet::new(), Instant::now());
        let note = |record: Record| {
            let connection = Seen::of(record);
            seen.extend(connection.may_concern(&namespace, &inventory).then_some(connection));
            Ok(())
        };
        tokio::select! {
            outcome = follow_nodes(&self.agents, nodes, |_| flags.clone(), note) => outcome?,
            interrupted = ctrl_c() => interrupted?,
        }
        let seconds = start.elapsed().as_secs().min(self.seconds.into());

        self.agents.in_time(inventory.learn(client)).await?;
        let suggestion =
            Suggestion::of(&Needs::of(&namespace, &seen, &inventory), &inventory, seconds);
        if self.output.is_json() {
            eprintln!("{}", suggestion.notes.join("\n"));
            let list = json!({"apiVersion": "v1", "kind": "List", "items": suggestion.policies});
            output::print(&serde_json::to_string_pretty(&list)?)
        } else {
            output::print(&suggestion.to_yaml()?)
        }
    }
}
