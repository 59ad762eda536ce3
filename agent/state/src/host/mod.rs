//! The kernel's links, routes and rules, as plain data.

mod routes;
mod rules;
mod snapshot;
mod source_rules;
mod veth;

pub use routes::{LOCAL, MAIN, PATHS, PODS, Route, SUBNETS, UPLINK_TABLES, everywhere};
pub use rules::{OWN_PRIORITIES, OwnRule, Rule};
pub use snapshot::{Framing, Link, Snapshot};
pub use source_rules::SourceRule;
pub use veth::{gateway, host_mac, is_our_veth, pod_mac};
