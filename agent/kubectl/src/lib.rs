//! The commands of `kubectl podlane`.
//!
//! They speak only to the API server, and build wherever kubectl runs. The agent's binary
//! prints in the same way.

mod cluster;
mod migrate;
pub mod output;
pub mod survey;

pub use cluster::{LABEL, SERVING, TAKEOVER_READY};
pub use migrate::{Migrate, aws_node_container, policy_clause};
