//! The kernel's links, routes and rules, as plain data.

mod routes;
mod rules;
mod snapshot;
mod veth;

pub use routes::{LOCAL, MAIN, OWN_TABLES, PATHS, PODS, Route, SUBNETS, everywhere};
pub use rules::{OWN_PRIORITIES, OwnRule, Rule};
pub use snapshot::{Framing, Link, Snapshot};
pub use veth::{gateway, host_mac, is_our_veth, pod_mac};
