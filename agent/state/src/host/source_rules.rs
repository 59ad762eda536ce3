//! The routing rules that send a pod's packets out of the ENI that owns its address.
//!
//! As under aws-node, that ENI carries all that goes to the VPC. For other destinations, the main
//! table's routes come first, apart from its default.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::rule::RuleAttribute;
use podlane_abi::IpFamily;

use super::rules::{OWN_PRIORITIES, OwnRule, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceRule {
    /// Takes packets for one of the VPC's ranges straight to the pods' rules.
    ToVpc(IpNet),
    /// Gives forwarded packets the main table's routes, apart from its default.
    MainWithoutDefault(IpFamily),
    /// Gives a pod's packets an uplink's table, unless they are to leave as the node's own.
    FromPod { pod: IpAddr, table: u32 },
}

impl SourceRule {
    pub const TO_VPC: u32 = OWN_PRIORITIES.start;
    pub const MAIN_WITHOUT_DEFAULT: u32 = Self::TO_VPC + 1;
    pub const FROM_POD: u32 = Self::TO_VPC + 2;

    /// What a rule in the kernel is, if it is one of these.
    pub fn of(rule: &Rule) -> Option<Self> {
        let destination = || {
            let address = rule.0.attributes.iter().find_map(|attribute| match attribute {
                RuleAttribute::Destination(address) => Some(*address),
                _ => None,
            });
            IpNet::new(address?, rule.0.header.dst_len).ok()
        };
        match rule.priority() {
            _ if !rule.has_kernel_protocol() => None,
            Self::TO_VPC => destination().map(Self::ToVpc),
            Self::MAIN_WITHOUT_DEFAULT => Some(Self::MainWithoutDefault(rule.family())),
            Self::FROM_POD => {
                Some(Self::FromPod { pod: rule.source()?.addr(), table: rule.table() })
            }
            _ => None,
        }
    }

    pub fn family(self) -> IpFamily {
        match self {
            Self::ToVpc(range) => IpFamily::of(range.addr()),
            Self::MainWithoutDefault(family) => family,
            Self::FromPod { pod, .. } => IpFamily::of(pod),
        }
    }
}

impl Rule {
    pub fn is_podlanes(&self) -> bool {
        OwnRule::ALL.iter().any(|own| own.is(self)) || SourceRule::of(self).is_some()
    }
}
