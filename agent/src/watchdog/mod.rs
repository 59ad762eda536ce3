//! The one process in the cluster that does for a node what its agent cannot.
//!
//! It only ever adds a taint or a toleration, or counts nodes, so that the cluster loses nothing while it is away.

mod critical_pods;
mod dead_agents;
mod nodes;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::{
    cluster::{self, watch::WatchRegistry},
    notices::Notices,
    settings::Environment,
};

/// `taint_key` is that of the taint with which agents mark a full node.
pub async fn run(taint_key: &str) -> Result<()> {
    let connection = cluster::connect(&Environment::from_process()?)?;
    let client = connection.context("the watchdog runs in a pod, and this is none")?.client;
    // Its problems go to the log alone.
    let watches = WatchRegistry::new(Notices::new().0);
    let mut terminate = signal(SignalKind::terminate())?;
    info!(version = env!("CARGO_PKG_VERSION"), "watching the agents");
    tokio::select! {
        () = nodes::follow(&watches, client.clone()) => {}
        () = critical_pods::admit_to_full_nodes(&watches, client, taint_key) => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}
