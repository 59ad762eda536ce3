//! The podlane node agent and the operator's commands.

pub mod cloud;
pub mod settings;
