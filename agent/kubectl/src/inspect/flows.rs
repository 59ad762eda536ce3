//! `kubectl podlane flows`: the connections in the nodes' tables.

use std::collections::BTreeMap;

use anyhow::Result;
use podlane_messages::{
    flows::FlowRow,
    output::{Output, table},
    question::Question,
};
use serde::Serialize;

use super::{
    scope::Scope,
    session::{Answers, Missing, Privilege, paragraphs},
};

/// List the cluster's connections, with their translation, state and path
///
/// Connections that network policy has denied in the last two minutes, or would have in an audit, come first.
/// An allowed one between two nodes is listed by both.
#[derive(clap::Args)]
pub struct Flows {
    /// Only this port, at either end, before or after translation
    #[arg(long)]
    port: Option<u16>,
    /// Show at most this many; 0 shows all
    #[arg(long, default_value_t = 1000)]
    limit: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct NodeFlow {
    node: String,
    #[serde(flatten)]
    flow: FlowRow,
}

#[derive(Serialize)]
struct Listed {
    flows: Vec<NodeFlow>,
    #[serde(flatten)]
    missing: Missing,
}

impl Flows {
    pub async fn run(&self) -> Result<()> {
        let (session, directory) = self.scope.connect(Privilege::Tenant).await?;
        // One more than the limit shows that there are more.
        let limit = self.limit.saturating_add((self.limit != 0).into());
        let question = Question::Flows {
            among: self.scope.addresses(&session, &directory)?,
            port: self.port,
            limit,
        };
        // The other end's node may be the only one to know of a denial.
        let Answers { by_node, missing } =
            session.ask(session.find_all().await?, &question).await?;
        let mut flows = merge(by_node);
        for end in flows.iter_mut().flat_map(|NodeFlow { flow, .. }| {
            [&mut flow.source, &mut flow.destination]
                .into_iter()
                .chain(&mut flow.translated_destination)
        }) {
            end.name = end.name.take().or_else(|| directory.name_of(end.address).map(Into::into));
        }
        if self.limit != 0 && flows.len() > self.limit {
            flows.truncate(self.limit);
            eprintln!("more are not shown; narrow the list, or pass --limit 0");
        }
        let listed = Listed { flows, missing };
        self.output.print(&listed, Listed::describe)?;
        listed.missing.ensure_all_answered()
    }
}

/// Puts the denials first. If the audit has a finding at both ends of a connection, it keeps the first node's.
fn merge(by_node: BTreeMap<String, Vec<FlowRow>>) -> Vec<NodeFlow> {
    let (mut rows, mut reporters) = (Vec::new(), BTreeMap::new());
    for (node, flows) in by_node {
        for flow in flows {
            let ends = [&flow.source, &flow.destination].map(|end| (end.address, end.port));
            if flow.state != "audited"
                || *reporters.entry((flow.protocol.clone(), ends)).or_insert_with(|| node.clone())
                    == node
            {
                rows.push(NodeFlow { node: node.clone(), flow });
            }
        }
    }
    rows.sort_by_key(|row| row.flow.policy.is_none());
    rows
}

impl Listed {
    fn describe(&self) -> String {
        let with_node = |node: &str,
                         [protocol, source, destination, nat, state, path, expires]: [String;
                             7]| {
            [node.to_owned(), protocol, source, destination, nat, state, path, expires]
        };
        let header = with_node("NODE", FlowRow::HEADER.map(Into::into));
        let rows = self.flows.iter().map(|row| with_node(&row.node, row.flow.cells()));
        paragraphs([table(header.each_ref().map(String::as_str), rows), self.missing.describe()])
    }
}
