//! The commands, one in each file. They parse their arguments and print, and leave the work to the
//! modules below.

mod agent;
mod answer;
mod config;
mod doctor;
mod drops;
mod enis;
mod flows;
mod log;
mod max_pods;
mod observe;
mod pods;
mod policies;
mod selection;
mod services;
mod status;
mod support_bundle;
mod top;
mod trace;
mod traffic;
mod uninstall;
mod watchdog;

use std::{io, mem::ManuallyDrop, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use podlane_messages::output;

use crate::{query, report::Report};

/// Kubernetes pod networking for AWS
///
/// Unless it says otherwise, a command is run on a node, as root:
/// kubectl exec -n kube-system POD -- podlane status
#[derive(Parser)]
#[command(name = "podlane", version, verbatim_doc_comment)]
enum Command {
    Agent(agent::Args),
    Watchdog(watchdog::Args),
    Status(status::Args),
    Pods(pods::Args),
    Enis(enis::Args),
    Flows(flows::Args),
    Services(services::Args),
    Policies(policies::Args),
    Drops(drops::Args),
    Top(top::Args),
    Traffic(traffic::Args),
    Observe(observe::Args),
    Trace(trace::Args),
    Doctor(doctor::Args),
    SupportBundle(support_bundle::Args),
    MaxPods(max_pods::Args),
    Config(config::Args),
    Uninstall(uninstall::Args),
    /// Fail while some node depends on podlane; the chart runs this before `helm uninstall`
    #[command(hide = true)]
    CheckUninstall,
    #[command(hide = true)]
    Answer(answer::Args),
    /// Print a shell's completions
    Completions {
        shell: clap_complete::Shell,
    },
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Agent(args) => agent::run(args).await,
            Self::Watchdog(args) => watchdog::run(&args).await,
            Self::Status(args) => status::run(&args),
            Self::Pods(args) => pods::run(&args),
            Self::Enis(args) => enis::run(&args),
            Self::Flows(args) => flows::run(&args),
            Self::Services(args) => services::run(&args),
            Self::Policies(args) => policies::run(&args),
            Self::Drops(args) => drops::run(&args),
            Self::Top(args) => top::run(&args),
            Self::Observe(args) => observe::run(&args),
            Self::CheckUninstall => crate::uninstall::refuse_while_nodes_are_served().await,
            Self::Answer(args) => answer::run(args).await,
            Self::Traffic(args) => traffic::run(&args),
            Self::Trace(args) => trace::run(&args).await,
            Self::Doctor(args) => doctor::run(&args).await,
            Self::SupportBundle(args) => support_bundle::run(&args).await,
            Self::MaxPods(args) => max_pods::run(args).await,
            Self::Config(args) => config::run(args).await,
            Self::Uninstall(args) => uninstall::run(&args).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "podlane", &mut script);
                output::print(&String::from_utf8(script)?)
            }
        }
    }
}

/// Asks for the agent's report, and tells a person if the agent is missing.
fn report_or_warn() -> Report {
    let report = query::report();
    if let (None, Some(reason)) = (&report.node, &report.reason) {
        eprintln!("warning: {reason}; showing what is stored on the node");
    }
    report
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    let run = || {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        // The threads for policy and Services use it until the process ends, and would panic without it.
        ManuallyDrop::new(runtime).block_on(Box::pin(command.run()))
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has had enough.
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            let _ =
                io::Write::write_all(&mut io::stderr(), format!("error: {error:#}\n").as_bytes());
            ExitCode::FAILURE
        }
    }
}
