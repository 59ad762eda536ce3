//! Asks many nodes at once, and collects one answer from each.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use podlane_messages::question::Question;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    Agent, Missing, Nodes, Session, exec,
    query::{Heard, OpenQuery},
};
use crate::cluster::explain;

/// How many nodes are asked at once, where each takes a connection.
const AT_ONCE: usize = 32;

pub struct Answers<T> {
    pub by_node: BTreeMap<String, T>,
    pub missing: Missing,
}

impl<T> Answers<T> {
    fn note(&mut self, node: String, reply: Result<T>, ailment: Option<String>) {
        match reply {
            Ok(answer) => drop(self.by_node.insert(node, answer)),
            Err(error) => drop(
                self.missing.unanswered.insert(node, ailment.unwrap_or_else(|| explain(&error))),
            ),
        }
    }

    fn without(without_agent: Vec<String>) -> Self {
        Self { by_node: BTreeMap::new(), missing: Missing { without_agent, ..Missing::default() } }
    }
}

fn read<T: DeserializeOwned>(printed: &[u8]) -> Result<T> {
    serde_json::from_slice(printed).context("cannot read its answer")
}

impl Session {
    /// Asks every node the same question.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        nodes: Nodes,
        question: &Question,
    ) -> Result<Answers<T>> {
        let Some(namespace) = self.queries_in() else {
            return Ok(self.ask_each(nodes, async |agent| self.call(agent, question).await).await);
        };
        let mut answers = Answers::without(nodes.without_agent.clone());
        for (node, printed) in self.collect(namespace, &nodes, question).await? {
            let reply = printed.and_then(|printed| read(&printed));
            let ailment = reply.is_err().then(|| nodes.agent_on(&node)?.ailment()).flatten();
            answers.note(node, reply, ailment);
        }
        self.look_into(&mut answers.missing).await;
        Ok(answers)
    }

    pub async fn ask_each<T>(
        &self,
        nodes: Nodes,
        question: impl AsyncFn(&Agent) -> Result<T>,
    ) -> Answers<T> {
        ask_each(nodes, self.options.patience(), question).await
    }

    /// Asks one node.
    pub async fn call<T: DeserializeOwned>(&self, agent: &Agent, question: &Question) -> Result<T> {
        read(&self.call_for_bytes(agent, question).await?)
    }

    pub async fn call_for_bytes(&self, agent: &Agent, question: &Question) -> Result<Vec<u8>> {
        let Some(namespace) = self.queries_in() else {
            let mut printed = Vec::new();
            let keep = |output: Vec<u8>| {
                printed.extend(output);
                Ok(())
            };
            Box::pin(exec::run(&self.agent_pods(), agent.pod()?, question, Duration::MAX, keep))
                .await?;
            return Ok(printed);
        };
        let mut answers = self.collect(namespace, &vec![agent.clone()].into(), question).await?;
        answers.remove(&agent.node).context("it has not answered")?
    }

    async fn collect(
        &self,
        namespace: &str,
        nodes: &Nodes,
        question: &Question,
    ) -> Result<BTreeMap<String, Result<Vec<u8>>>> {
        let mut query = self.in_time(OpenQuery::create(self, namespace, nodes, question)).await?;
        let mut answers = BTreeMap::new();
        let listened = query.listen(|node, heard| {
            match (answers.entry(node.to_owned()).or_insert(Ok(Vec::new())), heard) {
                (Ok(printed), Heard::Output(output)) => printed.extend(output),
                (answer, Heard::End(Err(error))) => *answer = Err(error),
                _ => {}
            }
            Ok(())
        });
        let outcome = listened.await;
        query.delete().await;
        outcome.map(|()| answers)
    }
}

async fn ask_each<T>(
    nodes: Nodes,
    patience: Duration,
    question: impl AsyncFn(&Agent) -> Result<T>,
) -> Answers<T> {
    let progress = ProgressBar::new(nodes.agents.len() as u64);
    let ask = async |agent: Agent| {
        let too_late = |_| Err(anyhow!("it took more than {} s", patience.as_secs()));
        (timeout(patience, Box::pin(question(&agent))).await.unwrap_or_else(too_late), agent)
    };
    let mut replies = stream::iter(nodes.agents).map(ask).buffer_unordered(AT_ONCE);
    let mut answers = Answers::without(nodes.without_agent);
    while let Some((reply, agent)) = replies.next().await {
        progress.inc(1);
        answers.note(agent.node.clone(), reply, agent.ailment());
    }
    progress.finish_and_clear();
    answers
}

#[cfg(test)]
mod tests {
    use tokio::sync::Barrier;

    use super::*;

    /// No node answers until all have been asked, and one never does.
    #[tokio::test]
    async fn nodes_are_asked_at_once_and_one_that_hangs_is_given_up() {
        let agents: Vec<_> =
            (0..AT_ONCE).map(|number| Agent::on(&format!("node{number}"))).collect();
        let everybody = Barrier::new(AT_ONCE);
        let question = async |agent: &Agent| {
            everybody.wait().await;
            if agent.node == "node0" { std::future::pending().await } else { Ok(()) }
        };
        let answers = ask_each(agents.into(), Duration::from_secs(1), question).await;
        assert_eq!(answers.by_node.len(), AT_ONCE - 1);
        assert_eq!(answers.missing.describe(), "No answer from node0: it took more than 1 s");
    }
}
