//! Taking a node over from aws-node, with its pods running.
//!
//! The agent waits for its [`Turn`], adopts the [`pods`], records their translated [`connections`]
//! as the stack's, and then retires aws-node's [`rules`].

pub mod connections;
pub mod pods;
pub mod rules;

use std::{path::Path, time::Duration};

use anyhow::{Result, bail};
use podlane_ipam::{Housekeeping, Instance};
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tracing::warn;

use crate::{
    cloud::{Cloud, Verdict},
    cluster::{Cluster, Condition, TAKEOVER_READY},
    datapath,
    host::{
        install::{AWS_CONFLIST, CONFLIST},
        processes::{Neighbours, open_on_node},
    },
};

/// aws-node is absent for a moment whenever its pod is replaced.
const QUIET: Duration = Duration::from_secs(5);
const RECHECK: Duration = Duration::from_secs(30);

/// Whether aws-node has had this node in this boot, or was the last to have it before.
pub fn has_traces() -> bool {
    open_on_node(Path::new(pods::CHECKPOINT)).is_ok()
        || (Path::new(AWS_CONFLIST).exists() && !Path::new(CONFLIST).exists())
}

pub struct Turn<'a> {
    pub cluster: &'a Cluster,
    pub neighbours: &'a watch::Receiver<Neighbours>,
    pub cloud: &'a Cloud,
    pub instance: &'a Instance,
    pub housekeeping: &'a Housekeeping,
}

impl Turn<'_> {
    /// Returns once aws-node has been gone for a while, and meanwhile says why not.
    pub async fn wait(&self, explain: impl Fn(String)) {
        let mut seen = has_traces().then(Instant::now);
        let (mut verdict, mut check_at) = (None, Some(Instant::now()));
        loop {
            if let Some(obstacle) = self.obstacle() {
                seen = Some(Instant::now());
                if check_at.is_some_and(|at| at <= Instant::now()) {
                    let outcome = self.preflight().await.map_err(|error| format!("{error:#}"));
                    check_at = outcome.is_err().then(|| Instant::now() + RECHECK);
                    verdict = Some(outcome);
                }
                let next = match &verdict {
                    Some(Err(failure)) => format!("It could not take over: {failure}"),
                    _ => "`podlane migrate` moves the node".to_owned(),
                };
                explain(format!("{obstacle}, so podlane changes nothing. {next}"));
                self.publish(verdict.as_ref()).await;
            } else if seen.is_none_or(|at| at.elapsed() >= QUIET) {
                return;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    fn obstacle(&self) -> Option<&'static str> {
        let view = self.cluster.view();
        match &view.borrow().pods {
            _ if self.neighbours.borrow().aws_node => Some("aws-node is active on this node"),
            Some(pods) => pods.values().any(|pod| pod.is_aws_node).then_some("aws-node is active on this node"),
            None => (self.cluster.own_node().is_some() && has_traces())
                .then_some("aws-node has been on this node, and the API server has not said whether it still is"),
        }
    }

    /// Whether podlane could run here. This changes nothing.
    async fn preflight(&self) -> Result<()> {
        spawn_blocking(datapath::verify).await??;
        for permission in self.cloud.probe_permissions(self.instance, self.housekeeping).await {
            match permission.verdict {
                Verdict::Denied(detail) => bail!("IAM denies ec2:{}: {detail}", permission.api),
                Verdict::Unknown(detail) if !permission.api.mutates() => {
                    bail!("cannot call ec2:{}: {detail}", permission.api)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `podlane migrate` moves only nodes that have this condition.
    async fn publish(&self, verdict: Option<&Result<(), String>>) {
        let Some((node, verdict)) = self.cluster.own_node().zip(verdict) else { return };
        let condition = match verdict {
            Ok(()) => Condition::new(
                TAKEOVER_READY,
                true,
                "ChecksPassed",
                "the kernel, the verifier and IAM accept podlane".into(),
            ),
            Err(failure) => Condition::new(TAKEOVER_READY, false, "ChecksFailed", failure.clone()),
        };
        let is_due = self
            .cluster
            .view()
            .borrow()
            .node
            .as_ref()
            .is_some_and(|n| n.condition(TAKEOVER_READY) != Some(&condition));
        if is_due && let Err(error) = node.set_condition(&condition).await {
            warn!(error = error.to_string(), "cannot set the Node's condition");
            sleep(QUIET).await;
        }
    }
}
