//! Keeps new pods off a node whose agent is not ready. The agent lifts the taint when it is again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder},
};
use podlane_ipam::Millis;
use tokio::time::interval;
use tracing::warn;

use crate::{
    clock,
    cluster::{
        AGENT_NOT_READY, MAX_PODS_MISMATCH, NodeFacts, OwnNode, node_facts, taint,
        watch::{Collection, Name, WatchRegistry},
    },
};

/// Long enough for an agent to restart or to be replaced.
const GRACE: Millis = 20_000;
const MESSAGE: &str = "the podlane agent is not ready, so the node takes no new pods; those that run keep their network";

pub async fn taint_their_nodes(watches: &WatchRegistry, client: Client) {
    let uid_if_open = |node| Some(node_facts(node).filter(is_open)?.uid);
    let (mut node_changes, node_watch) =
        watches.follow(&client, Collection::of::<Node>(), uid_if_open);
    let own_pods = Collection::in_namespace::<Pod>(Some(client.default_namespace()));
    let agent_pods = own_pods.with_labels("app.kubernetes.io/name=podlane");
    let (mut agent_changes, agent_watch) = watches.follow(&client, agent_pods, agent);
    let (mut nodes, mut agents) = (BTreeMap::new(), BTreeMap::new());
    let (mut outages, mut ticks) = (Outages::default(), interval(Duration::from_secs(2)));
    loop {
        tokio::select! {
            Some(change) = node_changes.next() => change.apply(&mut nodes),
            Some(change) = agent_changes.next() => change.apply(&mut agents),
            _ = ticks.tick() => {
                // While a watch is behind, no agent is known to be down.
                let is_current = node_watch.is_current() && agent_watch.is_current();
                let all = || agents.values().filter(|_| is_current);
                let served = all().filter(|agent| agent.is_ready).map(|agent| &agent.node).collect();
                // A node that the DaemonSet no longer covers has no agent that would lift the taint.
                let open = all().map(|agent| &agent.node).filter(|node| nodes.contains_key(*node));
                for name in outages.overdue(open, &served, clock::millis()) {
                    if let Err(error) = close(&client, &name).await {
                        warn!(node = &*name, error = error.to_string(), "cannot taint a node");
                    }
                }
            }
        }
    }
}

/// Whether a Node takes pods, and an agent has served it: the agent sets that condition on each.
fn is_open(node: &NodeFacts) -> bool {
    node.condition("Ready").is_some_and(|ready| ready.holds)
        && node.taints.iter().all(|taint| taint.key != AGENT_NOT_READY)
        && node.condition(MAX_PODS_MISMATCH).is_some()
}

struct Agent {
    node: Name,
    is_ready: bool,
}

fn agent(pod: Pod) -> Option<Agent> {
    let mut conditions = pod.status?.conditions.into_iter().flatten();
    let is_ready = conditions.any(|it| it.type_ == "Ready" && it.status == "True");
    Some(Agent { node: pod.spec?.node_name?.into(), is_ready })
}

async fn close(client: &Client, name: &str) -> anyhow::Result<()> {
    let target = OwnNode { client: client.clone(), name: name.to_owned() };
    let Some(node) = target.facts().await?.filter(is_open) else {
        return Ok(());
    };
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
    Ok(Recorder::new(client.clone(), "podlane-watchdog".into()).publish(&event, &about).await?)
}

/// Since when each open node has had no ready agent.
#[derive(Default)]
struct Outages(BTreeMap<Name, Millis>);

impl Outages {
    fn overdue<'a>(
        &mut self,
        open: impl Iterator<Item = &'a Name>,
        served: &BTreeSet<&Name>,
        now: Millis,
    ) -> Vec<Name> {
        let since = |node: &Name| (node.clone(), self.0.get(node).copied().unwrap_or(now));
        self.0 = open.filter(|node| !served.contains(node)).map(since).collect();
        self.0
            .iter()
            .filter(|&(_, since)| since + GRACE <= now)
            .map(|(node, _)| node.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_outage_counts() {
        let (nodes, mut outages) = (["dead", "restarting"].map(Name::from), Outages::default());
        let mut overdue = |served: &[&Name], now| {
            outages.overdue(nodes.iter(), &served.iter().copied().collect(), now)
        };
        assert!(overdue(&[], 0).is_empty());
        assert!(overdue(&[&nodes[1]], GRACE - 1).is_empty());
        assert_eq!(overdue(&[], GRACE), nodes[..1]);
    }
}
