//! What `migrate` notes on a Node, so that a later run knows where an earlier one has stopped.

/// A node has this annotation from its move until its pods have passed their check. Another run
/// could not make that check, since it does not know how the pods were before.
pub const UNCHECKED: &str = "podlane.io/move-unchecked";

/// As a label, this keeps the agent off a node. As an annotation, it says whether the node was
/// cordoned before, for a run that goes on where another stopped.
pub const GOING_BACK: &str = "podlane.io/going-back";
