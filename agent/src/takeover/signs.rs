//! The signs that a node is, or has been, aws-node's, and that it is to be podlane's.

use std::path::Path;

use podlane_messages::handover::LABEL;

use super::pods;
use crate::{
    cluster::NodeFacts,
    host::{
        install::{AWS_CONFLIST, CONFLIST},
        processes::open_on_node,
    },
};

pub fn is_chosen(node: &NodeFacts) -> bool {
    node.role.labels.get(LABEL.0).is_some_and(|value| value == LABEL.1)
}

/// Whether aws-node has had this node in this boot, or was the last to have it before.
pub fn has_traces() -> bool {
    open_on_node(Path::new(pods::CHECKPOINT)).is_ok()
        || (Path::new(AWS_CONFLIST).exists() && !Path::new(CONFLIST).exists())
}
