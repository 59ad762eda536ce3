//! Finds the nodes' agents, and asks many of them at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{AsyncReadExt, StreamExt, stream};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{AttachedProcess, ListParams, LogParams},
};
use podlane_messages::output::plain;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    directory::{Directory, RUNNING},
    exec,
    vitals::{NodeVitals, Vitals},
};
use crate::cluster::{AGENTS, Access, explain, list_pages};

/// How many nodes are asked at once.
const AT_ONCE: usize = 32;
const LOG_LINES: i64 = 20_000;

/// The nodes to ask, and how.
#[derive(clap::Args)]
pub struct Agents {
    /// Ask only the nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Look only at the pods of this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The namespace in which podlane runs
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    agent_namespace: String,
    /// How long a node may take to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    access: Access,
    /// There is one for all requests, so that a credential helper runs once.
    #[arg(skip)]
    client: OnceCell<Client>,
}

#[derive(Clone)]
pub struct Agent {
    pub node: String,
    pub pod: String,
    pub vitals: Vitals,
}

#[derive(Default)]
pub struct Nodes {
    pub agents: Vec<Agent>,
    pub without_agent: Vec<String>,
}

impl From<Vec<Agent>> for Nodes {
    fn from(agents: Vec<Agent>) -> Self {
        Self { agents, without_agent: Vec::new() }
    }
}

/// The nodes that gave no answer.
#[derive(Default, Serialize)]
pub struct Missing {
    /// The cause, by node.
    pub unanswered: BTreeMap<String, String>,
    /// Having no agent is no fault: Fargate and Windows nodes never do.
    pub without_agent: Vec<String>,
}

pub struct Answers<T> {
    pub by_node: BTreeMap<String, T>,
    pub missing: Missing,
}

