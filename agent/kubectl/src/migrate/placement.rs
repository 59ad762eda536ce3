//! Where aws-node runs and keeps its files, as values for podlane's chart.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use podlane_messages::handover::LABEL;
use serde_json::{Value, json};

use super::aws_node::{AwsNode, OWN_CONFLIST, REQUIRED};

/// aws-node's own plugins, and that whose work podlane does.
const REPLACED: [&str; 4] = ["aws-cni", "egress-cni", "egress-v4-cni", "portmap"];

/// The affinity that puts podlane on the nodes of any of these, or null if that is every node.
pub fn affinity(aws_nodes: &[AwsNode]) -> Value {
    let terms: Vec<_> = aws_nodes.iter().flat_map(terms_of).collect();
    if terms.contains(&NodeSelectorTerm::default()) {
        return Value::Null;
    }
    json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})
}

/// Each term of its affinity, together with its node selector.
fn terms_of(aws_node: &AwsNode) -> Vec<NodeSelectorTerm> {
    let mut terms = aws_node.terms();
    terms.resize_with(terms.len().max(1), NodeSelectorTerm::default);
    let selector =
        aws_node.pod.node_selector.iter().flatten().map(|(key, value)| NodeSelectorRequirement {
            key: key.clone(),
            operator: "In".into(),
            values: Some(vec![value.clone()]),
        });
    for term in &mut terms {
        let all = term.match_expressions.take().into_iter().flatten().chain(selector.clone());
        let own: Vec<_> = all.filter(|requirement| !goes_without_saying(requirement)).collect();
        term.match_expressions = (!own.is_empty()).then_some(own);
    }
    terms
}

/// Whether the chart has the requirement anyway, or it only keeps aws-node off podlane's nodes.
fn goes_without_saying(
    NodeSelectorRequirement { key, operator, values }: &NodeSelectorRequirement,
) -> bool {
    let values: Vec<_> = values.iter().flatten().map(String::as_str).collect();
    match (key.as_str(), operator.as_str()) {
        ("kubernetes.io/os" | "beta.kubernetes.io/os", "In") => values.contains(&"linux"),
        ("kubernetes.io/arch" | "beta.kubernetes.io/arch", "In") => {
            ["amd64", "arm64"].iter().all(|it| values.contains(it))
        }
        ("eks.amazonaws.com/compute-type", "NotIn") => {
            values.iter().all(|it| ["fargate", "hybrid", "auto"].contains(it))
        }
        (key, _) => key == LABEL.0,
    }
}

/// The node's folders for CNI plugins and for their configuration, where they are not the usual ones.
pub fn folders(aws_node: &AwsNode) -> [Option<&str>; 2] {
    [("HOST_CNI_BIN_PATH", "/opt/cni/bin"), ("HOST_CNI_CONFDIR_PATH", "/etc/cni/net.d")].map(
        |(variable, usual)| {
            let inside = aws_node
                .variables
                .get(variable)
                .cloned()
                .unwrap_or_else(|| format!("/host{usual}"));
            let on_node = aws_node.volume_at(&inside)?.0.host_path.as_ref()?.path.as_str();
            (Path::new(on_node) != Path::new(usual)).then_some(on_node)
        },
    )
}

/// The plugins that its own conflist adds.
pub fn chain(aws_node: &AwsNode) -> Result<Vec<Value>> {
    let Some(text) = &aws_node.conflist else { return Ok(Vec::new()) };
    let conflist: Value =
        serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
            .with_context(|| format!("the conflist of {} is not JSON", aws_node.title()))?;
    let plugins = conflist["plugins"].as_array().into_iter().flatten();
    Ok(plugins
        .filter(|plugin| REPLACED.iter().all(|kind| plugin["type"] != *kind))
        .cloned()
        .collect())
}

/// What the values do not carry of all this.
pub fn omissions(first: &AwsNode, aws_node: &AwsNode) -> Vec<String> {
    let title = aws_node.title();
    let tolerations = aws_node.pod.tolerations.iter().flatten();
    let tolerates_all = tolerations.clone().any(|it| it.key.is_none() && it.effect.is_none());
    let notes = [
        (
            aws_node.volume_at(OWN_CONFLIST).is_some() && aws_node.conflist.is_none(),
            format!(
                "{title} has a conflist of its own that is in no ConfigMap. Put its further plugins into settings.cni.chain"
            ),
        ),
        (
            folders(first) != folders(aws_node) || first.conflist != aws_node.conflist,
            format!("{title} has other CNI folders or another conflist than {}", first.title()),
        ),
        (
            !tolerates_all && tolerations.count() > 0,
            format!(
                "{title} does not tolerate every taint, and podlane does. If that keeps it off some nodes, add them to affinity"
            ),
        ),
    ];
    notes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, note)| format!("not carried over: {note}"))
        .collect()
}
