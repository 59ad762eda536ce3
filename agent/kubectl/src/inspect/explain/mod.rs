//! `kubectl podlane explain`: what would happen to a connection. Nothing is sent.

mod groups;
mod journey;
mod question;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use podlane_abi::DNS_PORT;
use podlane_messages::{
    output::{Output, plain, table},
    predictions::{Packet, Prediction, Protocol, Resolution, Step, Trial},
    question::Question as Request,
};
use serde::Serialize;

use self::{
    journey::{JourneyEnd, Knowledge, Outcome, Place, Walk},
    question::Question,
};
use super::{
    directory::Directory,
    session::{Agent, Agents, Nodes, Privilege, Session, paragraphs},
};

/// How many of a Service's backends the text describes.
const SHOWN: usize = 3;
/// So many packets fit into a Query.
const TRIALS_AT_ONCE: usize = 1000;

/// Say what would happen to a connection, without sending anything; fails if it would fail
///
/// An end is a pod as [NAMESPACE/]NAME, a Service as service/[NAMESPACE/]NAME, a node as node/NAME,
/// a workload's pod as deploy/, sts/ or ds/[NAMESPACE/]NAME, or an address. The server can also be a host name: the
/// client's node then looks it up, and the client is taken to have just done so. It is not checked whether a
/// program listens at the port.
#[derive(clap::Args)]
pub struct Explain {
    /// The client: a pod, deploy/NAME, node/NAME or an address
    #[arg(required_unless_present = "file", requires = "to")]
    from: Option<String>,
    /// With /udp after the port for UDP
    #[arg(value_name = "TO:PORT")]
    to: Option<String>,
    /// Explain each line `FROM TO:PORT` of this file; - is standard input
    #[arg(short, long, conflicts_with = "from")]
    file: Option<PathBuf>,
    /// The node by which an outside client reaches a Service's external address [default: the first]
    #[arg(long, value_name = "NODE")]
    via: Option<String>,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Explanation {
    #[serde(flatten)]
    packet: Packet,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    works: bool,
    /// One for each backend that it could be given, the failures first.
    outcomes: Vec<Outcome>,
}

impl Explain {
    pub async fn run(&self) -> Result<()> {
        let questions = match (&self.file, &self.from, &self.to) {
            (Some(file), ..) => Question::read_all(file)?,
            (_, from, to) => {
                let [from, to] = [from, to].map(|end| end.as_deref().unwrap_or_default());
                vec![Question::parse(from, to)?]
            }
        };
        let session = self.agents.connect(Privilege::Tenant).await?;
        let directory = session
            .directory_with(questions.iter().flat_map(|it| [it.from.as_str(), &it.to]))
            .await?;
        let (nodes, namespace) = (session.find_all().await?, session.default_namespace());
        let first = nodes.agents.first().map(|agent| agent.node.as_str());
        let via = self
            .via
            .as_deref()
            .or(first)
            .or(directory.hosts().into_keys().next())
            .context("no chosen node has an agent")?;
        let inquiry = Inquiry { session: &session, nodes: &nodes, directory: &directory, via };

        let (mut by_host, mut packets) = (Vec::new(), Vec::new());
        for (place, question) in questions.iter().enumerate() {
            let sources = directory.resolve(&question.from, namespace)?;
            if let Some(host) = question.host(&directory, namespace) {
                by_host.push((place, inquiry.explain_host(question, &sources, host).await?));
            } else {
                let targets = directory.resolve(&question.to, namespace)?;
                packets.push(question.packet(&sources, &targets, &directory)?);
            }
        }
        let mut explanations = inquiry.explain(&packets, &[]).await;
        for (place, explanation) in by_host {
            explanations.insert(place, explanation);
        }
        self.output
            .print(&explanations, |all| paragraphs(all.iter().map(|it| it.describe(&directory))))?;
        let failing = explanations.iter().filter(|explanation| !explanation.works).count();
        ensure!(failing == 0, "{failing} of {} would fail, or cannot be followed", questions.len());
        Ok(())
    }
}

/// Asks the nodes about packets.
struct Inquiry<'a> {
    session: &'a Session,
    nodes: &'a Nodes,
    directory: &'a Directory,
    via: &'a str,
}

