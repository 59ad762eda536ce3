//! Taking a node over from aws-node, with its pods running.
//!
//! The agent waits for the [`Handover`], adopts the pods, records their open connections as the
//! stack's, and then removes aws-node's [`rules`].

mod connections;
mod handover;
mod inheritance;
mod placement;
mod pods;
pub mod policy_agent;
pub mod rules;
mod signs;

pub use handover::Handover;
pub use inheritance::{RuleRemoval, adopt_pods, seed_flows};
pub use signs::{has_traces, is_chosen};
