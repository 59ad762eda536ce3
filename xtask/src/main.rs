//! Builds, tests, packages and demonstrates podlane.

mod architecture;
mod aws_check;
mod bench;
mod build;
mod demo;
mod dist;
mod generate;
mod imports;
mod inspect;
mod krew;
mod lab;
mod libtest;
mod lint;
mod process;
mod release_check;
mod setup;
mod soak;
mod test;
mod upgrade_check;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests, packages and demonstrates podlane")]
enum Task {
    /// Install every tool that is missing; the other tasks install what they need themselves
    Setup,
    /// Build the static binaries, and print their folder
    Build {
        /// Optimise them as `dist` does, which takes several times as long
        #[arg(long)]
        release: bool,
    },
    /// Run the lints and the tests
    Test(test::Args),
    /// Bring up a lab, show podlane at work and clean up
    Demo(demo::Args),
    /// Measure podlane beside netfilter and a bare veth pair
    Bench(bench::Args),
    /// Run the slow checks that only a release needs, with the next three
    ReleaseCheck(release_check::Args),
    /// Kill the agent and churn pods under sustained traffic
    Soak(soak::Args),
    /// Upgrade from the last release, roll back and upgrade again, under traffic
    UpgradeCheck(upgrade_check::Args),
    /// Run the packet tests and a pod's traffic on arm64, in QEMU
    Arm64Check,
    /// Try the main paths on a throwaway cluster that has podlane, and print a report
    AwsCheck(aws_check::Args),
    /// Make the tarball, the image, the packaged chart and the manifest
    Dist(dist::Args),
    /// Print krew's manifest for a release's archives of the kubectl plugin
    Krew(krew::Args),
    /// Rewrite the generated files
    Generate(build::Binaries),
    /// Run a simulated VPC with podlane on its nodes
    Lab(lab::Args),
    /// Run a podlane command on a node of the lab or of a cluster
    Inspect(inspect::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Setup => setup::everything(),
        Task::Build { release } => {
            let profile = if release { build::Profile::Release } else { build::Profile::Quick };
            build::run(profile).map(|folder| println!("{}", folder.display()))
        }
        Task::Test(args) => test::run(&args),
        Task::Demo(args) => demo::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::ReleaseCheck(args) => release_check::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::UpgradeCheck(args) => upgrade_check::run(&args),
        Task::Arm64Check => vm::arm64::run(),
        Task::AwsCheck(args) => aws_check::run(&args),
        Task::Dist(args) => dist::run(&args),
        Task::Krew(args) => krew::run(&args),
        Task::Generate(binaries) => generate::write(&binaries),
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
