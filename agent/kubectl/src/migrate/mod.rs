//! `migrate`: moves nodes from aws-node to podlane, and back.

mod aws_node;
mod back;
mod forward;
mod losses;
mod marks;
mod node_ports;
mod placement;
mod pods;
mod policy;
mod values;

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    time::Duration,
};

use anyhow::{Result, ensure};

use self::{aws_node::AwsNode, forward::Choice, policy::PolicyUse};
use crate::cluster::{Access, Cluster};

/// Move nodes from aws-node to podlane, or one back; run it where kubectl works
///
/// With no node named, it changes nothing and prints the chart values that match aws-node's
/// settings. Otherwise it keeps aws-node off nodes labelled podlane.io/cni=podlane, and labels nodes
/// whose waiting agent has passed its checks, a batch at a time. It waits for each takeover, checks
/// that the node's pods still answer, and stops at the first failure. It can be repeated.
#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Migrate {
    /// The nodes to move
    #[arg(value_name = "NODE", conflicts_with_all = ["selector", "all"])]
    nodes: Vec<String>,
    /// Move the nodes that match this label selector
    #[arg(short = 'l', long, conflicts_with = "all")]
    selector: Option<String>,
    /// Move every node that has a podlane agent
    #[arg(long)]
    all: bool,
    /// Drain this node and give it back to aws-node
    #[arg(long, value_name = "NODE", conflicts_with_all = ["nodes", "selector", "all"])]
    back: Option<String>,
    /// With --back, also evict pods that no controller replaces, or that have an emptyDir
    #[arg(long, requires = "back")]
    force: bool,
    /// Make every check and say what would be done, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// How many nodes move at a time
    #[arg(long, value_name = "NODES", default_value = "1")]
    batch_size: NonZeroUsize,
    /// How long to wait for each step on a node
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    /// The least time between a takeover and the check of its pods
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    settle: u32,
    /// Label all the nodes at once, and check nothing afterwards
    #[arg(long, conflicts_with = "back")]
    no_wait: bool,
    /// Print values that turn network policy off, and move nodes whatever their policy.mode is
    #[arg(long)]
    without_network_policy: bool,
    /// Print values that leave security groups for pods off; pods that have some then cannot start
    #[arg(long)]
    without_pod_security_groups: bool,
    #[command(flatten)]
    access: Access,
}

impl Migrate {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.connect().await?;
        let mut aws_nodes = AwsNode::find(&cluster).await?;
        ensure!(
            !aws_nodes.is_empty(),
            "no DaemonSet runs aws-node, so there is nothing to move from or back to"
        );
        if let Some(node) = &self.back {
            return back::give_back(&cluster, node, self.force).await;
        }
        for aws_node in aws_nodes.iter_mut().filter(|_| self.without_pod_security_groups) {
            aws_node.variables.remove("ENABLE_POD_ENI");
        }
        let (policy, policy_notes) =
            PolicyUse::inspect(&cluster, &aws_nodes, self.without_network_policy).await?;
        let values::Translation { yaml, mut notes } =
            values::translate(&aws_nodes, policy.matching_mode())?;
        notes.extend(policy_notes);
        let objections: Vec<_> = aws_nodes.iter().filter_map(AwsNode::addon_objection).collect();
        match io::stdout().write_all(yaml.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
        for note in notes.into_iter().chain(losses::warnings(&cluster, &aws_nodes).await?) {
            eprintln!("note: {}", note.replace(char::is_control, " "));
        }
        let choice = match &self.selector {
            Some(selector) => Choice::Selector(selector),
            None if self.all => Choice::All,
            None if !self.nodes.is_empty() => Choice::Named(&self.nodes),
            None => {
                for objection in &objections {
                    eprintln!("note: {objection}");
                }
                eprintln!(
                    "Nothing was changed. Install podlane with these values, then name the nodes to move."
                );
                return Ok(());
            }
        };
        ensure!(objections.is_empty(), "nothing was changed. {}", objections.join("\n"));
        let pace = forward::Pace {
            batch_size: self.batch_size,
            settle: (!self.no_wait).then(|| Duration::from_secs(self.settle.into())),
        };
        forward::move_nodes(&cluster, &aws_nodes, choice, pace, policy).await
    }

    async fn connect(&self) -> Result<Cluster> {
        Ok(Cluster {
            client: self.access.connect().await?,
            is_dry_run: self.dry_run,
            patience: Duration::from_secs(self.timeout.into()),
        })
    }
}
