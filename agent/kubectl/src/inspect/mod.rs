//! The commands that ask the nodes' agents a question, and put the answers together.

mod agents;
mod connectivity;
mod directory;
mod doctor;
mod drops;
mod exec;
mod explain;
mod flows;
mod observe;
mod policies;
mod records;
mod scope;
mod status;
mod suggest;
mod support_bundle;
mod top;
mod vitals;

pub use connectivity::Connectivity;
pub use doctor::Doctor;
pub use drops::Drops;
pub use explain::Explain;
pub use flows::Flows;
pub use observe::Observe;
pub use policies::Policies;
pub use status::ClusterStatus;
pub use suggest::Suggest;
pub use support_bundle::SupportBundle;
pub use top::Top;
