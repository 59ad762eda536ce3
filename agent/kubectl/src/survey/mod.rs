//! The commands that ask every node's agent a question, and put the answers together.

mod agents;
mod doctor;
mod status;
mod support_bundle;
mod top;

pub use doctor::Doctor;
pub use status::Status;
pub use support_bundle::{Archive, SupportBundle};
pub use top::{Ranking, Top, Usage};
