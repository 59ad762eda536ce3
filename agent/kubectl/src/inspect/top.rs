//! `kubectl podlane top`: the pods that use the most of their nodes' flow tables.

use anyhow::Result;
use podlane_messages::{
    output::{Output, table},
    question::Question,
    usage::{Ranking, Usage},
};
use serde::Serialize;

use super::session::{Agents, Answers, Missing, Privilege, paragraphs};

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

#[derive(Serialize)]
struct NodeUsage {
    node: String,
    #[serde(flatten)]
    usage: Usage,
}

#[derive(Serialize)]
struct Ranked {
    pods: Vec<NodeUsage>,
    #[serde(flatten)]
    missing: Missing,
}

impl Top {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Tenant).await?;
        let question = Question::Top { namespace: session.namespace() };
        let Answers { by_node, missing } = session.ask(session.find().await?, &question).await?;
        let on_node = |(node, pods): (String, Vec<Usage>)| {
            pods.into_iter().map(move |usage| NodeUsage { node: node.clone(), usage })
        };
        let mut pods: Vec<_> = by_node.into_iter().flat_map(on_node).collect();
        self.ranking.apply(&mut pods, |row: &NodeUsage| &row.usage);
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
