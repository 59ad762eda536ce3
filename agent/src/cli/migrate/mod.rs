//! `podlane migrate`: moves nodes from aws-node to podlane.

mod daemon_set;
mod values;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Pod, Service},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, Config,
    api::{Patch, PatchParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::PartialObjectMeta,
};
use serde_json::json;

use self::daemon_set::AwsNode;
use super::output::{self, joined};
use crate::{
    cluster::{NodeFacts, PodFacts, TAKEOVER_READY, watch::list},
    takeover::{LABEL, is_chosen},
};

/// Move nodes from aws-node to podlane; run it where kubectl works
///
/// With no node named, it changes nothing and prints the chart values that match aws-node's
/// settings. Otherwise it keeps aws-node off nodes labelled podlane.io/cni=podlane, and labels those
/// whose waiting agent has passed its checks. It deletes nothing, and can be repeated.
#[derive(clap::Args)]
pub struct Args {
    /// The nodes to move
    #[arg(value_name = "NODE", conflicts_with_all = ["selector", "all"])]
    nodes: Vec<String>,
    /// Move the nodes that match this label selector
    #[arg(short = 'l', long, conflicts_with = "all")]
    selector: Option<String>,
    /// Move every node that has a podlane agent
    #[arg(long)]
    all: bool,
    /// Go on although NetworkPolicy is in use, which podlane does not enforce
    #[arg(long)]
    without_network_policy: bool,
    /// Go on although pods can have security groups of their own; under podlane they cannot start
    #[arg(long)]
    without_pod_security_groups: bool,
    /// The kubeconfig [default: as for kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long)]
    context: Option<String>,
}

pub async fn run(args: &Args) -> Result<()> {
    let kubeconfig = args.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
    let options =
        KubeConfigOptions { context: args.context.clone(), ..KubeConfigOptions::default() };
    let client = Client::try_from(Config::from_custom_kubeconfig(kubeconfig?, &options).await?)?;

    let mut found =
        list(Api::all(client.clone()), "", AwsNode::of).await.context("cannot list DaemonSets")?;
    ensure!(!found.is_empty(), "no DaemonSet runs aws-node, so there is nothing to move from");
    for aws_node in &mut found {
        aws_node.read_variables(&client).await?;
        refuse_losses(args, &client, aws_node).await?;
        let title = format!("# Chart values that match the DaemonSet {}", aws_node.title());
        output::print(&format!("{title}\n{}", values::render(&aws_node.variables)?))?;
    }
    if args.nodes.is_empty() && args.selector.is_none() && !args.all {
        eprintln!(
            "Nothing was changed. Install podlane with these values, then name the nodes to move."
        );
        return Ok(());
    }
    let nodes = chosen(args, &client).await?;
    let (key, value) = LABEL;
    for aws_node in &found {
        if aws_node.keep_off(&client, key, value).await? {
            eprintln!("{} now stays off nodes labelled {key}={value}", aws_node.title());
        }
    }
    let label = Patch::Merge(json!({"metadata": {"labels": {key: value}}}));
    for node in nodes {
        Api::<Node>::all(client.clone()).patch(&node.name, &PatchParams::default(), &label).await?;
        eprintln!("{} is podlane's", node.name);
    }
    Ok(())
}

async fn refuse_losses(args: &Args, client: &Client, aws_node: &AwsNode) -> Result<()> {
    let api_service =
        Api::<Service>::namespaced(client.clone(), "default").get("kubernetes").await?;
    let is_ipv6 =
        api_service.spec.and_then(|spec| spec.cluster_ip).is_some_and(|ip| ip.contains(':'));
    ensure!(
        !is_ipv6 && !aws_node.is_on("ENABLE_IPv6"),
        "this cluster uses IPv6, which podlane does not support"
    );

    if !args.without_network_policy {
        let policies =
            list(Api::<PartialObjectMeta<NetworkPolicy>>::all(client.clone()), "", |_| Some(()))
                .await?
                .len();
        ensure!(
            policies == 0 && !aws_node.enforces_policy,
            "NetworkPolicy is in use ({policies} objects), and podlane does not enforce it; pass \
             --without-network-policy to give it up, or if another tool enforces it with iptables"
        );
    }
    if !args.without_pod_security_groups {
        let users = list(Api::all(client.clone()), "", |pod| {
            PodFacts::of(pod).filter(|(_, facts)| facts.wants_own_eni)
        })
        .await?;
        ensure!(
            users.is_empty() && !aws_node.is_on("ENABLE_POD_ENI"),
            "pods can have security groups of their own (now: {}), which podlane does not support; \
             pass --without-pod-security-groups, and keep such pods on aws-node's nodes",
            joined(users.iter().take(10).map(|(name, _)| name))
        );
    }
    Ok(())
}

fn node_if_ready(pod: Pod) -> Option<String> {
    let mut conditions = pod.status?.conditions?.into_iter();
    conditions.find(|condition| condition.type_ == "Ready" && condition.status == "True")?;
    pod.spec?.node_name
}

/// The nodes to label. Either all are fit to move, or none is touched.
async fn chosen(args: &Args, client: &Client) -> Result<Vec<NodeFacts>> {
    let mut nodes =
        list(Api::all(client.clone()), args.selector.as_deref().unwrap_or_default(), NodeFacts::of)
            .await?;
    if args.all {
        nodes.retain(|node| is_chosen(node) || node.condition(TAKEOVER_READY).is_some());
    } else if !args.nodes.is_empty() {
        let missing = args.nodes.iter().find(|name| nodes.iter().all(|node| node.name != **name));
        missing.map_or(Ok(()), |name| bail!("there is no node {name:?}"))?;
        nodes.retain(|node| args.nodes.contains(&node.name));
    }
    ensure!(!nodes.is_empty(), "no node matches, or none has a waiting podlane agent");
    let agents =
        list(Api::all(client.clone()), "app.kubernetes.io/name=podlane", node_if_ready).await?;
    let unfit = nodes.iter().filter(|node| !is_chosen(node)).filter_map(|node| {
        // The condition outlives the agent that set it.
        match node.condition(TAKEOVER_READY).filter(|_| agents.contains(&node.name)) {
            Some(condition) if condition.holds => None,
            Some(condition) => Some(format!("{}: {}", node.name, condition.message)),
            None => Some(format!("{}: no podlane agent is waiting there", node.name)),
        }
    });
    let unfit: Vec<_> = unfit.collect();
    ensure!(
        unfit.is_empty(),
        "nothing was changed, because some nodes cannot move\n{}",
        unfit.join("\n")
    );
    Ok(nodes)
}
