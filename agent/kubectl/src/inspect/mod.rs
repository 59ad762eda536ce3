//! The commands that ask the nodes' agents a question, and put the answers together.

mod connectivity;
mod directory;
mod doctor;
mod drops;
mod encryption;
mod explain;
mod flows;
mod map;
mod observe;
mod policies;
mod scope;
mod session;
mod status;
mod suggest;
mod support_bundle;
mod top;
mod traffic;

pub use connectivity::Connectivity;
pub use doctor::Doctor;
pub use drops::Drops;
pub use explain::Explain;
pub use flows::Flows;
pub use map::Map;
pub use observe::Observe;
pub use policies::Policies;
pub use status::ClusterStatus;
pub use suggest::Suggest;
pub use support_bundle::SupportBundle;
pub use top::Top;
pub use traffic::Traffic;
