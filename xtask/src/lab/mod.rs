//! `cargo xtask lab`.

mod status;
mod up;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum};
use podlane_lab::{Allow, CniError, Fault, Lab, PodSpec};

#[derive(clap::Args)]
pub struct Args {
    /// Labs with different names can run at once
    #[arg(long, global = true, default_value = "default")]
    name: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Start a lab, and return when its nodes are ready for pods
    Up(up::Args),
    /// Add or delete a pod, as a container runtime would
    #[command(subcommand)]
    Pod(PodAction),
    /// Make a security group that the lab enforces
    #[command(subcommand)]
    Group(GroupAction),
    /// Run a command in a node, a pod, `internet` or `peer`
    Exec {
        target: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run kubectl against the lab's cluster
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run helm against the lab's cluster
    #[command(disable_help_flag = true)]
    Helm {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Control a node's agent; in a cluster, kubelet starts it again by itself
    Agent { action: AgentAction, node: String },
    /// Make the zone lab.test hold the lab's hosts and the records of a zone file
    Zone { file: PathBuf },
    /// Break something, or change the cloud from outside
    #[command(subcommand)]
    Fault(Fault),
    /// Show what the simulated cloud holds
    Status {
        #[arg(long, short, default_value = "text")]
        output: Output,
    },
    /// Remove the lab and end its processes
    Down,
    /// The process that `up` leaves behind
    #[command(hide = true)]
    Serve,
}

#[derive(Subcommand)]
enum PodAction {
    /// Run the plugin, and print its result
    Add {
        node: String,
        pod: String,
        /// Map a port of the node to the pod, for TCP and UDP unless one is named
        #[arg(long, value_name = "HOST:POD[/tcp|/udp]", value_parser = parse_host_port)]
        host_port: Vec<HostPort>,
    },
    /// Run the plugin, and remove the pod's namespace
    Del { pod: String },
}

#[derive(Subcommand)]
enum GroupAction {
    /// Make a group that admits all egress, and print its id
    Add {
        #[arg(value_name = "NAME")]
        group: String,
        /// A range or a group, and the TCP port that it may connect to
        #[arg(long, value_name = "CIDR:PORT")]
        allow: Vec<Allow>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum AgentAction {
    /// Start it, and wait until it is ready
    Start,
    /// End it with SIGTERM
    Stop,
    /// End it with SIGKILL
    Kill,
    /// Print its log
    Log,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

#[derive(Clone)]
struct HostPort {
    host: u16,
    pod: u16,
    protocols: &'static [&'static str],
}

fn parse_host_port(text: &str) -> Result<HostPort> {
    let (ports, protocols): (_, &[_]) = match text.to_lowercase().split_once('/') {
        None => (text.to_owned(), &["tcp", "udp"]),
        Some((ports, "tcp")) => (ports.into(), &["tcp"]),
        Some((ports, "udp")) => (ports.into(), &["udp"]),
        Some(_) => anyhow::bail!("the protocol is tcp or udp"),
    };
    let (host, pod) = ports.split_once(':').context("write it like 8080:80")?;
    Ok(HostPort { host: host.trim().parse()?, pod: pod.trim().parse()?, protocols })
}

pub fn run(Args { name, action }: Args) -> Result<()> {
    let lab = || Lab::open(&name);
    match action {
        Action::Up(args) => up::run(&name, &args)?,
        Action::Serve => up::serve(&name)?,
        Action::Down => Lab::down(&name)?,
        Action::Pod(PodAction::Add { node, pod, host_port }) => {
            add_pod(&lab()?, &node, &pod, &host_port)?;
        }
        Action::Pod(PodAction::Del { pod }) => lab()?.del_pod(&pod)?,
        Action::Group(GroupAction::Add { group, allow }) => {
            println!(
                "{}",
                lab()?.fault(Fault::AddGroup { name: group, allow })?.unwrap_or_default()
            );
        }
        Action::Exec { target, command } => {
            return Err(lab()?.command(&target, &command[0])?.args(&command[1..]).exec().into());
        }
        Action::Kubectl { args } => {
            return Err(lab()?.cluster()?.client("kubectl")?.args(args).exec().into());
        }
        Action::Helm { args } => {
            return Err(lab()?.cluster()?.client("helm")?.args(args).exec().into());
        }
        Action::Agent { action, node } => control_agent(&lab()?, action, &node)?,
        Action::Zone { file } => lab()?.cluster()?.set_zone(&up::read(&file)?)?,
        Action::Fault(fault) => {
            if let Some(id) = lab()?.fault(fault)? {
                println!("{id}");
            }
        }
        Action::Status { output: Output::Json } => {
            println!("{}", serde_json::to_string_pretty(&lab()?.status()?)?);
        }
        Action::Status { output: Output::Text } => status::print(&lab()?.status()?),
    }
    Ok(())
}

fn control_agent(lab: &Lab, action: AgentAction, node: &str) -> Result<()> {
    let agent = lab.agent(node)?;
    match (action, lab.cluster().ok()) {
        (AgentAction::Start, None) => agent.start()?,
        (AgentAction::Stop, None) => agent.stop()?,
        (AgentAction::Kill, None) => agent.kill()?,
        (AgentAction::Log, None) => print!("{}", agent.log()),
        (AgentAction::Start, Some(cluster)) => cluster.wait_until_ready()?,
        (AgentAction::Stop, Some(cluster)) => cluster.signal_agent(node, "SIGTERM")?,
        (AgentAction::Kill, Some(cluster)) => cluster.signal_agent(node, "SIGKILL")?,
        (AgentAction::Log, Some(cluster)) => print!("{}", cluster.agent_log(node)),
    }
    Ok(())
}

/// Like the plugin, prints either the result or the error as JSON.
fn add_pod(lab: &Lab, node: &str, name: &str, ports: &[HostPort]) -> Result<()> {
    let mut spec = PodSpec::from(name);
    for port in ports {
        for protocol in port.protocols {
            spec = spec.host_port(protocol, port.host, port.pod);
        }
    }
    let pod = lab.add_pod(node, spec).inspect_err(|error| {
        if let Some(error) = error.downcast_ref::<CniError>() {
            println!("{error}");
        }
    })?;
    println!("{:#}", pod.result);
    Ok(())
}
