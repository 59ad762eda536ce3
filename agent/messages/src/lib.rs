//! What the agent and `kubectl podlane` tell each other, and the printing that both do.
//!
//! The plugin sends a [`question`], and reads the answer's JSON into the types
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
pub mod question;
pub mod record;
pub mod report;
pub mod traffic;
pub mod usage;
pub mod workload;
