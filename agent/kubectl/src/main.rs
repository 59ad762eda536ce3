//! `kubectl podlane`, which kubectl finds on the PATH.

use std::process::ExitCode;

use clap::Parser;
use kubectl_podlane::{Migrate, output::Closed, survey};

/// Kubernetes pod networking for AWS: the commands that run on your own machine
#[derive(Parser)]
#[command(bin_name = "kubectl podlane", version)]
enum Command {
    Status(survey::Status),
    Doctor(survey::Doctor),
    Explain(survey::Explain),
    Connectivity(survey::Connectivity),
    Observe(survey::Observe),
    Top(survey::Top),
    SupportBundle(survey::SupportBundle),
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
