//! `kubectl podlane connectivity`: real probes, from pods that already run.

mod plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use podlane_messages::{
    output::{Output, plain, table},
    probes::{Probe, ProbeReply, ProbeSources},
    question::Question,
};
use serde::Serialize;

use self::plan::{Check, Destinations};
use super::{
    directory::Directory,
    session::{Agent, Agents, Answers, Missing, Nodes, Privilege, paragraphs, some_of},
};

/// Send probes between nodes, to a Service, to DNS and to the outside; fails if one does
///
/// On each ENI, they are sent from a running pod, by preference one that no network policy selects.
/// A probe that policy denies is no failure, but it also fails if no pod could be tested.
#[derive(clap::Args)]
pub struct Connectivity {
    /// Also connect to this TCP port outside the cluster, and ping its host with full-size packets
    #[arg(long, value_name = "ADDRESS:PORT")]
    outside: Option<SocketAddr>,
    /// The Service to connect to over TCP
    #[arg(long, value_name = "NAMESPACE/NAME:PORT", default_value = "default/kubernetes:443")]
    service: String,
    /// The DNS server to ask [default: the Service kube-system/kube-dns, if there is one]
    #[arg(long, value_name = "ADDRESS")]
    dns: Option<IpAddr>,
    /// Use at most this many nodes
    #[arg(long, value_name = "NODES", default_value = "12")]
    sample: NonZeroUsize,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Trial {
    check: Check,
    node: String,
    #[serde(flatten)]
    probe: Probe,
    reply: ProbeReply,
    /// The likely cause, if it has failed.
    failure: Option<String>,
}

#[derive(Serialize)]
struct Results {
    /// The nodes that were sampled, and what they sent from.
    nodes: BTreeMap<String, ProbeSources>,
    trials: Vec<Trial>,
    #[serde(flatten)]
    missing: Missing,
}

impl Connectivity {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Exec).await?;
        let service = format!("service/{}", self.service);
        let directory =
            session.directory_with([service.as_str(), "service/kube-system/kube-dns"]).await?;
        let destinations = self.destinations(&directory, session.default_namespace())?;
        let Nodes { agents, without_agent, .. } = session.find().await?;
        let mut agents = plan::sample(agents, self.sample.get());
        let sources = async |agent: &Agent| session.call(agent, &Question::ProbeSources).await;
        let Answers { by_node: nodes, mut missing } =
            session.ask_each(Nodes { without_agent, ..agents.clone().into() }, sources).await;

        agents.retain(|agent| nodes.contains_key(&agent.node));
        let probe = async |agent: &Agent| {
            let planned = plan::probes(&nodes, &agent.node, &destinations);
            let probes = planned.iter().map(|(_, probe)| *probe).collect();
            let replies: Vec<ProbeReply> = session.call(agent, &Question::Probe { probes }).await?;
            let trial = |((check, probe), reply)| {
                let mut trial =
                    Trial { check, node: agent.node.clone(), probe, reply, failure: None };
                trial.failure = trial.likely_cause(&nodes);
                trial
            };
            Ok(planned.into_iter().zip(replies).map(trial).collect::<Vec<_>>())
        };
        let answers = session.ask_each(agents.into(), probe).await;
        missing.unanswered.extend(answers.missing.unanswered);
        let trials = answers.by_node.into_values().flatten().collect();
        let results = Results { nodes, trials, missing };
        self.output.print(&results, Results::describe)?;
        let failed = results.trials.iter().filter(|trial| trial.failure.is_some()).count();
        ensure!(failed == 0, "{failed} of {} probes failed", results.trials.len());
        ensure!(
            results.has_tested_a_pod() || results.nodes.values().all(|node| node.pods == 0),
            "no pod was tested, because network policy or pods' own security groups keep every probe back. Name a \
             destination that they allow with --service or --outside, or run a pod that no policy selects"
        );
        results.missing.ensure_all_answered()
    }

    fn destinations(&self, directory: &Directory, namespace: &str) -> Result<Destinations> {
        let at = |addresses: Vec<IpAddr>, port| {
            addresses.into_iter().map(|it| (it, port).into()).collect()
        };
        let split = self.service.rsplit_once(':');
        let (name, port) = split
            .and_then(|(name, port)| Some((name, port.parse().ok()?)))
            .context("write --service as NAMESPACE/NAME:PORT")?;
        let cluster_dns =
            || directory.resolve("service/kube-dns", "kube-system").unwrap_or_default();
        Ok(Destinations {
            service: at(directory.resolve(&format!("service/{name}"), namespace)?, port),
            dns: at(self.dns.map_or_else(cluster_dns, |address| vec![address]), 53),
            outside: self.outside,
        })
    }
}