impl Inquiry<'_> {
    /// The clients are taken to have just found their servers by `names`.
    async fn explain(&self, packets: &[Packet], names: &[String]) -> Vec<Explanation> {
        let mut knowledge = Knowledge::default();
        loop {
            let mut walk =
                Walk { knowledge: &knowledge, directory: self.directory, wanted: Vec::new() };
            let all = packets.iter().map(|&it| Explanation::of(it, self.via, &mut walk)).collect();
            if walk.wanted.is_empty() {
                return all;
            }
            let wanted = walk.wanted;
            self.ask(wanted, names, &mut knowledge).await;
        }
    }

    async fn explain_host(
        &self,
        question: &Question,
        sources: &[IpAddr],
        host: String,
    ) -> Result<Explanation> {
        let node = sources.iter().find_map(|&it| self.directory.node_of(it)).unwrap_or(self.via);
        let agent = self.nodes.agent_on(node);
        let agent = agent.with_context(|| format!("{node} is no chosen node that has an agent"))?;
        let resolution = self
            .session
            .in_time(self.session.call(&agent, &Request::Resolve { host: host.clone() }))
            .await;
        let Resolution { resolver, names, addresses } = resolution.with_context(|| {
            format!("no pod is named {host:?}, and {node} cannot look it up as a host")
        })?;
        let packet = question.packet(sources, &addresses, self.directory)?;
        let query =
            Packet { destination: (resolver, DNS_PORT).into(), protocol: Protocol::Udp, ..packet };
        let can_ask = self.explain(&[query], &[]).await.iter().all(|it| it.works);
        let caveat = if can_ask {
            ""
        } else {
            ", but the client cannot reach that resolver and needs another"
        };
        let chain: Vec<_> = names.iter().map(|name| name.trim_end_matches('.')).collect();
        let text = format!(
            "{resolver} leads {} to {}{caveat}",
            chain.join(" to "),
            packet.destination.ip()
        );
        let mut explanation = self.explain(&[packet], &names).await.remove(0);
        for outcome in &mut explanation.outcomes {
            outcome
                .steps
                .insert(0, Place { on: node.to_owned(), step: Step::new("DNS", text.clone()) });
        }
        Ok(Explanation { host: Some(host), works: explanation.works && can_ask, ..explanation })
    }

    /// Afterwards, each of the nodes has either answered for some of its packets, or is known to be silent.
    async fn ask(
        &self,
        wanted: Vec<(String, Packet)>,
        names: &[String],
        knowledge: &mut Knowledge,
    ) {
        let mut by_node = BTreeMap::<_, BTreeSet<_>>::new();
        for (node, packet) in wanted {
            let packets = by_node.entry(node).or_default();
            if packets.len() < TRIALS_AT_ONCE {
                packets.insert(packet);
            }
        }
        let asked = by_node.keys().filter_map(|node| self.nodes.agent_on(node));
        let question = async |agent: &Agent| {
            let packets = &by_node[&agent.node];
            let trials: Vec<_> =
                packets.iter().map(|&packet| Trial { packet, names: names.into() }).collect();
            let prediction: Prediction =
                self.session.call(agent, &Request::Predict { trials }).await?;
            ensure!(prediction.passages.len() == packets.len(), "its answer is incomplete");
            Ok(prediction)
        };
        let mut answers = self.session.ask_each(asked.collect::<Vec<_>>().into(), question).await;
        for (node, packets) in by_node {
            let Some(prediction) = answers.by_node.remove(&node) else {
                let cause = answers.missing.unanswered.remove(&node);
                let cause = cause.unwrap_or("it is no chosen node that has an agent".to_owned());
                knowledge.silent.insert(node, cause);
                continue;
            };
            let keys = packets.into_iter().map(|packet| (node.clone(), packet));
            knowledge.passages.extend(keys.zip(prediction.passages));
            knowledge.encryption.0.insert(node, prediction.encrypts);
            knowledge.nodes.extend(prediction.nodes);
            knowledge.groups.extend(prediction.groups);
            knowledge.groups_error = prediction.groups_error.or(knowledge.groups_error.take());
        }
    }
}

impl Explanation {
    fn of(packet: Packet, via: &str, walk: &mut Walk<'_>) -> Self {
        let ends = [packet.source, packet.destination.ip()];
        let node = ends.into_iter().find_map(|end| walk.directory.node_of(end)).unwrap_or(via);
        let mut outcomes = walk.visit(node, Outcome::start(packet), None, 0);
        outcomes.sort_by_key(|outcome| outcome.verdict);
        Self { packet, host: None, works: outcomes.iter().all(Outcome::works), outcomes }
    }

    fn describe(&self, directory: &Directory) -> String {
        let ends = |Packet { source, destination, .. }: Packet| {
            let port = destination.port();
            (
                directory.describe(source),
                format!("{} port {port}", directory.describe(destination.ip())),
            )
        };
        let describe = |outcome: &Outcome| {
            let (client, server) = ends(outcome.packet);
            let verdict = match outcome.verdict {
                JourneyEnd::Arrives => format!("It arrives at {server}, which sees {client}."),
                JourneyEnd::Leaves => format!("It leaves the cluster for {server}, from {client}."),
                JourneyEnd::Refused => "It is refused.".to_owned(),
                JourneyEnd::Dropped => "It is dropped.".to_owned(),
                JourneyEnd::Unknown => "It cannot be followed to its end.".to_owned(),
            };
            let rows = outcome
                .steps
                .iter()
                .map(|place| [place.on.clone(), place.step.topic.clone(), place.step.text.clone()]);
            format!("{}\n{}", table(["", "", ""], rows), plain(&verdict))
        };
        let (client, server) = ends(self.packet);
        let protocol = format!("{:?}", self.packet.protocol).to_uppercase();
        let title = plain(&format!("{protocol} from {client} to {server}:"));
        let hidden = self.outcomes.len().saturating_sub(SHOWN);
        let rest = (hidden > 0).then(|| format!("The JSON has {hidden} further backends."));
        paragraphs(
            [title].into_iter().chain(self.outcomes.iter().take(SHOWN).map(describe)).chain(rest),
        )
    }
}
