//! What a cluster would lose by moving.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{GroupVersionKind, ListParams};

use crate::{aws_node::AwsNode, cluster::Cluster, pods};

pub async fn refuse(
    cluster: &Cluster,
    aws_nodes: &[AwsNode],
    gives_up_security_groups: bool,
) -> Result<()> {
    let is_on = |variable| aws_nodes.iter().any(|aws_node| aws_node.is_on(variable));
    if !gives_up_security_groups {
        let mut users = cluster
            .list(ListParams::default(), |pod| wants_own_eni(&pod).then(|| pods::title(&pod)))
            .await?;
        users.truncate(10);
        ensure!(
            users.is_empty() && !is_on("ENABLE_POD_ENI"),
            "pods can have security groups of their own (now: {}), which podlane does not support; \
             pass --without-pod-security-groups, and keep such pods on aws-node's nodes",
            if users.is_empty() { "none".to_owned() } else { users.join(", ") }
        );
    }
    Ok(())
}

fn wants_own_eni(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let containers = pod
        .spec
        .iter()
        .flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let mut requests =
        containers.filter_map(|container| container.resources.as_ref()?.requests.as_ref());
    !matches!(phase, Some("Succeeded" | "Failed"))
        && requests.any(|requests| requests.contains_key("vpc.amazonaws.com/pod-eni"))
}

/// What the operator should know before anything is changed.
pub async fn warnings(cluster: &Cluster, aws_nodes: &[AwsNode]) -> Result<Vec<String>> {
    let restarts = aws_nodes.iter().filter(|aws_node| !aws_node.stays_off() && aws_node.restarts_on_change).map(|aws_node| {
        format!(
            "moving the first node changes the DaemonSet {}, which restarts aws-node on every other node. Each restart can time out \
             a few new connections to the outside. To avoid that, set its updateStrategy to OnDelete first",
            aws_node.title()
        )
    });
    let kind = GroupVersionKind::gvk("crd.k8s.amazonaws.com", "v1alpha1", "ENIConfig");
    let has_eni_configs = cluster.has_any(&kind).await?;
    let eni_configs = "deleting aws-node's manifest, chart or add-on can delete every ENIConfig, and new nodes then get no address. \
                       Delete only its DaemonSet, and keep a copy first: kubectl get eniconfigs -o yaml";
    Ok(restarts.chain(has_eni_configs.then(|| eni_configs.to_owned())).collect())
}
