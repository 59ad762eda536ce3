//! `kubectl podlane map`: who talks to whom, as a picture.
//!
//! [`graph`] puts the nodes' edges together. [`notations`] writes that for other programs, and [`page`] draws it.

mod graph;
mod notations;
mod page;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use podlane_messages::output;

use self::graph::Graph;
use super::session::{Agents, Privilege};

/// Watch the connections, and draw the workloads, Services and outside hosts, with bytes and denials on the edges
///
/// The bytes are those of the time that it watches. The denials include those of the two minutes before.
#[derive(clap::Args)]
pub struct Map {
    /// How long to watch
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Draw at most this many edges: those with denials first, and then the busiest
    #[arg(long, default_value_t = 150, value_parser = clap::value_parser!(u16).range(1..=500))]
    limit: u16,
    /// How to print
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,
    #[command(flatten)]
    agents: Agents,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Dot,
    Mermaid,
    /// One file that needs no server and no network
    Html,
}

impl Map {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Tenant).await?;
        eprintln!("Watching for {} s", self.seconds);
        let (mut edges, observers) = session.edges(self.seconds, false).await?;
        ensure!(
            !observers.is_interrupted,
            "it was interrupted before the nodes had added up the bytes; pass fewer --seconds"
        );
        edges.retain(|it| {
            !observers.is_second_report(it.record.node.as_deref().unwrap_or_default(), &it.record)
        });

        let mut graph = Graph::of(&edges, self.limit.into());
        let subject = session
            .namespace()
            .map_or("the cluster".into(), |name| format!("the namespace {name}"));
        graph.title = format!("Connections of {subject} in {} s", self.seconds);
        graph.notes.extend(observers.missing.describe().lines().map(Into::into));
        graph.notes.iter().for_each(|note| eprintln!("{note}"));
        output::print(&match self.output {
            Format::Text => notations::text(&graph),
            Format::Json => serde_json::to_string_pretty(&graph)?,
            Format::Dot => notations::dot(&graph),
            Format::Mermaid => notations::mermaid(&graph),
            Format::Html => page::html(&graph),
        })?;
        observers.missing.ensure_all_answered()
    }
}
