//! `cargo xtask inspect`: podlane's own commands, run on a node.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use podlane_lab::{Lab, Run, tools};

#[derive(clap::Args)]
pub struct Args {
    /// The lab
    #[arg(long, default_value = "default")]
    name: String,
    /// Use the cluster of this kubectl context instead of a lab
    #[arg(long, conflicts_with = "name")]
    context: Option<String>,
    /// The node [default: the first]
    #[arg(long)]
    node: Option<String>,
    /// Run the command of `kubectl podlane`, which looks at every node
    #[arg(long, conflicts_with = "node")]
    cluster: bool,
    /// What to pass to podlane, such as `status --output json`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    if args.cluster {
        let mut kubectl = match &args.context {
            Some(_) => Command::new(tools::find("kubectl")?),
            None => Lab::open(&args.name)?.cluster()?.client("kubectl")?,
        };
        let context = args.context.iter().map(|context| format!("--context={context}"));
        return Err(kubectl.arg("podlane").args(&args.command).args(context).exec().into());
    }
    let mut podlane = if let Some(context) = &args.context {
        let kubectl = || {
            let mut kubectl = Command::new(tools::find("kubectl")?);
            kubectl.arg(format!("--context={context}"));
            Ok(kubectl)
        };
        in_cluster(kubectl, args.node.as_deref())?
    } else {
        let lab = Lab::open(&args.name).context("to inspect a real cluster, pass --context")?;
        let first = lab.spec()?.nodes.first().map(|node| node.name.clone());
        let node = args.node.clone().or(first).context("the lab has no nodes")?;
        match lab.cluster() {
            Ok(cluster) => in_cluster(|| cluster.client("kubectl"), Some(&node))?,
            Err(_) => lab.command(&node, "podlane")?,
        }
    };
    Err(podlane.args(&args.command).exec().into())
}

/// A command that runs podlane in the agent's pod.
fn in_cluster(kubectl: impl Fn() -> Result<Command>, node: Option<&str>) -> Result<Command> {
    let pods = kubectl()?
        .args([
            "get",
            "pods",
            "--namespace=kube-system",
            "--selector=app.kubernetes.io/name=podlane",
            "--output=name",
        ])
        .args(node.map(|node| format!("--field-selector=spec.nodeName={node}")))
        .run()?;
    let pod = pods
        .lines()
        .next()
        .with_context(|| format!("{} has no podlane pod", node.unwrap_or("the cluster")))?;
    let mut exec = kubectl()?;
    exec.args(["exec", "--namespace=kube-system", pod, "--", "podlane"]);
    Ok(exec)
}
