//! Running a command in every node's agent, through `kubectl exec` and so with the caller's rights.

use std::{collections::BTreeMap, process::Stdio, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::ListParams};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{process::Command, time::timeout};

use crate::{
    cluster::{AGENTS, Access, list_pages},
    output::plain,
};

/// How many nodes are asked at once. Each takes one kubectl process.
const AT_ONCE: usize = 32;

/// The nodes to ask, and how.
#[derive(clap::Args)]
pub struct Agents {
    /// Ask only the nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// The namespace in which the agents run
    #[arg(short, long, default_value = "kube-system")]
    namespace: String,
    /// How long a node may take to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    access: Access,
}

/// The nodes that gave no answer.
#[derive(Default, Serialize)]
pub struct Missing {
    /// The cause, by node.
    pub unanswered: BTreeMap<String, String>,
    /// Having no agent is no fault: Fargate and Windows nodes never do.
    pub without_agent: Vec<String>,
}

pub struct Agent {
    pub node: String,
    pub pod: String,
}

#[derive(Default)]
pub struct Nodes {
    agents: Vec<Agent>,
    without_agent: Vec<String>,
}

pub struct Answers<T> {
    pub by_node: BTreeMap<String, T>,
    pub missing: Missing,
}

impl Agents {
    pub async fn find(&self) -> Result<Nodes> {
        timeout(self.patience(), self.list()).await.context("the API server does not answer")?
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub async fn ask<T>(
        &self,
        nodes: Nodes,
        question: impl AsyncFn(&Agent) -> Result<T>,
    ) -> Answers<T> {
        let Nodes { agents, without_agent } = nodes;
        let progress = ProgressBar::new(agents.len() as u64);
        let ask = async |agent: Agent| {
            let too_late = |_| Err(anyhow!("it took more than {} s", self.timeout));
            let reply = timeout(self.patience(), question(&agent)).await.unwrap_or_else(too_late);
            (agent.node, reply)
        };
        let mut replies = stream::iter(agents).map(ask).buffer_unordered(AT_ONCE);
        let (mut by_node, mut unanswered) = (BTreeMap::new(), BTreeMap::new());
        while let Some((node, reply)) = replies.next().await {
            progress.inc(1);
            match reply {
                Ok(answer) => drop(by_node.insert(node, answer)),
                Err(error) => drop(unanswered.insert(node, format!("{error:#}"))),
            }
        }
        progress.finish_and_clear();
        Answers { by_node, missing: Missing { unanswered, without_agent } }
    }

    /// Runs a podlane command in each agent, and reads its JSON.
    pub async fn ask_for<T: DeserializeOwned>(&self, command: &[&str]) -> Result<Answers<T>> {
        let question = async |agent: &Agent| {
            let printed = self.exec(agent, &[command, &["--output=json"]].concat()).await?;
            serde_json::from_slice(&printed).context("cannot read its answer")
        };
        Ok(self.ask(self.find().await?, question).await)
    }

    pub async fn exec(&self, agent: &Agent, arguments: &[&str]) -> Result<Vec<u8>> {
        let exec = ["exec", &agent.pod, "--container=agent", "--", "podlane"];
        self.kubectl(&[&exec, arguments].concat()).await
    }

    /// Returns what kubectl printed. `status` and `doctor` print their findings and then fail, so
    /// only a failure that printed nothing is an error.
    pub async fn kubectl(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let ran = Command::new("kubectl")
            .args(self.access.kubectl_flags())
            .arg(format!("--namespace={}", self.namespace))
            .args(arguments)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .context("cannot run kubectl")?;
        if ran.status.success() || !ran.stdout.is_empty() {
            return Ok(ran.stdout);
        }
        let said = String::from_utf8_lossy(&ran.stderr);
        ensure!(!said.contains("unrecognized subcommand"), "its agent is too old for this command");
        bail!("{}", said.lines().next().unwrap_or("kubectl failed").trim_start_matches("error: "))
    }

    async fn list(&self) -> Result<Nodes> {
        let client = self.access.connect().await?;
        let selected =
            ListParams { label_selector: self.selector.clone(), ..ListParams::default() };
        let nodes =
            list_pages(&Api::all(client.clone()), selected, |node: Node| node.metadata.name)
                .await?;
        ensure!(!nodes.is_empty(), "no node matches the selector");
        let digest = |pod: Pod| {
            let name = pod.name_any();
            Some((pod.spec?.node_name?, name))
        };
        let in_namespace = Api::namespaced(client, &self.namespace);
        let pods = list_pages(&in_namespace, ListParams::default().labels(AGENTS), digest).await?;
        ensure!(!pods.is_empty(), "no agent runs in {:?}; pass --namespace", self.namespace);
        let mut pods = BTreeMap::from_iter(pods);
        let mut found = Nodes::default();
        for node in nodes {
            match pods.remove(&node) {
                Some(pod) => found.agents.push(Agent { node, pod }),
                None => found.without_agent.push(node),
            }
        }
        Ok(found)
    }
}

impl Missing {
    /// The lines that end a command's text.
    pub fn describe(&self) -> String {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for (node, cause) in &self.unanswered {
            by_cause.entry(cause).or_default().push(node.clone());
        }
        let unanswered = by_cause
            .iter()
            .map(|(cause, nodes)| plain(&format!("No answer from {}: {cause}", some_of(nodes))));
        let without_agent = (!self.without_agent.is_empty())
            .then(|| format!("No agent runs on {}.", some_of(&self.without_agent)));
        unanswered.chain(without_agent).collect::<Vec<_>>().join("\n")
    }

    pub fn ensure_all_answered(&self) -> Result<()> {
        let nodes: Vec<_> = self.unanswered.keys().cloned().collect();
        ensure!(nodes.is_empty(), "{} did not answer", some_of(&nodes));
        Ok(())
    }
}

/// Names the first few nodes, and counts the rest. The JSON always has all of them.
pub fn some_of(nodes: &[String]) -> String {
    match nodes.split_at_checked(3) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => nodes.join(", "),
    }
}

/// Joins the parts that are not empty, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_with_one_cause_share_a_line_and_the_cause_stays_text() {
        let slow = (1..=5).map(|number| (format!("node{number}"), "slow".to_owned()));
        let unanswered = slow.chain([("node6".into(), "a\u{1b}[2J\nb".into())]).collect();
        assert_eq!(
            Missing { unanswered, without_agent: vec!["fargate".into()] }.describe(),
            "No answer from node6: a [2J b\n\
             No answer from node1, node2, node3 and 2 more: slow\n\
             No agent runs on fargate."
        );
    }
}
