//! What is known of the trunk ENI, and of the branches on it.

use std::collections::BTreeMap;

pub use podlane_ipam::Trunk;
use podlane_ipam::{EniId, SecurityGroupId};

#[derive(Default)]
pub struct Trunking {
    pub trunk: Option<Trunk>,
    /// EC2 has been asked about the trunk since the agent started.
    pub is_described: bool,
    /// The trunk's link can carry traffic.
    pub is_ready: bool,
    /// The security groups of the branches that EC2 has described.
    pub groups: BTreeMap<EniId, Vec<SecurityGroupId>>,
}
