//! Routing rules. Each keeps the kernel's own message, by which it can be deleted.

use std::ops::Range;

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    route::RouteProtocol,
    rule::{RuleAttribute, RuleFlags, RuleMessage},
};
use podlane_abi::IpFamily;

use super::routes::{MAIN, PATHS, PODS, SUBNETS};

/// A rule with one of these priorities comes after podlane's rules for forwarded packets, and before
/// the main table's own.
pub const OWN_PRIORITIES: Range<u32> = 32_696..32_766;

/// A rule in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub RuleMessage);

impl Rule {
    fn attribute<T>(&self, pick: impl Fn(&RuleAttribute) -> Option<T>) -> Option<T> {
        self.0.attributes.iter().find_map(pick)
    }

    pub fn family(&self) -> IpFamily {
        let is_ipv6 = self.0.header.family == AddressFamily::Inet6;
        if is_ipv6 { IpFamily::V6 } else { IpFamily::V4 }
    }

    pub fn priority(&self) -> u32 {
        self.attribute(|it| {
            if let RuleAttribute::Priority(priority) = it { Some(*priority) } else { None }
        })
        .unwrap_or(0)
    }

    pub fn table(&self) -> u32 {
        self.attribute(|it| if let RuleAttribute::Table(table) = it { Some(*table) } else { None })
            .unwrap_or(0)
    }

    /// The sources that it is limited to, if it is.
    pub fn source(&self) -> Option<IpNet> {
        let address = self.attribute(|it| {
            if let RuleAttribute::Source(address) = it { Some(*address) } else { None }
        });
        let is_inverted = self.0.header.flags.contains(RuleFlags::Invert);
        IpNet::new(address.filter(|_| !is_inverted)?, self.0.header.src_len).ok()
    }

    /// podlane's rules have it, because systemd-networkd leaves those alone.
    pub(super) fn has_kernel_protocol(&self) -> bool {
        self.0.attributes.contains(&RuleAttribute::Protocol(RouteProtocol::Kernel))
    }
}

/// The rules that podlane adds, apart from those that choose an ENI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnRule {
    /// Refuses what the programs have marked as being for an address that no pod has.
    Unreachable,
    /// Leads to the pods ahead of other people's source rules, as aws-node's rules do.
    Pods,
    /// Keeps forwarded packets off the user's own ENIs. Only a node with such an ENI has it.
    Subnets,
    /// Gives forwarded packets the main table's routes, apart from its default.
    MainWithoutDefault,
    /// Gives the other forwarded packets their path's MTU.
    Paths,
    /// Serves the node itself, after a flap of the primary ENI has cost it its default route.
    LastResort,
}

impl OwnRule {
    pub const ALL: [Self; 6] = [
        Self::Unreachable,
        Self::Pods,
        Self::Subnets,
        Self::MainWithoutDefault,
        Self::Paths,
        Self::LastResort,
    ];

    pub fn priority_and_table(self) -> (u32, u32) {
        match self {
            Self::Unreachable => (511, 0),
            Self::Pods => (512, PODS),
            Self::Subnets => (32_699, SUBNETS),
            Self::MainWithoutDefault => (32_700, MAIN),
            Self::Paths => (32_701, PATHS),
            Self::LastResort => (32_800, PATHS),
        }
    }

    pub fn is_for_forwarding(self) -> bool {
        matches!(self, Self::Subnets | Self::MainWithoutDefault | Self::Paths)
    }

    pub fn is(self, rule: &Rule) -> bool {
        (rule.priority(), rule.table()) == self.priority_and_table() && rule.has_kernel_protocol()
    }
}
