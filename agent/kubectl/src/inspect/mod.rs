//! The commands that ask the nodes' agents a question, and put the answers together.

mod agents;
mod connectivity;
mod directory;
mod doctor;
mod exec;
mod explain;
mod observe;
mod status;
mod support_bundle;
mod top;
mod vitals;

pub use connectivity::Connectivity;
pub use doctor::Doctor;
pub use explain::Explain;
pub use observe::Observe;
pub use status::ClusterStatus;
pub use support_bundle::SupportBundle;
pub use top::Top;
