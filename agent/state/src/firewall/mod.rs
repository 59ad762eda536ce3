//! The node's firewall rules as plain data, and whether the fast path may skip them.

pub mod known;
pub mod ruleset;

pub use ruleset::{Chain, FastTraffic, Ruleset};
