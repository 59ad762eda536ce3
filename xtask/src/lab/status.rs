//! Prints the simulated cloud's state as text.

use podlane_lab::{EniStatus, Status};

pub fn print(status: &Status) {
    for node in &status.nodes {
        println!("{} ({}, {})", node.name, node.instance_type, node.primary_ip);
        node.enis.iter().for_each(print_eni);
        for pod in status.pods.iter().filter(|pod| pod.node == node.name) {
            println!("  pod {} {}", pod.name, pod.ip);
        }
    }
    if !status.detached_enis.is_empty() {
        println!("detached");
        status.detached_enis.iter().for_each(print_eni);
    }
    for host in &status.hosts {
        println!("{} ({})", host.name, host.ip);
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
        eni.prefixes.len()
    );
}
