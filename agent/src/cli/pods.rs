//! `podlane pods`.

use anyhow::Result;

use super::{
    output::{Output, duration, joined},
    report_or_warn,
};
use crate::{query, report::PodReport};

/// List the pods that hold an address
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let (mut pods, _) = query::pods_and_pool(&report_or_warn())?;
    pods.sort_by(|a, b| a.pod.cmp(&b.pod));
    args.output.list(&pods, ["POD", "ADDRESS", "ENI", "LINK", "HOST PORTS", "AGE"], |pod| {
        let ports = pod.host_ports.iter().map(|port| format!("{port} to {}", port.pod_port));
        [
            pod.pod.clone(),
            joined(pod.all_addresses().filter(|&address| Some(address) != pod.egress_address)),
            eni(pod),
            pod.link.clone(),
            joined(ports),
            duration(pod.age_seconds),
        ]
    })
}

fn eni(pod: &PodReport) -> String {
    let note = match (&pod.branch, pod.network_card) {
        (Some(branch), _) => format!(" ({branch})"),
        (None, Some(card)) => format!(" (card {card})"),
        (None, None) => pod.network.map(|name| format!(" (network {name})")).unwrap_or_default(),
    };
    joined(&pod.eni) + &note
}