impl Agents {
    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let late = || format!("the API server took more than {} s; raise --timeout", self.timeout);
        timeout(self.patience(), Box::pin(request)).await.ok().with_context(late)?
    }

    pub async fn client(&self) -> Result<Client> {
        self.client.get_or_try_init(|| Box::pin(self.access.connect())).await.cloned()
    }

    /// The namespace of a name that has none: that of --namespace, or else the kubeconfig's.
    pub async fn default_namespace(&self) -> Result<String> {
        let client = self.client().await?;
        Ok(self.namespace.as_deref().unwrap_or(client.default_namespace()).to_owned())
    }

    pub async fn directory(&self) -> Result<Directory> {
        self.in_time(async { Directory::read(self.client().await?).await }).await
    }

    /// The nodes that the options choose.
    pub async fn find(&self) -> Result<Nodes> {
        self.in_time(self.list(self.namespace.as_deref())).await
    }

    /// The nodes that match the selector, whatever pods they run.
    pub async fn find_all(&self) -> Result<Nodes> {
        self.in_time(self.list(None)).await
    }

    async fn list(&self, running_pods_of: Option<&str>) -> Result<Nodes> {
        let (client, all) = (self.client().await?, ListParams::default);
        let selected = ListParams { label_selector: self.selector.clone(), ..all() };
        let digest = |node: Node| Some((node.name_any(), NodeVitals::of(&node)));
        let mut nodes = list_pages(&Api::all(client.clone()), selected, digest).await?;
        ensure!(!nodes.is_empty(), "no node matches the selector");
        let pods_in = async |namespace: &str, params| {
            let digest = |pod: Pod| {
                Some((pod.spec.as_ref()?.node_name.clone()?, (pod.name_any(), Vitals::of(&pod))))
            };
            list_pages(&Api::namespaced(client.clone(), namespace), params, digest).await
        };
        if let Some(namespace) = running_pods_of {
            let pods = pods_in(namespace, all().fields(RUNNING)).await?;
            let used: BTreeSet<_> = pods.into_iter().map(|(node, _)| node).collect();
            nodes.retain(|(node, _)| used.contains(node));
            ensure!(!nodes.is_empty(), "no chosen node runs a pod of the namespace {namespace:?}");
        }
        let namespace = &self.agent_namespace;
        let mut pods = BTreeMap::from_iter(pods_in(namespace, all().labels(AGENTS)).await?);
        ensure!(!pods.is_empty(), "no agent runs in {namespace:?}; pass --agent-namespace");
        let mut found = Nodes::default();
        for (node, of_node) in nodes {
            match pods.remove(&node) {
                Some((pod, mut vitals)) => {
                    vitals.node = of_node;
                    found.agents.push(Agent { node, pod, vitals });
                }
                None => found.without_agent.push(node),
            }
        }
        Ok(found)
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
            let is_amiss = agent.vitals.is_amiss();
            (
                agent.node,
                reply.map_err(|it| if is_amiss { agent.vitals.to_string() } else { explain(&it) }),
            )
        };
        let mut replies = stream::iter(agents).map(ask).buffer_unordered(AT_ONCE);
        let (mut by_node, mut unanswered) = (BTreeMap::new(), BTreeMap::new());
        while let Some((node, reply)) = replies.next().await {
            progress.inc(1);
            match reply {
                Ok(answer) => drop(by_node.insert(node, answer)),
                Err(cause) => drop(unanswered.insert(node, cause)),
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

    /// Runs one of the agent's commands that read JSON and print JSON.
    pub async fn call<T: DeserializeOwned>(
        &self,
        agent: &Agent,
        command: &[&str],
        request: &impl Serialize,
    ) -> Result<T> {
        let process = self.start(agent, command).await?;
        let printed = exec::finish(process, &serde_json::to_vec(request)?).await?;
        serde_json::from_slice(&printed).context("cannot read its answer")
    }

    pub async fn exec(&self, agent: &Agent, arguments: &[&str]) -> Result<Vec<u8>> {
        exec::finish(self.start(agent, arguments).await?, &[]).await
    }

    /// Starts a podlane command in the agent's container.
    pub async fn start(&self, agent: &Agent, arguments: &[&str]) -> Result<AttachedProcess> {
        Box::pin(exec::start(&self.pods().await?, &agent.pod, arguments)).await
    }

    /// The end of the agent's log, or of the `previous` container's.
    pub async fn log(&self, agent: &Agent, previous: bool) -> Result<Vec<u8>> {
        let (container, tail_lines) = (Some(exec::CONTAINER.into()), Some(LOG_LINES));
        let params = LogParams { container, tail_lines, previous, ..LogParams::default() };
        let mut log = Vec::new();
        Box::pin(self.pods().await?.log_stream(&agent.pod, &params).await?)
            .read_to_end(&mut log)
            .await?;
        Ok(log)
    }

    async fn pods(&self) -> Result<Api<Pod>> {
        Ok(Api::namespaced(self.client().await?, &self.agent_namespace))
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
    use clap::{Args, FromArgMatches};
    use tokio::sync::Barrier;

    use super::*;

    /// No node answers until all have been asked, and one never does.
    #[tokio::test]
    async fn nodes_are_asked_at_once_and_one_that_hangs_is_given_up() {
        let line = Agents::augment_args(clap::Command::new("ask"))
            .get_matches_from(["ask", "--timeout=1"]);
        let vitals = Vitals::healthy();
        let agent =
            |n| Agent { node: format!("node{n}"), pod: String::new(), vitals: vitals.clone() };
        let agents = (0..AT_ONCE).map(agent);
        let everybody = Barrier::new(AT_ONCE);
        let question = async |agent: &Agent| {
            everybody.wait().await;
            if agent.node == "node0" { std::future::pending().await } else { Ok(()) }
        };
        let asker = Agents::from_arg_matches(&line).unwrap();
        let answers = asker.ask(agents.collect::<Vec<_>>().into(), question).await;
        assert_eq!(answers.by_node.len(), AT_ONCE - 1);
        assert_eq!(answers.missing.describe(), "No answer from node0: it took more than 1 s");
    }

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
