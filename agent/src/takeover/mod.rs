//! Taking a node over from aws-node, with its pods running.
//!
//! The agent waits for its [`Turn`], adopts the [`pods`], records their open [`connections`] as the
//! stack's, and then retires aws-node's [`rules`].

pub mod connections;
pub mod pods;
pub mod rules;
mod turn;

use std::path::Path;

pub use turn::Turn;

use crate::{
    cluster::NodeFacts,
    host::{
        install::{AWS_CONFLIST, CONFLIST},
        processes::open_on_node,
    },
};

/// The label, and its value, by which an operator gives a node to podlane.
pub const LABEL: (&str, &str) = ("podlane.io/cni", "podlane");

pub fn is_chosen(node: &NodeFacts) -> bool {
    node.role.labels.get(LABEL.0).is_some_and(|value| value == LABEL.1)
}

/// Whether aws-node has had this node in this boot, or was the last to have it before.
pub fn has_traces() -> bool {
    open_on_node(Path::new(pods::CHECKPOINT)).is_ok()
        || (Path::new(AWS_CONFLIST).exists() && !Path::new(CONFLIST).exists())
}
