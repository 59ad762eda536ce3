//! The limit on the agent's memory, against which the kernel also counts the maps.

use std::fs;

/// kubelet keeps the container's limit here, through the downward API. For a container that has
/// none, it writes what the node has for pods.
const LIMIT_FILE: &str = "/etc/podlane/memory-limit";

/// The limit in bytes, if it is known.
pub fn limit() -> Option<u64> {
    fs::read_to_string(LIMIT_FILE).ok()?.trim().parse().ok()
}
