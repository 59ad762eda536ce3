//! The podlane node agent and the operator's commands.
//!
//! [`daemon`] owns the node's state. The other modules are its adapters to EC2, Kubernetes, the
//! kernel and its callers.

pub mod api;
pub mod cli;
mod clock;
pub mod cloud;
pub mod cluster;
pub mod daemon;
pub mod datapath;
mod digest;
mod heap;
pub mod host;
pub mod notices;
mod readiness;
pub mod settings;
pub mod takeover;
