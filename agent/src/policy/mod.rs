//! Network policy: the watches that feed [`podlane_policy`], the maps that it fills, and the wait that
//! keeps a pod from starting before its rules are in force.
//!
//! A node judges both ends of its pods' connections. An ADD returns only once the node has published
//! the pod, and has caught up with the policies and with every pod published before. So of any two
//! pods, the younger one's node knows both, whatever has become of the other's agent.

mod admission;
mod causes;
mod denial_reports;
mod gate;
pub mod identity;
mod local_pods;
mod objects;
mod publisher;
mod remote_pods;
mod resolvers;
mod sync;
mod watches;
mod writer;

pub use causes::Causes;
pub use gate::PolicyGate;
pub use local_pods::Interfaces;
pub use podlane_messages::report::Mode;
pub use publisher::withdraw_identities;
pub use sync::{NodeInputs, PolicyControl, start};
