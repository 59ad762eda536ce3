//! `cargo xtask aws-check`: tries podlane's main paths on a real cluster, through kubectl alone.

mod checks;
mod features;
mod site;

use std::time::Instant;

use anyhow::{Result, ensure};

use self::site::Site;

#[derive(clap::Args)]
pub struct Args {
    /// The kubectl context of a throwaway cluster with podlane on two nodes or more. One agent is restarted
    #[arg(long)]
    context: String,
    /// An image that has busybox
    #[arg(long, default_value = "busybox:stable")]
    image: String,
    /// A TCP server outside the VPC, for the check of SNAT
    #[arg(long, value_name = "HOST:PORT", default_value = "example.com:80")]
    outside: String,
    /// A group that admits the VPC on port 8080, for a cluster with security groups for pods
    #[arg(long, value_name = "ID")]
    security_group: Option<String>,
}

/// Prints the report as Markdown. A check that fails does not stop the others.
pub fn run(args: &Args) -> Result<()> {
    let site = Site::set_up(args)?;
    let status = site.podlane_json(&site.nodes[0], "status")?;
    let (on, off): (Vec<_>, Vec<_>) =
        features::ALL.iter().partition(|(_, is_on, _)| is_on(&status));
    let all = [
        checks::ALWAYS.into(),
        on.iter().map(|&&(name, _, check)| (name, check)).collect::<Vec<_>>(),
    ]
    .concat();
    println!("# podlane on a real cluster\n\n| Check | Result | Seconds |\n|---|---|---|");
    let mut failures = Vec::new();
    for &(name, check) in &all {
        let start = Instant::now();
        let outcome = check(&site);
        println!(
            "| {name} | {} | {} |",
            if outcome.is_ok() { "passed" } else { "FAILED" },
            start.elapsed().as_secs()
        );
        failures.extend(outcome.err().map(|error| (name.to_owned(), format!("{error:#}"))));
    }
    for (name, ..) in off {
        println!("| {name} | not in use | |");
    }
    let count = failures.len();
    for (title, text) in failures.into_iter().chain(site.evidence()) {
        // Indented, no text can end its block.
        println!("\n## {title}\n\n    {}", text.trim_end().replace('\n', "\n    "));
    }
    eprintln!(
        "The report has the nodes' names, their addresses and their ENIs' ids. Read it before you share it."
    );
    ensure!(count == 0, "{count} of {} checks failed", all.len());
    Ok(())
}
