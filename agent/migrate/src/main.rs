//! `kubectl podlane`, which kubectl finds on the PATH.

use std::process::ExitCode;

use clap::Parser;
use kubectl_podlane::Migrate;

/// Kubernetes pod networking for AWS: the commands that run on your own machine
#[derive(Parser)]
#[command(bin_name = "kubectl podlane", version)]
enum Command {
    Migrate(Migrate),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Command::Migrate(migrate) = Command::parse();
    match migrate.run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
