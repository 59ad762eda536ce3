//! Gives one node back to aws-node, which cannot adopt podlane's pods. It needs no working agent.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Pod, PodSpec},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, EvictParams, ListParams, ObjectMeta, PostParams},
};
use podlane_messages::handover::LABEL;
use serde_json::json;

use super::{
    marks::{GOING_BACK, UNCHECKED},
    pods,
};
use crate::cluster::{AGENTS, Cluster};

const WAS_OPEN: &str = "uncordon";

pub async fn give_back(cluster: &Cluster, name: &str, force: bool) -> Result<()> {
    let node = cluster.node(name).await?;
    let noted = node.annotations().get(GOING_BACK);
    ensure!(
        noted.is_some() || node.labels().contains_key(LABEL.0),
        "{name} has not been moved to podlane"
    );
    let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
    let was_open = noted.map_or(!is_cordoned, |value| value == WAS_OPEN);
    let cleaner = cleaner(cluster, name).await?;
    let leaving = evictable(cluster, name).await?;
    let at_risk: Vec<_> =
        leaving.iter().filter(|pod| would_be_lost(pod)).map(pods::title).collect();
    ensure!(
        force || at_risk.is_empty(),
        "nothing was changed, because these pods have no controller or have an emptyDir: {}; pass --force to evict them",
        at_risk.join(", ")
    );
    if cluster.is_dry_run {
        eprintln!(
            "{name} would be cordoned and cleaned, and these pods evicted: {}",
            leaving.iter().map(pods::title).collect::<Vec<_>>().join(", ")
        );
        return Ok(());
    }

    eprintln!("Draining {name}");
    let afterwards = if was_open { WAS_OPEN } else { "stay-cordoned" };
    cluster
        .patch_node(
            name,
            json!({"metadata": {"annotations": {GOING_BACK: afterwards}}, "spec": {"unschedulable": true}}),
        )
        .await?;
    let steps = async {
        cluster.wait(async || evict(cluster, name).await).await?;
        // Until here, pods that a disruption budget keeps on the node have needed the agent.
        eprintln!("Removing podlane from {name}");
        cluster.label(name, GOING_BACK, Some("true")).await?;
        cluster.wait(async || has_no_agent(cluster, name).await).await?;
        run_to_its_end(cluster, &cleaner).await?;
        eprintln!("Waiting for aws-node");
        cluster.label(name, LABEL.0, None).await?;
        cluster.wait(async || has_aws_node(cluster, name).await).await?;
        replace_remaining_pods(cluster, name).await
    };
    steps
        .await
        .with_context(|| format!("{name} stays cordoned, and this command can be repeated"))?;
    let metadata =
        json!({"labels": {GOING_BACK: null}, "annotations": {GOING_BACK: null, UNCHECKED: null}});
    cluster
        .patch_node(name, json!({"metadata": metadata, "spec": {"unschedulable": !was_open}}))
        .await?;
    eprintln!("{name} is aws-node's again");
    Ok(())
}

/// A static pod's controller is its Node.
fn stays_on_its_node(pod: &Pod) -> bool {
    matches!(pods::controller(pod), Some("DaemonSet" | "Node"))
}

fn would_be_lost(pod: &Pod) -> bool {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    pods::controller(pod).is_none() || volumes.any(|volume| volume.empty_dir.is_some())
}

async fn evictable(cluster: &Cluster, node: &str) -> Result<Vec<Pod>> {
    let mut pods = cluster.pods_on(node).await?;
    pods.retain(|pod| pods::has_own_network(pod) && !stays_on_its_node(pod));
    Ok(pods)
}

fn api_of(cluster: &Cluster, pod: &Pod) -> Api<Pod> {
    Api::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default())
}

