//! Follows the Nodes and their agents, and acts on what it finds.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use tokio::time::interval;
use tracing::{debug, warn};

use super::dead_agents::{self, Outages, TaintState};
use crate::{
    clock,
    cluster::{
        is_address_taint, node_facts, waiting_nodes,
        watch::{Collection, WatchRegistry},
    },
};

struct WatchedNode {
    taint_state: TaintState,
    lacks_addresses: bool,
}

fn watched(node: Node) -> Option<WatchedNode> {
    let node = node_facts(node)?;
    let lacks_addresses = node.taints.iter().any(is_address_taint);
    Some(WatchedNode { taint_state: TaintState::of(&node), lacks_addresses })
}

pub async fn follow(watches: &WatchRegistry, client: Client) {
    let (mut node_changes, node_watch) = watches.follow(&client, Collection::of::<Node>(), watched);
    let (mut agent_changes, agent_watch) =
        watches.follow(&client, dead_agents::agent_pods(&client), dead_agents::agent);
    let (mut nodes, mut agents, mut published) = (BTreeMap::new(), BTreeMap::new(), None);
    let (mut outages, mut ticks) = (Outages::default(), interval(Duration::from_secs(2)));
    loop {
        tokio::select! {
            biased;
            Some(change) = node_changes.next() => { change.apply(&mut nodes); continue }
            Some(change) = agent_changes.next() => { change.apply(&mut agents); continue }
            _ = ticks.tick() => {}
        }
        // While a watch is behind, no agent is known to be down.
        if !node_watch.is_current() || !agent_watch.is_current() {
            outages = Outages::default();
            continue;
        }
        let taint_state =
            |name: &_| nodes.get(name).map_or(TaintState::Other, |node| node.taint_state);
        for agent in outages.due_for_closing(agents.values(), taint_state, clock::millis()) {
            match dead_agents::close(&client, agent).await {
                // The watch may take a while to show the taint.
                Ok(()) => nodes
                    .get_mut(&agent.node)
                    .into_iter()
                    .for_each(|it| it.taint_state = TaintState::Closed),
                Err(error) => {
                    warn!(node = &*agent.node, error = format!("{error:#}"), "cannot taint a node");
                    node_watch.suspect();
                    agent_watch.suspect();
                }
            }
        }
        let waiting = nodes.values().filter(|node| node.lacks_addresses).count();
        if published != Some(waiting) {
            match waiting_nodes::publish(&client, waiting).await {
                Ok(()) => published = Some(waiting),
                Err(error) => {
                    debug!(error = error.to_string(), "cannot publish how many nodes wait");
                }
            }
        }
    }
}
