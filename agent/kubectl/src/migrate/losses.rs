//! What a cluster would lose by moving.

use anyhow::Result;
use kube::api::GroupVersionKind;

use super::aws_node::AwsNode;
use crate::cluster::Cluster;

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
