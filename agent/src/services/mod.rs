//! Services. In every mode the programs learn which addresses a proxy may rewrite. In `hybrid` mode
//! they also get the backends of plain `ClusterIPs`, and in `ebpf` mode those of every frontend.

mod backends;
mod catalog;
mod health;
mod kube_proxy;
mod leftovers;
mod names;
mod proxied;
mod role;
mod service;
mod slice;
mod snapshot;
mod sync;
mod watches;

pub use kube_proxy::{Config as KubeProxyConfig, PodNetwork};
pub use names::{ServiceName, ServiceNames};
pub use slice::Slice;
pub use snapshot::Snapshot;
pub use sync::{Inputs, start};
