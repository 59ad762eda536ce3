//! `kubectl podlane observe`: the connections of many nodes, as they open, close or are denied.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, future::try_join, stream::FuturesUnordered};
use podlane_messages::{
    output::{self, Closed, Output, plain},
    record::{Record, RecordFilter},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use super::{
    agents::{Agent, Agents, Missing},
    directory::Directory,
    exec,
};
use crate::cluster::explain;

/// Each node takes one connection for as long as it is observed.
const MAX_NODES: usize = 100;

/// Show connections as they open, close or are denied, on every node
///
/// --pod also takes a workload, such as deploy/NAME, and then means the pods that it has now.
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

struct Names {
    directory: Directory,
    /// The pods that --pod means.
    pods: Option<BTreeSet<String>>,
}

impl Observe {
    pub async fn run(&self) -> Result<()> {
        let (directory, nodes) = (self.agents.directory().await?, self.agents.find().await?);
        let resolve = |pod: &String| directory.names_of(pod, self.agents.namespace.as_deref());
        let pods = self.filter.pod.as_ref().map(resolve).transpose()?;
        let (names, count) = (Names { directory, pods }, nodes.agents.len());
        ensure!(
            count <= MAX_NODES,
            "choose at most {MAX_NODES} of the {count} nodes, with --selector"
        );
        let mut missing = Missing { without_agent: nodes.without_agent, ..Missing::default() };
        ensure!(count > 0, "no chosen node has an agent");
        if !missing.without_agent.is_empty() {
            eprintln!("{}", missing.describe());
        }
        let follow = async |agent: &Agent| (agent.node.clone(), self.follow(agent, &names).await);
        let mut ends: FuturesUnordered<_> = nodes.agents.iter().map(follow).collect();
        while let Some((node, outcome)) = ends.next().await {
            match outcome {
                Ok(()) => {}
                Err(error) if error.is::<Closed>() => return Err(error),
                Err(error) => {
                    let cause = explain(&error);
                    eprintln!("{}", plain(&format!("{node} is not observed: {cause}")));
                    missing.unanswered.insert(node, cause);
                }
            }
        }
        missing.ensure_all_answered()
    }

    async fn follow(&self, agent: &Agent, names: &Names) -> Result<()> {
        ensure!(!agent.vitals.is_amiss(), agent.vitals.to_string());
        let mut flags = self.filter.flags();
        flags.extend(self.seconds.map(|seconds| format!("--seconds={seconds}")));
        let own = ["observe", "--output=json", "--for-kubectl"].into_iter();
        let arguments: Vec<_> = own.chain(flags.iter().map(String::as_str)).collect();
        let mut process = self.agents.start(agent, &arguments).await?;
        // The agent's command ends when this closes, which is when this process does.
        let _input = process.stdin();
        let mut lines = BufReader::new(process.stdout().context("it has no output")?).lines();
        // While it has no record, the agent writes an empty line now and then.
        let patience = self.agents.patience().max(Duration::from_secs(5));
        let is_silent = |_| anyhow!("it was silent for {} s", patience.as_secs());
        let show_all = async {
            while let Some(line) =
                timeout(patience, lines.next_line()).await.map_err(is_silent)??
            {
                if !line.is_empty() {
                    self.show(serde_json::from_str(&line)?, agent, names)?;
                }
            }
            Ok(())
        };
        try_join(show_all, exec::outcome(&mut process)).await.map(drop)
    }

    /// An agent knows the names of its own node's pods only, so it cannot filter by name.
    fn show(
        &self,
        mut record: Record,
        agent: &Agent,
        Names { directory, pods }: &Names,
    ) -> Result<()> {
        record.node = Some(agent.node.clone());
        for party in
            [&mut record.source, &mut record.destination].into_iter().chain(&mut record.backend)
        {
            party.name =
                party.name.take().or_else(|| directory.name_of(party.address).map(Into::into));
        }
        let is_meant = |pods: &BTreeSet<_>| {
            record.parties().any(|it| it.name.as_ref().is_some_and(|it| pods.contains(it)))
        };
        let rest = RecordFilter { pod: None, verdict: self.filter.verdict.clone(), ..self.filter };
        if !pods.as_ref().is_none_or(is_meant)
            || !rest.admits(&record, self.agents.namespace.as_deref())
        {
            return Ok(());
        }
        let is_json = self.output.is_json();
        output::print(&if is_json { serde_json::to_string(&record)? } else { record.to_string() })
    }
}