impl Trial {
    fn likely_cause(&self, nodes: &BTreeMap<String, ProbeSources>) -> Option<String> {
        let address = self.probe.target.address();
        let has_target =
            |(_, it): &(&String, &ProbeSources)| it.sources.iter().any(|it| it.address == address);
        let other = nodes.iter().find(has_target).map(|(name, _)| name);
        let target = other.cloned().unwrap_or_else(|| address.to_string());
        let firewall = [Some(&self.node), other]
            .into_iter()
            .flatten()
            .find_map(|node| Some(format!("On {node}, {}", nodes[node].firewall_rule.as_ref()?)));
        Some(match (&self.reply, self.check) {
            // Many hosts answer no ping at all. The connection to the same host has its own trial.
            (ProbeReply::Answered | ProbeReply::Denied, _)
            | (ProbeReply::Silent, Check::OutsideSize) => return None,
            (ProbeReply::NotSent(cause), _) => format!("the probe could not be sent: {cause}"),
            (ProbeReply::BlackHole { largest, assumed }, check) => {
                let cure = if check == Check::Nodes {
                    format!("mtu: {{eni: {largest}}}")
                } else {
                    format!("mtu: {{paths: {{\"{}\": {largest}}}}}", IpNet::from(address))
                };
                format!(
                    "packets of more than {largest} bytes vanish on the way to {target}, and podlane \
                     sends up to {assumed}. Set {cure}"
                )
            }
            (ProbeReply::Refused, Check::Service | Check::Dns) => {
                format!("{target} refuses; the Service probably has no ready endpoint")
            }
            (ProbeReply::Refused, _) => format!("{target} refuses; nothing listens there"),
            (ProbeReply::Silent, check) => {
                let usual = match check {
                    Check::Nodes => {
                        "Look at the security groups and network ACLs, which must admit ping"
                    }
                    Check::Outside => "Look at the subnet's route table and the security groups",
                    _ => "Run `kubectl podlane explain` for that Service",
                };
                format!("{target} does not answer. {}", firewall.as_deref().unwrap_or(usual))
            }
        })
    }
}

impl Results {
    fn has_tested_a_pod(&self) -> bool {
        self.trials.iter().filter(|trial| trial.reply == ProbeReply::Answered).any(|trial| {
            self.nodes[&trial.node]
                .sources
                .iter()
                .any(|it| it.address == trial.probe.from && it.pod.is_some())
        })
    }

    fn describe(&self) -> String {
        let checks: BTreeSet<_> = self.trials.iter().map(|trial| trial.check).collect();
        let row = |check: Check| {
            let trials = || self.trials.iter().filter(move |trial| trial.check == check);
            let [answered, denied] = [ProbeReply::Answered, ProbeReply::Denied]
                .map(|reply| trials().filter(|trial| trial.reply == reply).count());
            let failed = trials().filter(|trial| trial.failure.is_some()).count();
            let counts =
                [trials().count(), answered, denied, failed].map(|count| count.to_string());
            let [sent, answered, denied, failed] = counts;
            [check.title().to_owned(), sent, answered, denied, failed]
        };
        let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
        for trial in &self.trials {
            if let Some(cause) = &trial.failure {
                by_cause.entry(cause).or_default().insert(trial.node.clone());
            }
        }
        let causes = by_cause.into_iter().map(|(cause, nodes)| {
            plain(&format!("From {}: {cause}", some_of(&Vec::from_iter(nodes))))
        });
        let has_pods =
            self.nodes.values().flat_map(|node| &node.sources).any(|it| it.pod.is_some());
        let senders = if has_pods { "" } else { "the nodes themselves, and from no pod, on " };
        paragraphs([
            format!(
                "Sent from {senders}{}.",
                some_of(&self.nodes.keys().cloned().collect::<Vec<_>>())
            ),
            table(["CHECK", "PROBES", "ANSWERED", "DENIED", "FAILED"], checks.into_iter().map(row)),
            causes.collect::<Vec<_>>().join("\n"),
            self.missing.describe(),
        ])
    }
}
