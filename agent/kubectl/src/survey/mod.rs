//! The commands that ask the nodes' agents a question, and put the answers together.

mod agents;
mod connectivity;
mod directory;
mod doctor;
mod explain;
mod observe;
pub mod record;
mod status;
mod support_bundle;
mod top;

pub use connectivity::{Connectivity, messages as probes};
pub use doctor::Doctor;
pub use explain::{Explain, messages as predictions};
pub use observe::Observe;
pub use status::Status;
pub use support_bundle::{Archive, SupportBundle};
pub use top::{Ranking, Top, Usage};
