//! Asking for the node's state from outside the event loop: of the agent, or else of what it has stored.

use std::time::Duration;

use anyhow::{Context, Result};
use podlane_cni::{
    client,
    protocol::{Request, SOCKET},
};
use podlane_ipam::{Start, Summary};

use crate::{
    clock,
    cluster::View,
    report::{AgentState, PodReport, Report, list_pods},
    state::Inventory,
    store,
};

/// The agent's report, or one that says that it is down.
pub fn report() -> Report {
    let answer = client::call(&Request::Report, None, Duration::from_secs(10));
    answer.map_err(anyhow::Error::from).and_then(|answer| Ok(answer?)).unwrap_or_else(|error| {
        Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: false,
            state: AgentState::Down,
            reason: Some(format!("the agent does not answer at {SOCKET}: {error}")),
            policy: None,
            watches: Vec::new(),
            ip_family: store::read_node_cache()
                .ok()
                .flatten()
                .map(|cache| cache.addressing.ip_family)
                .unwrap_or_default(),
            warnings: Vec::new(),
            node: None,
            services: Vec::new(),
        }
    })
}

/// The report without its lists of pods and Services.
pub fn status() -> Report {
    let mut report = report();
    report.services.clear();
    report.node.iter_mut().for_each(|node| node.pods.clear());
    report
}

/// Asks for the report after the agent has tested its watches. A stall would otherwise take a minute to show.
pub fn report_after_probing_watches() -> Report {
    // The report says what is wrong with an agent that does not answer.
    let _ = client::call::<()>(&Request::ProbeWatches, None, Duration::from_secs(15));
    report()
}

/// The pods and the pool. Without the agent, they are as the ledger last recorded them.
pub fn pods_and_pool(report: &Report) -> Result<(Vec<PodReport>, Summary)> {
    if let Some(node) = &report.node {
        return Ok((node.pods.clone(), node.pool.clone()));
    }
    let stored = store::read_ledger()?.zip(store::read_node_cache()?);
    let (saved, cache) = stored.with_context(|| report.reason.clone().unwrap_or_default())?;
    let now = clock::millis();
    let start = Start { now, unix_seconds: clock::unix_seconds(), seed: 0 };
    let primary = cache.instance.primary.id.clone();
    let node = (cache.instance, cache.policy.unwrap_or_default());
    let mut inventory = Inventory::new(saved, cache.addressing, node, start);
    let links =
        inventory.sources().secondary_enis().map(|(eni, _)| eni.id.clone()).chain([primary]);
    inventory.set_ready(&links.collect::<Vec<_>>());
    Ok((list_pods(&inventory, &View::default(), now), inventory.summary(now)))
}
