//! What the API server has said, and what the agent tells it, as plain data.

mod branches;
mod facts;
mod reports;
mod view;

pub use branches::{Grant, POD_ENI};
pub use facts::{ADDRESS_ANNOTATION, Condition, MAX_PODS_MISMATCH, NodeFacts, PodFacts};
pub use reports::{CapacityReport, PodAddresses};
pub use view::{BoundPods, UnschedulablePod, View};
