//! Decides network policy for the pods of one node. It does no I/O and reads no clock.
//!
//! [`Policy::read`] turns each kind of policy into one form. [`Facts`] holds the policies, the pods
//! and the namespaces. The [`Compiler`] finds the rules of each local pod, sorts addresses into the
//! classes that those rules can tell apart, and says how the programs' maps must change.

mod cause;
mod classes;
mod cluster_policy;
mod compiler;
mod facts;
mod labels;
mod listing;
mod network_policy;
mod plan;
mod policy;
mod program;
mod read;
mod rule_set;
mod verdicts;

pub use cause::Cause;
pub use compiler::{Compiler, Update};
pub use facts::{Facts, LocalPod, Name, NamedPort, Node, Pod, Reach, RemotePod};
pub use labels::Labels;
pub use listing::{ListedRule, Listing};
pub use plan::{Needs, PodScope};
pub use policy::{Action, Direction, Identity, Kind, Policy, Tier};
pub use program::{Edit, MAX_ENTRIES};
pub use read::{MAX_ITEMS, protocol_number};
