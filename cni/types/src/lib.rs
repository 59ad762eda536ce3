//! CNI's errors and the protocol of the agent's socket, as plain types that build on any system.

pub mod error;
pub mod protocol;
