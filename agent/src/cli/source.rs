//! Where the commands learn the node's state: from the agent, or else from what it has stored.

use std::time::Duration;

use anyhow::{Context, Result};
use podlane_cni::{
    client,
    protocol::{Request, SOCKET},
};
use podlane_ipam::{Pool, Start, Summary};

use crate::{
    clock,
    report::{AgentState, PodReport, Report},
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
            warnings: Vec::new(),
            node: None,
            services: Vec::new(),
        }
    })
}

/// The pods and the pool. Without the agent, they are as the ledger last recorded them.
pub fn pods_and_pool(report: &Report) -> Result<(Vec<PodReport>, Summary)> {
    if let Some(node) = &report.node {
        return Ok((node.pods.clone(), node.pool.clone()));
    }
    let stored = store::read_ledger()?.zip(store::read_node_cache()?);
    let ((ledger, pods), cache) =
        stored.with_context(|| report.reason.clone().unwrap_or_default())?;
    let now = clock::millis();
    let pods = PodReport::list(&pods, &ledger, now);
    let start = Start { now, unix_seconds: clock::unix_seconds(), seed: 0 };
    let mut pool = Pool::new(Some(ledger), cache.instance, cache.policy.unwrap_or_default(), start);
    pool.set_ready(pool.links().map(|eni| eni.id.clone()).collect::<Vec<_>>());
    Ok((pods, pool.summary(now)))
}

/// Like [`report`], and tells a person if the agent is missing.
pub fn report_or_warn() -> Report {
    let report = report();
    if let (None, Some(reason)) = (&report.node, &report.reason) {
        eprintln!("warning: {reason}; showing what is stored on the node");
    }
    report
}
