//! Decides network policy for the pods of one node. It does no I/O and reads no clock.
//!
//! [`Policy::read`] turns each kind of policy into one form. [`Facts`] holds the policies, the pods
//! and the namespaces. The [`Compiler`] finds the rules of each local pod, sorts addresses into the
//! classes that those rules can tell apart, and says how the programs' maps must change.
//! It does the same for the rules of other nodes' pods, as far as this node can judge by them, and once
//! more with the policies that are only audited.
//! Each namespace has a budget, and one that exceeds it is refused before it can harm another.

mod addresses;
mod admission;
mod any_kind;
mod budget;
mod cause;
mod classes;
mod cluster_policy;
mod compiler;
mod domain;
mod facts;
mod labels;
mod listing;
mod local_rules;
mod name_rules;
mod needs;
mod network_policy;
mod objects;
mod own_node;
mod plan;
mod pods;
mod policy;
mod pool;
mod program;
mod ranges;
mod read;
mod remote;
mod resolvers;
mod rule_set;
mod selector;
mod store;
mod tables;
mod verdicts;

pub use addresses::{parse_address, parse_range};
pub use any_kind::MODE_ANNOTATION;
pub use budget::{MAX_ITEMS, MAX_NAMESPACE_ITEMS, NAMESPACE_BUDGET, NODE_BUDGET, Usage};
pub use cause::Cause;
pub use compiler::{Compiler, Update};
pub use domain::DomainName;
pub use facts::{Facts, Reach};
pub use labels::Labels;
pub use listing::{ListedRefusal, ListedRule, Listing};
pub use needs::{Needs, PodScope};
pub use objects::{LocalPod, Name, NamedPort, Pod, RemotePod, SelectableNode};
pub use own_node::DeniedPorts;
pub use policy::{Action, Direction, Identity, Kind, Policy, Tier};
pub use read::protocol_number;
pub use remote::{MAX_REMOTE_ENTRIES, MAX_REMOTE_NAMESPACE_ENTRIES};
pub use resolvers::{Backends, DnsService, TargetPort};
pub use selector::Selector;
pub use tables::Edit;
