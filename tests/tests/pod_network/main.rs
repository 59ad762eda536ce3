//! Pod networking without Kubernetes: the CNI plugin, host ports, pods' traffic, and the packages.

mod chain;
mod crowds;
mod host_ports;
mod interfaces;
mod packages;
mod plugin;
mod traffic;

use podlane_tests::Spec;

/// Where the echo servers listen.
const PORT: u16 = 8080;

/// Nodes whose ENIs take three pods each, and whose addresses are soon free again.
fn small_nodes(count: usize) -> Spec {
    Spec::workers(count).instance_type("t3.small").settings("cooldownSeconds: 1")
}
