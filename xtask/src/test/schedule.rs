//! Which tests start a Kubernetes cluster, and in which order the tests start.
//!
//! A test is named here by the beginning of `SUITE::TEST`. One that no entry matches is taken to be
//! short and to need no cluster.

/// The tests that start a cluster, with the longest first.
const CLUSTER_TESTS: &[&str] = &[
    "policy::faults::",
    "policy::the_tables",
    "policy::",
    "services::without_kube_proxy",
    "services::beside_kube_proxy",
    "pod_enis::a_",
    "networks::cluster::",
    "networks::scheduling::",
    "services::in_",
    "guides::cluster::",
    "operations::migration::",
    "operations::whole_cluster::",
    "traffic::cluster::",
    "operations::takeover::",
    "runtimes::",
    "alerts::prometheus::a_killed",
    "capacity::",
    "pod_enis::crashes::",
    "pod_enis::chart::",
    "operations::policy_agent::",
    "operations::aws_check::",
    "operations::services::",
    "permissions::the_policies_confine",
    "compatibility::cluster::",
    "services::",
];

/// The long ones among the other tests, with the longest first.
const LONG_TESTS: &[&str] = &[
    "release::",
    "packets::",
    "packets_ipv6::",
    "datapath::differential::",
    "host::differential::",
    "networks::",
    "traffic::",
    "host::",
    "datapath::",
    "address_pool::",
];

/// The suites whose tests share one loaded copy of the eBPF programs, and so one process.
pub const SINGLE_PROCESS_SUITES: [&str; 2] = ["packets", "packets_ipv6"];

pub fn needs_cluster(name: &str) -> bool {
    CLUSTER_TESTS.iter().any(|start| name.starts_with(start))
}

/// A test of a lower rank starts earlier.
pub fn rank(name: &str) -> usize {
    let mut entries = CLUSTER_TESTS.iter().chain(LONG_TESTS);
    entries.position(|start| name.starts_with(start)).unwrap_or(usize::MAX)
}
