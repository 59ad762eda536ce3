//! What a cluster would lose by moving.

use anyhow::Result;
use hyper_util::client::proxy::matcher::Matcher;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Service};
use kube::{
    Api, ResourceExt,
    api::{GroupVersionKind, ListParams},
};
use podlane_messages::workload::{CONNTRACK_ADVICE, conntrack_reader};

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
    let services = Api::<Service>::namespaced(cluster.client.clone(), "default");
    let api_service =
        services.get_opt("kubernetes").await?.and_then(|service| service.spec?.cluster_ip);
    let proxies =
        aws_nodes.iter().filter_map(|aws_node| proxy_note(aws_node, api_service.as_deref()));
    let blinded = cluster.list(ListParams::default(), conntrack_note).await?;
    Ok(restarts
        .chain(proxies)
        .chain(blinded)
        .chain(has_eni_configs.then(|| eni_configs.to_owned()))
        .collect())
}

fn conntrack_note(daemon_set: DaemonSet) -> Option<String> {
    let name = format!("{}/{}", daemon_set.namespace()?, daemon_set.name_any());
    let tool = conntrack_reader(&daemon_set.spec?.template.spec?)?;
    Some(format!("the DaemonSet {name} ({tool}) {CONNTRACK_ADVICE}"))
}

/// The agent sends its token to no proxy. `api_service` is the ClusterIP that aws-node calls by default.
fn proxy_note(aws_node: &AwsNode, api_service: Option<&str>) -> Option<String> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()];
        spellings
            .iter()
            .find_map(|it| aws_node.variables.get(it).filter(|it| !it.is_empty()))
            .map(String::as_str)
    };
    let in_url = |address: &str| {
        if address.contains(':') { format!("[{address}]") } else { address.to_owned() }
    };
    let server =
        variable("CLUSTER_ENDPOINT").map(str::to_owned).or_else(|| api_service.map(in_url))?;
    let server = format!("https://{}", server.trim_start_matches("https://"));
    let matcher = Matcher::builder()
        .https(variable("HTTPS_PROXY")?)
        .no(variable("NO_PROXY").unwrap_or_default());
    matcher.build().intercept(&server.parse().ok()?).map(|_| format!(
        "{} reaches the API server {server} through its HTTPS_PROXY, since NO_PROXY does not cover it. podlane always connects \
         directly; make sure that the nodes can",
        aws_node.title()
    ))
}
