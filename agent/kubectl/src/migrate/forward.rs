//! Moves nodes to podlane, a batch at a time.

use std::{num::NonZeroUsize, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{ResourceExt, api::ListParams};
use podlane_messages::handover::{LABEL, SERVING};
use tokio::time::sleep;

use super::{
    aws_node::AwsNode,
    marks::{GOING_BACK, UNCHECKED},
    pods::{self, Health},
    policy::PolicyUse,
};
use crate::cluster::{AGENTS, Cluster, explain, takeover_condition};

#[derive(Clone, Copy)]
pub enum Choice<'a> {
    Named(&'a [String]),
    Selector(&'a str),
    All,
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub batch_size: NonZeroUsize,
    /// How long after a takeover the pods are checked. With none, nothing is waited for.
    pub settle: Option<Duration>,
}

pub async fn move_nodes(
    cluster: &Cluster,
    aws_nodes: &[AwsNode],
    choice: Choice<'_>,
    pace: Pace,
    policy: PolicyUse,
) -> Result<()> {
    let (nodes, (key, value)) = (chosen(cluster, choice, policy).await?, LABEL);
    let batches = nodes.chunks(pace.batch_size.get());
    if cluster.is_dry_run {
        for (number, batch) in (1..).zip(batches) {
            eprintln!("Batch {number} would move {}", batch.join(", "));
        }
        return Ok(());
    }
    for aws_node in aws_nodes.iter().filter(|aws_node| !aws_node.stays_off()) {
        aws_node.keep_off(cluster).await?;
        eprintln!("{} now stays off nodes labelled {key}={value}", aws_node.title());
    }
    let progress = ProgressBar::new(nodes.len() as u64);
    for batch in batches {
        let mut failures = Vec::new();
        let moves = batch.iter().map(|node| move_node(cluster, node, pace.settle));
        for (node, outcome) in batch.iter().zip(join_all(moves).await) {
            match outcome {
                Ok(finding) => progress.suspend(|| eprintln!("{node} is podlane's{finding}")),
                Err(error) => failures.push(format!("{node}: {}\n  `kubectl podlane migrate --back {node}` gives it back to aws-node", explain(&error))),
            }
            progress.inc(1);
        }
        if !failures.is_empty() {
            progress.abandon();
            let untouched = nodes.len() as u64 - progress.position();
            bail!(
                "the migration has stopped, with {untouched} of {} nodes untouched\n{}",
                nodes.len(),
                failures.join("\n")
            );
        }
    }
    progress.finish_and_clear();
    Ok(())
}

/// Returns what is known of its pods, as the end of a sentence.
async fn move_node(cluster: &Cluster, node: &str, settle: Option<Duration>) -> Result<String> {
    let label = cluster.label(node, LABEL.0, Some(LABEL.1));
    let Some(settle) = settle else { return label.await.map(|()| String::new()) };
    let before = Health::of_pods_on(cluster, node).await?;
    cluster.annotate(node, UNCHECKED, Some("true")).await?;
    label.await?;
    cluster
        .wait(async || has_taken_over(cluster, node).await)
        .await
        .context("podlane has not taken over")?;
    let probe_time = before.iter().map(Health::time_to_decline).max().unwrap_or_default();
    sleep(settle.max(probe_time.min(cluster.patience))).await;
    let is_well = async || {
        let now = Health::of_pods_on(cluster, node).await?;
        let declines: Vec<_> = before.iter().filter_map(|pod| pod.decline(&now)).collect();
        ensure!(declines.is_empty(), declines.join(", "));
        Ok(now)
    };
    let now = cluster.wait(is_well).await?;
    cluster.annotate(node, UNCHECKED, None).await?;
    Ok(match now.iter().filter(|pod| pod.answers).count() {
        _ if now.is_empty() => ", and has no pod to check".to_owned(),
        0 => ". The API server reaches none of its pods, so only their readiness was checked"
            .to_owned(),
        answering => format!(", and {answering} of its {} pods answer", now.len()),
    })
}

async fn has_taken_over(cluster: &Cluster, node: &str) -> Result<()> {
    let pods = cluster.pods_on(node).await?;
    ensure!(!pods.iter().any(pods::is_aws_node), "aws-node's pod is still there");
    let agent = pods.iter().find(|pod| pods::is_agent(pod)).context("there is no agent")?;
    ensure!(pods::is_ready(agent), "the agent is not ready; see the log of {}", pods::title(agent));
    // A node that podlane had from its start has no such condition.
    let node = cluster.node(node).await?;
    let waiting =
        takeover_condition(&node).filter(|condition| condition.reason.as_deref() != Some(SERVING));
    waiting.map_or(Ok(()), |condition| {
        bail!(
            "the agent still waits, and says: {}",
            condition.message.as_deref().unwrap_or_default()
        )
    })
}

fn is_labelled(node: &Node) -> bool {
    node.labels().get(LABEL.0).is_some_and(|value| value == LABEL.1)
}

/// A node that podlane has had from its start is not. One whose agent has not reported yet may be aws-node's.
fn is_meant_by_all(node: &Node, has_agent: bool) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let has_reported = conditions.any(|condition| condition.type_.starts_with("Podlane"));
    is_labelled(node) || takeover_condition(node).is_some() || (has_agent && !has_reported)
}

/// What an earlier run has left unfinished on a node, and how to end that.
fn left_unfinished(node: &Node) -> Option<String> {
    let (name, has) = (node.name_any(), |key| node.annotations().contains_key(key));
    if has(GOING_BACK) {
        return Some(format!("{name}: it is on its way back to aws-node; repeat --back {name}"));
    }
    has(UNCHECKED).then(|| format!(
        "{name}: its move has failed or was interrupted. Give it back with --back, or check its pods and run `kubectl annotate node {name} {UNCHECKED}-`"
    ))
}

/// The nodes to move. Either all are fit to move, or none is touched.
async fn chosen(cluster: &Cluster, choice: Choice<'_>, policy: PolicyUse) -> Result<Vec<String>> {
    let selector = if let Choice::Selector(selector) = choice { selector } else { "" };
    let mut nodes: Vec<Node> = cluster.list(ListParams::default().labels(selector), Some).await?;
    let with_readiness =
        |pod: Pod| Some((pod.spec.as_ref()?.node_name.clone()?, pods::is_ready(&pod)));
    let agents = cluster.list(ListParams::default().labels(AGENTS), with_readiness).await?;
    let has_agent = |name: &str| agents.iter().any(|(node, _)| node == name);
    match choice {
        Choice::All => nodes.retain(|node| is_meant_by_all(node, has_agent(&node.name_any()))),
        Choice::Named(names) => {
            let missing =
                names.iter().find(|name| nodes.iter().all(|node| node.name_any() != **name));
            missing.map_or(Ok(()), |name| bail!("there is no node {name:?}"))?;
            nodes.retain(|node| names.contains(&node.name_any()));
        }
        Choice::Selector(_) => {}
    }
    ensure!(!nodes.is_empty(), "no node matches, or none has a waiting podlane agent");
    let unfit = nodes.iter().filter(|node| !is_labelled(node)).filter_map(|node| {
        let name = node.name_any();
        // The condition outlives the agent that set it.
        match takeover_condition(node).filter(|_| agents.contains(&(name.clone(), true))) {
            Some(condition) if condition.status == "True" => {
                let objection = policy.objection(condition.message.as_deref().unwrap_or_default());
                objection.map(|objection| format!("{name}: {objection}"))
            }
            Some(condition) => {
                Some(format!("{name}: {}", condition.message.as_deref().unwrap_or_default()))
            }
            None if has_agent(&name) => {
                Some(format!("{name}: its podlane agent is not ready to take over"))
            }
            None => Some(format!("{name}: no podlane agent is waiting there")),
        }
    });
    let unfit: Vec<_> = nodes.iter().filter_map(left_unfinished).chain(unfit).collect();
    ensure!(
        unfit.is_empty(),
        "nothing was changed, because some nodes cannot move\n{}",
        unfit.join("\n")
    );
    Ok(nodes.iter().map(Node::name_any).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn all_includes_a_node_whose_agent_has_not_reported_yet() {
        for (condition, has_agent, is_meant) in [
            ("Ready", true, true),
            ("Ready", false, false),
            ("PodlaneTakeoverReady", false, true),
            ("PodlaneMaxPodsMismatch", true, false),
        ] {
            let node = from_value(
                json!({"status": {"conditions": [{"type": condition, "status": "True"}]}}),
            );
            assert_eq!(is_meant_by_all(&node.unwrap(), has_agent), is_meant, "{condition}");
        }
    }
}
