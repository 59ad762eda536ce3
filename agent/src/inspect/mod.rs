//! Reads the node's tables for the operator's commands, and answers the questions of `kubectl podlane`.

mod answer;
pub mod drops;
pub mod flows;
pub mod policies;
pub mod streams;
pub mod support_bundle;
pub mod top;
pub mod trace;

pub use answer::answer;
