//! Finds the nodes to ask, and their agents.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use super::{
    Missing, Privilege, Route, Session,
    vitals::{NodeVitals, Vitals},
};
use crate::cluster::{AGENTS, list_pages};

#[derive(Clone)]
pub struct Agent {
    pub node: String,
    /// Both are absent if the session has not read the agents' pods.
    pod: Option<String>,
    pub vitals: Option<Vitals>,
}

#[derive(Default)]
pub struct Nodes {
    pub agents: Vec<Agent>,
    pub without_agent: Vec<String>,
    /// Every further node may answer too, if it has something to say.
    pub is_open: bool,
}

impl From<Vec<Agent>> for Nodes {
    fn from(agents: Vec<Agent>) -> Self {
        Self { agents, ..Self::default() }
    }
}

impl Agent {
    pub fn on(node: &str) -> Self {
        Self { node: node.to_owned(), pod: None, vitals: None }
    }

    pub(super) fn pod(&self) -> Result<&str> {
        self.pod.as_deref().context("its pod is not known")
    }

    /// Why it would not answer, if Kubernetes knows a reason.
    pub(super) fn ailment(&self) -> Option<String> {
        self.vitals.as_ref().filter(|it| it.is_amiss()).map(Vitals::to_string)
    }
}

impl Nodes {
    pub fn agent_on(&self, node: &str) -> Option<Agent> {
        let listed = self.agents.iter().find(|agent| agent.node == node).cloned();
        listed.or_else(|| {
            (self.is_open && self.without_agent.iter().all(|it| it != node))
                .then(|| Agent::on(node))
        })
    }
}

impl Session {
    /// Whether it goes by the namespace's pods alone, and reads neither nodes nor the agents' pods.
    fn keeps_to_namespace(&self) -> bool {
        self.privilege == Privilege::Tenant
            && self.route != Route::Exec
            && self.options.namespace.is_some()
            && self.options.selector.is_none()
    }

    /// The nodes that match the selector and run the namespace's pods.
    pub async fn find(&self) -> Result<Nodes> {
        let mut nodes = self.find_all().await?;
        nodes.is_open = false;
        if let Some(namespace) = &self.options.namespace {
            let used = self.directory().await?.hosts();
            nodes.agents.retain(|agent| used.contains_key(agent.node.as_str()));
            nodes.without_agent.retain(|node| used.contains_key(node.as_str()));
            let is_empty = nodes.agents.is_empty() && nodes.without_agent.is_empty();
            ensure!(!is_empty, "no chosen node runs a pod of the namespace {namespace:?}");
        }
        Ok(nodes)
    }

    /// The nodes that match the selector, whatever pods they run.
    pub async fn find_all(&self) -> Result<Nodes> {
        if !self.keeps_to_namespace() {
            return self.in_time(self.list()).await;
        }
        let mut nodes = Nodes { is_open: true, ..Nodes::default() };
        for (node, can_have_agent) in self.directory().await?.hosts() {
            if can_have_agent {
                nodes.agents.push(Agent::on(node));
            } else {
                nodes.without_agent.push(node.to_owned());
            }
        }
        Ok(nodes)
    }

    async fn list(&self) -> Result<Nodes> {
        let all = ListParams::default;
        let selected = ListParams { label_selector: self.options.selector.clone(), ..all() };
        let digest = |node: Node| Some((node.name_any(), NodeVitals::of(&node)));
        let nodes = list_pages(&Api::all(self.client.clone()), selected, digest).await?;
        ensure!(!nodes.is_empty(), "no node matches the selector");
        if let Route::TenantQuery(_) = self.route {
            let used = self.directory().await?.hosts();
            let chosen = nodes.iter().filter(|(node, _)| used.get(node.as_str()) == Some(&true));
            return Ok(chosen.map(|(node, _)| Agent::on(node)).collect::<Vec<_>>().into());
        }
        let digest = |pod: Pod| {
            Some((pod.spec.as_ref()?.node_name.clone()?, (pod.name_any(), Vitals::of(&pod))))
        };
        let mut pods = BTreeMap::from_iter(
            list_pages(&self.agent_pods(), all().labels(AGENTS), digest).await?,
        );
        ensure!(
            !pods.is_empty(),
            "no agent runs in {:?}; pass --agent-namespace",
            self.options.agent_namespace
        );
        let mut found = Nodes::default();
        for (node, of_node) in nodes {
            match pods.remove(&node) {
                Some((pod, mut vitals)) => {
                    vitals.node = of_node;
                    found.agents.push(Agent { node, pod: Some(pod), vitals: Some(vitals) });
                }
                None => found.without_agent.push(node),
            }
        }
        Ok(found)
    }

    /// Adds what Kubernetes knows of the silent nodes, if the caller may read that and has not yet.
    pub(super) async fn look_into(&self, missing: &mut Missing) {
        if missing.unanswered.is_empty()
            || self.route != Route::OperatorQuery
            || !self.keeps_to_namespace()
        {
            return;
        }
        let Ok(nodes) = self.in_time(self.list()).await else { return };
        for agent in &nodes.agents {
            if let Some((cause, ailment)) =
                missing.unanswered.get_mut(&agent.node).zip(agent.ailment())
            {
                *cause = ailment;
            }
        }
        let bare = nodes
            .without_agent
            .into_iter()
            .filter(|node| missing.unanswered.remove(node).is_some());
        missing.without_agent.extend(bare);
    }
}
