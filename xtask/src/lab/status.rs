//! Prints the simulated cloud's state as text.

use std::net::IpAddr;

use podlane_lab::{EniStatus, Status};

pub fn print(status: &Status) {
    for node in &status.nodes {
        println!("{} ({}, {})", node.name, node.instance_type, joined(node.ips()));
        node.enis.iter().for_each(print_eni);
        for pod in status.pods.iter().filter(|pod| pod.node == node.name) {
            println!("  pod {} {}", pod.name, joined(pod.ips.iter().copied()));
        }
    }
    if !status.detached_enis.is_empty() {
        println!("detached");
        status.detached_enis.iter().for_each(print_eni);
    }
    for host in &status.hosts {
        println!("{} ({})", host.name, joined([host.ip].into_iter().chain(host.ipv6)));
    }
    for subnet in &status.subnets {
        println!("subnet {} ({}): {} addresses free", subnet.name, subnet.cidr, subnet.free);
    }
    for (action, count) in &status.ec2_calls {
        println!("{count:>5} {action}");
    }
}

fn print_eni(eni: &EniStatus) {
    let index = eni.device_index.map(|index| format!(" at index {index}")).unwrap_or_default();
    println!(
        "  {}{index}: {} secondary addresses, {} prefixes",
        eni.id,
        eni.addresses.len(),
        eni.prefixes.len() + eni.ipv6_prefixes.len()
    );
}

fn joined(addresses: impl Iterator<Item = IpAddr>) -> String {
    addresses.map(|address| address.to_string()).collect::<Vec<_>>().join(", ")
}