/// Succeeds once no pod is left to evict. Evictions obey disruption budgets.
async fn evict(cluster: &Cluster, node: &str) -> Result<()> {
    let mut left = Vec::new();
    for pod in evictable(cluster, node).await? {
        let refusal =
            api_of(cluster, &pod).evict(&pod.name_any(), &EvictParams::default()).await.err();
        left.push(format!(
            "{} {}",
            pods::title(&pod),
            refusal.map_or("is still ending".to_owned(), |error| format!("stays ({error})"))
        ));
    }
    ensure!(left.is_empty(), left.join(", "));
    Ok(())
}

async fn has_no_agent(cluster: &Cluster, node: &str) -> Result<()> {
    ensure!(!cluster.pods_on(node).await?.iter().any(pods::is_agent), "the agent is still there");
    Ok(())
}

async fn has_aws_node(cluster: &Cluster, node: &str) -> Result<()> {
    let pods = cluster.pods_on(node).await?;
    ensure!(
        pods.iter().any(|pod| pods::is_aws_node(pod) && pods::is_ready(pod)),
        "aws-node is not ready"
    );
    Ok(())
}

/// A pod like the agent's, which runs `podlane uninstall` once.
async fn cleaner(cluster: &Cluster, node: &str) -> Result<Pod> {
    let found: Vec<DaemonSet> = cluster.list(ListParams::default().labels(AGENTS), Some).await?;
    let DaemonSet { metadata, spec, .. } =
        found.into_iter().next().context("podlane is not installed")?;
    let template = spec.context("podlane's DaemonSet has no spec")?.template;
    let mut spec = template.spec.context("podlane's DaemonSet has no pod")?;
    ensure!(
        json!(spec.affinity).to_string().contains(GOING_BACK),
        "podlane's DaemonSet lacks the chart's node affinity for {GOING_BACK}, so its agent would not leave the node"
    );
    for container in &mut spec.containers {
        container.args = Some(["uninstall", "--force", "--keep-enis"].map(String::from).into());
        (container.liveness_probe, container.readiness_probe, container.ports) = (None, None, None);
    }
    Ok(Pod {
        metadata: ObjectMeta {
            generate_name: Some("podlane-uninstall-".into()),
            namespace: metadata.namespace,
            // The settings' volume is made of one of them.
            annotations: template.metadata.and_then(|metadata| metadata.annotations),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            node_name: Some(node.into()),
            restart_policy: Some("Never".into()),
            affinity: None,
            node_selector: None,
            ..spec
        }),
        status: None,
    })
}

/// A pod that has failed is left, for its log.
async fn run_to_its_end(cluster: &Cluster, pod: &Pod) -> Result<()> {
    let api = api_of(cluster, pod);
    let pod = api
        .create(&PostParams::default(), pod)
        .await
        .context("cannot create the pod that removes podlane")?;
    let (name, title) = (pod.name_any(), pods::title(&pod));
    let has_succeeded =
        async || match api.get(&name).await?.status.and_then(|status| status.phase).as_deref() {
            Some("Succeeded") => Ok(true),
            Some("Failed") => Ok(false),
            _ => bail!("{title} has not finished"),
        };
    let outcome = cluster.wait(has_succeeded).await;
    ensure!(!matches!(outcome, Ok(false)), "podlane could not be removed; see the log of {title}");
    api.delete(&name, &DeleteParams::default()).await?;
    outcome.map(drop)
}

/// DaemonSets' pods have lost their network, and get aws-node's when they are made again.
async fn replace_remaining_pods(cluster: &Cluster, node: &str) -> Result<()> {
    for pod in cluster.pods_on(node).await?.iter().filter(|pod| pods::has_own_network(pod)) {
        match pods::controller(pod) {
            Some("DaemonSet") => {
                drop(api_of(cluster, pod).delete(&pod.name_any(), &DeleteParams::default()).await?);
            }
            Some("Node") => eprintln!(
                "note: the static pod {} has lost its network; restart it on the node",
                pods::title(pod)
            ),
            _ => {}
        }
    }
    Ok(())
}
