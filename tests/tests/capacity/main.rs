//! Pools and pod capacity on real Kubernetes. A cluster is slow to start, so each test has steps.

mod api_server;
mod full_nodes;
mod kube;
mod limits;
mod other_cni;
mod outages;
mod roles;
#[expect(dead_code, reason = "the rest serves labs without Kubernetes")]
#[path = "../address_pool/support.rs"]
mod support;
mod watchdog;
