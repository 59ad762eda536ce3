//! The node's firewall rules as plain data, and what they mean for the fast path and for SNAT.

mod exemptions;
mod fast_path;
pub mod known;
pub mod kube_proxy;
pub mod ruleset;
mod traversal;
pub mod xtables;

pub use exemptions::{Exemptions, Iptables, NatChain, NatHook};
pub use fast_path::FastTraffic;
pub use ruleset::{Chain, Ruleset};
pub use traversal::reachable;
