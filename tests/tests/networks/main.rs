//! Networks by namespace, the options of ENIs, and Nitro's encryption.

#![allow(clippy::wildcard_imports, reason = "the tests share a vocabulary")]

mod cluster;
mod enis;
mod scheduling;

use podlane_tests::*;
use serde_json::{Value, json};

/// A network for the namespace of the same name, in the subnet of that name.
fn network(name: &str) -> Value {
    json!({"name": name, "namespaces": {"names": [name]}, "subnets": [subnet_id(name)]})
}

/// Gives each network a subnet whose routes lead to a NAT gateway of its own.
fn with_subnets(spec: Spec, names: &[&str]) -> Spec {
    (64..).zip(names).fold(spec, |spec, (number, name)| {
        let public = format!("{name}-nat");
        spec.subnet(SubnetSpec::new(&public, &format!("10.0.{}.0/24", number + 32))).subnet(
            SubnetSpec::new(name, &format!("10.0.{number}.0/24"))
                .tag("for", name)
                .nat_gateway_in(&public),
        )
    })
}

fn eni_of(lab: &TestLab, pod: &Pod) -> Result<EniStatus> {
    let node = lab.node(&pod.node)?;
    let enis: Option<Vec<_>> = pod.ips.iter().map(|&address| node.eni_of(address)).collect();
    let enis = enis.with_context(|| format!("{} lacks one of {:?}", pod.node, pod.ips))?;
    ensure!(enis.iter().all(|eni| eni.id == enis[0].id), "{:?} are on different ENIs", pod.ips);
    Ok(enis[0].clone())
}
