//! `kubectl podlane observe`: the connections of many nodes, as they open, close or are denied.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use podlane_messages::{
    output::{self, Closed, Output, plain},
    record::{Record, RecordFilter},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use super::{
    agents::{Agent, Agents, Missing, failure},
    directory::Directory,
};

/// Each node takes one kubectl process for as long as it is observed.
const MAX_NODES: usize = 100;

/// Show connections as they open, close or are denied, on every node
///
/// A connection between two nodes is shown by both. The JSON has one record on each line.
#[derive(clap::Args)]
pub struct Observe {
    #[command(flatten)]
    filter: RecordFilter,
    /// End after this long [default: at Ctrl-C]
    #[arg(long)]
    seconds: Option<u32>,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

impl Observe {
    pub async fn run(&self) -> Result<()> {
        let (directory, nodes) = (self.agents.directory().await?, self.agents.find().await?);
        let count = nodes.agents.len();
        ensure!(
            count <= MAX_NODES,
            "choose at most {MAX_NODES} of the {count} nodes, with --selector"
        );
        let mut missing = Missing { without_agent: nodes.without_agent, ..Missing::default() };
        ensure!(count > 0, "no chosen node has an agent");
        if !missing.without_agent.is_empty() {
            eprintln!("{}", missing.describe());
        }
        let follow =
            async |agent: &Agent| (agent.node.clone(), self.follow(agent, &directory).await);
        let mut ends: FuturesUnordered<_> = nodes.agents.iter().map(follow).collect();
        while let Some((node, outcome)) = ends.next().await {
            match outcome {
                Ok(()) => {}
                Err(error) if error.is::<Closed>() => return Err(error),
                Err(error) => {
                    eprintln!("{}", plain(&format!("{node} is not observed: {error:#}")));
                    missing.unanswered.insert(node, error.to_string());
                }
            }
        }
        missing.ensure_all_answered()
    }

    async fn follow(&self, agent: &Agent, directory: &Directory) -> Result<()> {
        let mut flags = self.filter.flags();
        flags.extend(self.seconds.map(|seconds| format!("--seconds={seconds}")));
        let mut command =
            self.agents.podlane(agent, &["observe", "--output=json", "--for-kubectl"]);
        let mut child =
            command.args(flags).stdin(Stdio::piped()).spawn().context("cannot run kubectl")?;
        // The agent's command ends when this closes, which is when this process does.
        let _input = child.stdin.take();
        let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        // While it has no record, the agent writes an empty line now and then.
        let patience = self.agents.patience().max(Duration::from_secs(5));
        let is_silent = |_| anyhow!("it was silent for {} s", patience.as_secs());
        while let Some(line) = timeout(patience, lines.next_line()).await.map_err(is_silent)?? {
            if !line.is_empty() {
                self.show(serde_json::from_str(&line)?, agent, directory)?;
            }
        }
        let ran = child.wait_with_output().await?;
        if ran.status.success() { Ok(()) } else { Err(failure(&ran.stderr)) }
    }

    /// An agent knows the names of its own node's pods only, so it cannot filter by name.
    fn show(&self, mut record: Record, agent: &Agent, directory: &Directory) -> Result<()> {
        record.node = Some(agent.node.clone());
        for party in
            [&mut record.source, &mut record.destination].into_iter().chain(&mut record.backend)
        {
            party.name =
                party.name.take().or_else(|| directory.name_of(party.address).map(Into::into));
        }
        if !self.filter.admits(&record, self.agents.namespace.as_deref()) {
            return Ok(());
        }
        let is_json = self.output.is_json();
        output::print(&if is_json { serde_json::to_string(&record)? } else { record.to_string() })
    }
}
