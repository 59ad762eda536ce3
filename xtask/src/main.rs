//! Builds, tests, packages and demonstrates podlane.

mod build;
mod inspect;
mod lab;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests, packages and demonstrates podlane")]
enum Task {
    /// Run a simulated VPC with podlane on its nodes
    Lab(lab::Args),
    /// Run a podlane command on a node of the lab or of a cluster
    Inspect(inspect::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Lab(args) => lab::run(args),
        Task::Inspect(args) => inspect::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
