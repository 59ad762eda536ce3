//! What the plugin and the agent have in common: CNI's errors, the socket protocol, and the few
//! link operations that must work without the agent.

pub mod client;
pub mod link;

pub use podlane_cni_types::{error, protocol};

/// The versions of the CNI specification that the plugin speaks, oldest first.
pub const CNI_VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
