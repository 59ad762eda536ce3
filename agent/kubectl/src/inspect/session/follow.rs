//! Follows the answers that come over time, for `observe`, `suggest` and `map`.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::{TryStreamExt, stream::FuturesUnordered};
use podlane_messages::{
    output::{Closed, plain},
    question::Question,
    record::{Edge, Record, Verdict},
};
use serde::de::DeserializeOwned;
use tokio::signal;

use super::{
    Agent, Missing, Nodes, Session, exec,
    query::{Heard, OpenQuery},
};
use crate::cluster::explain;

/// Each node takes a connection, or a share of etcd's writes, for as long as it is observed.
const MAX_NODES: usize = 100;

/// The nodes that report their pods' connections.
pub struct Observers {
    nodes: BTreeSet<String>,
    namespace: Option<String>,
    pub missing: Missing,
    /// The user has ended it early.
    pub is_interrupted: bool,
}

impl Observers {
    /// Whether the client's node reports the same connection, which `node` has accepted.
    pub fn is_second_report(&self, node: &str, record: &Record) -> bool {
        let client = &record.source;
        matches!(record.verdict, Verdict::Opened | Verdict::Closed)
            && client.node.as_ref().is_some_and(|its| its != node && self.nodes.contains(its))
            && (self.namespace.is_none() || client.namespace() == self.namespace.as_deref())
    }

    fn lose(&mut self, node: &str, cause: String) {
        eprintln!("{}", plain(&format!("{node} is not observed: {cause}")));
        self.nodes.remove(node);
        self.missing.unanswered.insert(node.to_owned(), cause);
    }
}

impl Session {
    /// Calls `visit` with each line of each node, until all have ended or the user interrupts.
    pub async fn follow<T: DeserializeOwned>(
        &self,
        question: &Question,
        mut visit: impl FnMut(&str, T, &Observers) -> Result<()>,
    ) -> Result<Observers> {
        let (mut nodes, mut observers) = self.find_observers().await?;
        nodes
            .agents
            .retain(|agent| agent.ailment().map(|it| observers.lose(&agent.node, it)).is_none());
        let mut unfinished_lines = BTreeMap::<String, Vec<u8>>::new();
        let hear = |node: &str, heard| {
            match heard {
                Heard::Output(output) => {
                    let pending = unfinished_lines.entry(node.to_owned()).or_default();
                    pending.extend(output);
                    let end = pending.iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
                    for line in
                        serde_json::Deserializer::from_slice(pending.drain(..end).as_slice())
                            .into_iter()
                    {
                        visit(node, line?, &observers)?;
                    }
                }
                Heard::End(Err(error)) => observers.lose(node, explain(&error)),
                Heard::End(Ok(())) => {}
            }
            Ok(())
        };
        let is_interrupted = if let Some(namespace) = self.queries_in() {
            let mut query =
                self.in_time(OpenQuery::create(self, namespace, &nodes, question)).await?;
            let outcome = until_interrupted(query.listen(hear)).await;
            query.delete().await;
            outcome?
        } else {
            until_interrupted(self.follow_by_exec(&nodes.agents, question, hear)).await?
        };
        for node in
            observers.nodes.clone().iter().filter(|node| !unfinished_lines.contains_key(*node))
        {
            observers.lose(node, "it had not answered yet".into());
        }
        self.look_into(&mut observers.missing).await;
        Ok(Observers { is_interrupted, ..observers })
    }

    /// Watches for so many seconds, and returns each kind of connection once for each node that has counted it.
    pub async fn edges(&self, seconds: u32, with_labels: bool) -> Result<(Vec<Edge>, Observers)> {
        let (question, mut edges) = (
            Question::Edges { namespace: self.namespace(), seconds, with_labels },
            BTreeMap::new(),
        );
        let keep = |node: &str, edge: Edge, _: &Observers| {
            edges.insert((node.to_owned(), edge.id), edge);
            Ok(())
        };
        let observers = self.follow(&question, keep).await?;
        let on_node = |((node, _), mut edge): ((String, usize), Edge)| {
            edge.record.node = Some(node);
            edge
        };
        Ok((edges.into_iter().map(on_node).collect(), observers))
    }

    /// A connection to a namespace can also be denied on a node that runs none of its pods, so those are asked too.
    async fn find_observers(&self) -> Result<(Nodes, Observers)> {
        let own = self.find().await?;
        let count = own.agents.len();
        ensure!(
            count <= MAX_NODES,
            "choose at most {MAX_NODES} of the {count} nodes, with --selector"
        );
        ensure!(count > 0, "no chosen node has an agent");
        let observers = Observers {
            nodes: own.agents.iter().map(|agent| agent.node.clone()).collect(),
            namespace: self.namespace(),
            missing: Missing { without_agent: own.without_agent.clone(), ..Missing::default() },
            is_interrupted: false,
        };
        if !own.without_agent.is_empty() {
            eprintln!("{}", observers.missing.describe());
        }
        if self.options.namespace.is_none() {
            return Ok((own, observers));
        }
        let mut all = self.find_all().await?;
        if all.agents.len() > MAX_NODES {
            eprintln!(
                "Of {} nodes, only those that run the namespace's pods report their denials.",
                all.agents.len()
            );
            return Ok((own, observers));
        }
        all.agents
            .retain(|agent| observers.nodes.contains(&agent.node) || agent.ailment().is_none());
        Ok((all, observers))
    }

    async fn follow_by_exec(
        &self,
        agents: &[Agent],
        question: &Question,
        hear: impl FnMut(&str, Heard) -> Result<()>,
    ) -> Result<()> {
        // While it has nothing to say, the agent writes an empty line each second.
        let (hear, patience) =
            (RefCell::new(hear), self.options.patience().max(Duration::from_secs(5)));
        let follow = async |agent: &Agent| {
            let take = |output| hear.borrow_mut()(&agent.node, Heard::Output(output));
            match Box::pin(exec::run(&self.agent_pods(), agent.pod()?, question, patience, take))
                .await
            {
                Err(error) if error.is::<Closed>() => Err(error),
                outcome => hear.borrow_mut()(&agent.node, Heard::End(outcome)),
            }
        };
        agents.iter().map(follow).collect::<FuturesUnordered<_>>().try_collect().await
    }
}

/// Returns whether it was interrupted.
async fn until_interrupted(work: impl Future<Output = Result<()>>) -> Result<bool> {
    tokio::select! {
        outcome = work => outcome.map(|()| false),
        outcome = interruption() => Ok(outcome.map(|()| true)?),
    }
}

#[cfg(unix)]
async fn interruption() -> io::Result<()> {
    let mut termination = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    tokio::select! {
        outcome = signal::ctrl_c() => outcome,
        _ = termination.recv() => Ok(()),
    }
}

#[cfg(not(unix))]
async fn interruption() -> io::Result<()> {
    signal::ctrl_c().await
}
