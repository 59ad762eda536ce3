//! `kubectl podlane`, which kubectl finds on the PATH.

use std::process::ExitCode;

use clap::Parser;
use kubectl_podlane::{Migrate, inspect};
use podlane_messages::output::Closed;

/// Kubernetes pod networking for AWS: the commands that run on your own machine
#[derive(Parser)]
#[command(bin_name = "kubectl podlane", version)]
enum Command {
    Status(inspect::ClusterStatus),
    Doctor(inspect::Doctor),
    Explain(inspect::Explain),
    Connectivity(inspect::Connectivity),
    Observe(inspect::Observe),
    Top(inspect::Top),
    SupportBundle(inspect::SupportBundle),
    Migrate(Migrate),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Status(command) => command.run().await,
        Command::Doctor(command) => command.run().await,
        Command::Explain(command) => command.run().await,
        Command::Connectivity(command) => command.run().await,
        Command::Observe(command) => command.run().await,
        Command::Top(command) => command.run().await,
        Command::SupportBundle(command) => command.run().await,
        Command::Migrate(command) => command.run().await,
    };
    match outcome {
        Err(error) if !error.is::<Closed>() => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
