//! `kubectl podlane policies`: the rules that the nodes have for their pods.

use std::collections::BTreeSet;

use anyhow::Result;
use podlane_messages::{
    output::Output,
    policies::{self, PodRules},
    question::Question,
};
use serde::Serialize;

use super::{
    scope::Scope,
    session::{Answers, Missing, Privilege, paragraphs, some_of},
};

/// Show the network policy rules in force for the cluster's pods
///
/// In each direction the first rule that matches decides. What no rule matches is allowed.
#[derive(clap::Args)]
pub struct Policies {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct NodePodRules {
    node: String,
    #[serde(flatten)]
    rules: PodRules,
}

#[derive(Serialize)]
struct Listed {
    pods: Vec<NodePodRules>,
    #[serde(flatten)]
    missing: Missing,
}

impl Policies {
    pub async fn run(&self) -> Result<()> {
        let (session, directory) = self.scope.connect(Privilege::Tenant).await?;
        let (chosen, mut nodes) = (self.scope.pods(&session, &directory)?, session.find().await?);
        if let Some(pods) = &chosen {
            let hosts: BTreeSet<_> =
                pods.iter().filter_map(|(_, own)| directory.node_of(*own.first()?)).collect();
            nodes.agents.retain(|agent| hosts.contains(agent.node.as_str()));
        }
        let names: Option<BTreeSet<_>> =
            chosen.map(|pods| pods.into_iter().map(|(name, _)| name).collect());
        let question = Question::Policies { namespace: session.namespace() };
        let Answers { by_node, missing } = session.ask(nodes, &question).await?;
        let on_node = |(node, pods): (String, Vec<_>)| {
            pods.into_iter().map(move |rules| NodePodRules { node: node.clone(), rules })
        };
        let mut pods: Vec<_> = by_node.into_iter().flat_map(on_node).collect();
        pods.retain(|it| names.as_ref().is_none_or(|names| names.contains(it.rules.pod.as_str())));
        pods.sort_by(|a, b| a.rules.pod.cmp(&b.rules.pod));
        let listed = Listed { pods, missing };
        self.output.print(&listed, Listed::describe)?;
        listed.missing.ensure_all_answered()
    }
}

impl Listed {
    fn describe(&self) -> String {
        let auditing: BTreeSet<_> =
            self.pods.iter().filter(|it| !it.rules.enforced).map(|it| it.node.clone()).collect();
        let audit = (!auditing.is_empty()).then(|| {
            format!(
                "policy.mode is audit on {}, so what the rules deny there is only recorded.",
                some_of(&Vec::from_iter(auditing))
            )
        });
        let rules = policies::describe(&self.pods.iter().map(|row| &row.rules).collect::<Vec<_>>());
        paragraphs([rules, audit.unwrap_or_default(), self.missing.describe()])
    }
}
