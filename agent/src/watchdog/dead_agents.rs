//! Keeps new pods off a node whose agent is not ready. The agent lifts the taint when it is again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    api::core::v1::{ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder},
};
use podlane_ipam::Millis;
use tracing::warn;

use crate::cluster::{
    AGENT_NOT_READY, NodeFacts, OwnNode, taint,
    watch::{self, Collection, Name},
};

/// Long enough for an agent to restart or to be replaced.
const GRACE: Millis = 20_000;
const MESSAGE: &str = "the podlane agent is not ready, so the node takes no new pods; those that run keep their network";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaintState {
    Open,
    /// It has the watchdog's taint.
    Closed,
    /// It is not Ready, or podlane has never served it.
    Other,
}

impl TaintState {
    pub fn of(node: &NodeFacts) -> Self {
        match node.taints.iter().any(|taint| taint.key == AGENT_NOT_READY) {
            _ if !node.depends_on_podlane() => Self::Other,
            true => Self::Closed,
            false => Self::Open,
        }
    }
}

#[derive(PartialEq)]
pub struct Agent {
    pub node: Name,
    is_ready: bool,
    /// When its readiness has last changed.
    since: Option<Time>,
}

pub fn agent_pods(client: &Client) -> Collection {
    let own_pods = Collection::in_namespace::<Pod>(Some(client.default_namespace()));
    own_pods.with_labels("app.kubernetes.io/name=podlane")
}

pub fn agent(pod: Pod) -> Option<Agent> {
    let ready = pod.status?.conditions.into_iter().flatten().find(|it| it.type_ == "Ready");
    Some(Agent {
        node: pod.spec?.node_name?.into(),
        is_ready: ready.as_ref().is_some_and(|it| it.status == "True"),
        since: ready.and_then(|it| it.last_transition_time),
    })
}

/// A watch can stall unnoticed, so the API server has to confirm what it has shown of the agent.
pub async fn close(client: &Client, seen: &Agent) -> Result<()> {
    let name = &*seen.node;
    let on_node = agent_pods(client).with_fields(format!("spec.nodeName={name}"));
    let latest = watch::list_once(client, &on_node, agent).await?;
    ensure!(
        latest.values().any(|it| it == seen) && latest.values().all(|it| !it.is_ready),
        "its agent has changed since the watch last told of it"
    );
    let target = OwnNode { client: client.clone(), name: name.to_owned() };
    let node = target.facts().await?.filter(|node| TaintState::of(node) == TaintState::Open);
    let node = node.context("it has changed since the watch last told of it")?;
    let taints = [&node.taints[..], &[taint(AGENT_NOT_READY)]].concat();
    target.set_taints(&node, &taints).await?;
    warn!(node = name, "{MESSAGE}");
    let event = Event {
        type_: EventType::Warning,
        reason: "AgentNotReady".into(),
        note: Some(MESSAGE.into()),
        action: "Networking".into(),
        secondary: None,
    };
    let about = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Node".into()),
        name: Some(node.name),
        uid: Some(node.uid),
        ..ObjectReference::default()
    };
    let recorded =
        Recorder::new(client.clone(), "podlane-watchdog".into()).publish(&event, &about).await;
    if let Err(error) = recorded {
        warn!(error = error.to_string(), "cannot record an Event");
    }
    Ok(())
}

/// Since when each open node has had no ready agent.
#[derive(Default)]
pub struct Outages(BTreeMap<Name, Millis>);

impl Outages {
    /// The agents whose nodes are to be closed now. At most half of the nodes are closed at once: a fault
    /// that wide is hardly the nodes', and would make an autoscaler replace the cluster. A node that the
    /// DaemonSet no longer covers is left alone, since no agent would lift its taint.
    pub fn due_for_closing<'a>(
        &mut self,
        agents: impl Iterator<Item = &'a Agent> + Clone,
        taint_state: impl Fn(&Name) -> TaintState,
        now: Millis,
    ) -> Vec<&'a Agent> {
        let served: BTreeSet<_> =
            agents.clone().filter(|it| it.is_ready).map(|it| &it.node).collect();
        let by_node: BTreeMap<_, _> = agents.map(|agent| (&agent.node, agent)).collect();
        let count = |wanted| by_node.keys().filter(|node| taint_state(node) == wanted).count();
        let closed = count(TaintState::Closed);
        let allowed = usize::midpoint(count(TaintState::Open), closed).saturating_sub(closed);
        let down = by_node
            .keys()
            .filter(|node| taint_state(node) == TaintState::Open && !served.contains(*node));
        self.0 =
            down.map(|&node| (node.clone(), self.0.get(node).copied().unwrap_or(now))).collect();
        let overdue = self.0.iter().filter(|&(_, since)| since + GRACE <= now);
        overdue.map(|(node, _)| by_node[node]).take(allowed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node is a letter: `r` if its agent is ready, `d` if that is down, and `c` if the node is closed.
    fn due_for_closing(outages: &mut Outages, nodes: &str, now: Millis) -> Vec<usize> {
        let agent = |(place, state): (usize, _)| Agent {
            node: place.to_string().into(),
            is_ready: state == 'r',
            since: None,
        };
        let agents: Vec<_> = nodes.chars().enumerate().map(agent).collect();
        let place = |node: &Name| node.parse::<usize>().unwrap();
        let taint_state = |node: &Name| match nodes.as_bytes()[place(node)] {
            b'c' => TaintState::Closed,
            _ => TaintState::Open,
        };
        outages
            .due_for_closing(agents.iter(), taint_state, now)
            .iter()
            .map(|it| place(&it.node))
            .collect()
    }

    #[test]
    fn only_an_unbroken_outage_counts() {
        let outages = &mut Outages::default();
        assert_eq!(due_for_closing(outages, "ddrr", 0), [0; 0]);
        assert_eq!(due_for_closing(outages, "drrr", GRACE - 1), [0; 0]);
        assert_eq!(due_for_closing(outages, "ddrr", GRACE), [0]);
    }

    #[test]
    fn most_of_a_cluster_is_never_closed() {
        for (nodes, closed) in
            [("d", 0), ("dd", 1), ("cd", 0), ("ddddd", 2), ("cddddr", 2), ("cccdd", 0)]
        {
            let outages = &mut Outages::default();
            due_for_closing(outages, nodes, 0);
            assert_eq!(due_for_closing(outages, nodes, GRACE).len(), closed, "{nodes}");
        }
    }
}
