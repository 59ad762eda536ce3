//! What the agent and `kubectl podlane` tell each other, and the printing that both do.
//!
//! The plugin runs the agent's commands through `kubectl exec`, and reads their JSON into the types
//! that the agent wrote it from. This crate builds wherever kubectl runs.

pub mod api_object;
pub mod archive;
pub mod checks;
pub mod drops;
pub mod flows;
pub mod handover;
pub mod output;
pub mod policies;
pub mod predictions;
pub mod probes;
pub mod record;
pub mod report;
pub mod usage;
