//! `kubectl podlane top`: the pods that use the most of their nodes' flow tables.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::agents::{Agents, Answers, Missing, paragraphs};
use crate::output::{Output, table};

/// Rank the cluster's pods by connections, SNAT ports, denied connections or dropped packets
#[derive(clap::Args)]
pub struct Top {
    #[command(flatten)]
    ranking: Ranking,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

/// What one pod has in its node's tables. This is also a row of `podlane top`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub pod: String,
    /// The connections that it has opened or accepted.
    pub flows: u32,
    pub snat_ports: u32,
    /// Connections from it or to it that network policy has denied in the last two minutes.
    pub denied: u32,
    /// Packets from it or to it that the programs have dropped since it started.
    pub drops: u64,
}

#[derive(clap::Args)]
pub struct Ranking {
    /// What to rank the pods by
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    sort_by: Measure,
    /// Show at most this many; 0 shows all
    #[arg(long, default_value_t = 20)]
    limit: usize,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Measure {
    #[default]
    Flows,
    SnatPorts,
    Denied,
    Drops,
}

#[derive(Serialize)]
struct Row {
    node: String,
    #[serde(flatten)]
    usage: Usage,
}

#[derive(Serialize)]
struct Ranked {
    pods: Vec<Row>,
    #[serde(flatten)]
    missing: Missing,
}

impl Ranking {
    pub fn apply<T>(&self, rows: &mut Vec<T>, usage: impl Fn(&T) -> &Usage) {
        let measure = |usage: &Usage| match self.sort_by {
            Measure::Flows => usage.flows.into(),
            Measure::SnatPorts => usage.snat_ports.into(),
            Measure::Denied => usage.denied.into(),
            Measure::Drops => usage.drops,
        };
        rows.sort_by_key(|row| std::cmp::Reverse(measure(usage(row))));
        if self.limit > 0 {
            rows.truncate(self.limit);
        }
    }
}

impl Usage {
    pub const HEADER: [&str; 5] = ["POD", "FLOWS", "SNAT PORTS", "DENIED", "DROPS"];

    pub fn cells(&self) -> [String; 5] {
        let [flows, ports, denied] =
            [self.flows, self.snat_ports, self.denied].map(|n| n.to_string());
        [self.pod.clone(), flows, ports, denied, self.drops.to_string()]
    }
}

impl Top {
    pub async fn run(&self) -> Result<()> {
        let Answers { by_node, missing } =
            self.agents.ask_for::<Vec<Usage>>(&["top", "--limit=0"]).await?;
        let on_node = |(node, pods): (String, Vec<Usage>)| {
            pods.into_iter().map(move |usage| Row { node: node.clone(), usage })
        };
        let mut pods: Vec<_> = by_node.into_iter().flat_map(on_node).collect();
        if let Some(namespace) = &self.agents.namespace {
            pods.retain(|row| row.usage.pod.split('/').next() == Some(namespace));
        }
        self.ranking.apply(&mut pods, |row: &Row| &row.usage);
        let ranked = Ranked { pods, missing };
        self.output.print(&ranked, Ranked::describe)?;
        ranked.missing.ensure_all_answered()
    }
}

impl Ranked {
    fn describe(&self) -> String {
        let with_node = |[pod, flows, ports, denied, drops]: [String; 5], node: &str| {
            [pod, node.to_owned(), flows, ports, denied, drops]
        };
        let header = with_node(Usage::HEADER.map(Into::into), "NODE");
        let rows = self.pods.iter().map(|row| with_node(row.usage.cells(), &row.node));
        paragraphs([table(header.each_ref().map(String::as_str), rows), self.missing.describe()])
    }
}
