//! Network policy: the watches that feed [`podlane_policy`], the maps that it fills, and the wait that
//! keeps a pod from starting before its rules are in force.

mod audit;
mod causes;
mod gate;
mod local_pods;
mod mode;
mod objects;
mod status;
mod sync;
mod watches;
mod writer;

pub use causes::{Causes, DenialCount};
pub use gate::PolicyGate;
pub use local_pods::Interfaces;
pub use mode::Mode;
pub use status::Status;
pub use sync::{PolicyControl, start};
