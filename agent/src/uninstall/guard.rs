//! `podlane check-uninstall`: the chart's guard against an uninstall that would strand nodes.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;

use crate::{
    cluster::{
        self, node_facts,
        watch::{self, Collection},
    },
    settings::Environment,
};

pub async fn refuse_while_nodes_are_served() -> Result<()> {
    let connection = cluster::connect(&Environment::from_process()?)?;
    let client = connection.context("this check runs in a pod, and this is none")?.client;
    // A node that is not Ready may only be rebooting.
    let served = |node| node_facts(node).filter(cluster::NodeFacts::is_served_by_podlane).map(drop);
    let nodes = watch::list_once(&client, &Collection::of::<Node>(), served).await?;
    let some: Vec<_> = nodes.keys().take(3).map(|name| &**name).collect();
    ensure!(
        nodes.is_empty(),
        "podlane still serves {} nodes, such as {}. Without their agents they would stay Ready, new pods would hang on \
         them, and network policies could no longer be changed. Nothing was removed. Run `helm rollback` with this release's \
         current revision, since Helm now counts it as uninstalling. Then give the nodes back with `kubectl podlane migrate \
         --back`, or drain them and upgrade with `--set cleanup.enabled=true`. `helm uninstall --no-hooks` skips this check",
        nodes.len(),
        some.join(", ")
    );
    Ok(())
}
