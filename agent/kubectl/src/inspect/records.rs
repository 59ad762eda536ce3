//! Follows the records of many nodes at once, for `observe` and `suggest`.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, future::try_join, stream::FuturesUnordered};
use podlane_messages::{
    output::{Closed, plain},
    record::Record,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use super::{
    agents::{Agent, Agents, Missing, Nodes},
    exec,
};
use crate::cluster::explain;

/// Each node takes one connection for as long as it is observed.
pub const MAX_NODES: usize = 100;

/// Runs `podlane observe` on each node with its `flags`, until all have ended. It fails then if any has failed.
pub async fn follow_nodes(
    agents: &Agents,
    nodes: Nodes,
    flags: impl Fn(&Agent) -> Vec<String>,
    visit: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let (count, visit) = (nodes.agents.len(), RefCell::new(visit));
    ensure!(count <= MAX_NODES, "choose at most {MAX_NODES} of the {count} nodes, with --selector");
    ensure!(count > 0, "no chosen node has an agent");
    let mut missing = Missing { without_agent: nodes.without_agent, ..Missing::default() };
    if !missing.without_agent.is_empty() {
        eprintln!("{}", missing.describe());
    }
    let follow = async |agent: &Agent| {
        let visit =
            |record| visit.borrow_mut()(Record { node: Some(agent.node.clone()), ..record });
        (agent.node.clone(), follow_node(agents, agent, &flags(agent), visit).await)
    };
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

async fn follow_node(
    agents: &Agents,
    agent: &Agent,
    flags: &[String],
    visit: impl Fn(Record) -> Result<()>,
) -> Result<()> {
    ensure!(!agent.vitals.is_amiss(), agent.vitals.to_string());
    let own = ["observe", "--output=json", "--for-kubectl"].into_iter();
    let arguments: Vec<_> = own.chain(flags.iter().map(String::as_str)).collect();
    let mut process = agents.start(agent, &arguments).await?;
    // The agent's command ends when this closes, which is when this process does.
    let _input = process.stdin();
    let mut lines = BufReader::new(process.stdout().context("it has no output")?).lines();
    // While it has no record, the agent writes an empty line now and then.
    let patience = agents.patience().max(Duration::from_secs(5));
    let is_silent = |_| anyhow!("it was silent for {} s", patience.as_secs());
    let visit_all = async {
        while let Some(line) = timeout(patience, lines.next_line()).await.map_err(is_silent)?? {
            if !line.is_empty() {
                visit(serde_json::from_str(&line)?)?;
            }
        }
        Ok(())
    };
    try_join(visit_all, exec::outcome(&mut process)).await.map(drop)
}
