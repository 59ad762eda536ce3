//! `kubectl podlane`, which kubectl finds on the PATH.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use kubectl_podlane::{Migrate, completion, explain, inspect};
use podlane_messages::output::{self, Closed};

/// Kubernetes pod networking for AWS: the commands that run on your own machine
#[derive(Parser)]
#[command(bin_name = "kubectl podlane", version)]
enum Command {
    Status(inspect::ClusterStatus),
    Doctor(inspect::Doctor),
    Explain(inspect::Explain),
    Connectivity(inspect::Connectivity),
    Observe(inspect::Observe),
    Flows(inspect::Flows),
    Policies(inspect::Policies),
    Drops(inspect::Drops),
    Suggest(inspect::Suggest),
    Top(inspect::Top),
    Traffic(inspect::Traffic),
    Map(inspect::Map),
    SupportBundle(inspect::SupportBundle),
    Migrate(Migrate),
    /// Print the script by which kubectl completes these commands
    Completion,
    #[command(hide = true)]
    Complete {
        words: Vec<String>,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Status(command) => command.run().await,
        Command::Doctor(command) => command.run().await,
        Command::Explain(command) => command.run().await,
        Command::Connectivity(command) => command.run().await,
        Command::Observe(command) => command.run().await,
        Command::Flows(command) => command.run().await,
        Command::Policies(command) => command.run().await,
        Command::Drops(command) => command.run().await,
        Command::Suggest(command) => command.run().await,
        Command::Top(command) => command.run().await,
        Command::Traffic(command) => command.run().await,
        Command::Map(command) => command.run().await,
        Command::SupportBundle(command) => command.run().await,
        Command::Migrate(command) => command.run().await,
        Command::Completion => output::print(completion::SCRIPT),
        Command::Complete { words } => {
            output::print(&completion::candidates(Command::command(), &words))
        }
    };
    match outcome {
        Err(error) if !error.is::<Closed>() => {
            eprintln!("error: {}", output::plain(&explain(&error)));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
