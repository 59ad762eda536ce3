//! Routing rules, as podlane reads and writes them.

use std::{net::IpAddr, ops::Range};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::{
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use podlane_abi::{IpFamily, mark};
use rtnetlink::IpVersion;

use super::{
    Host, address_family,
    routes::{MAIN, PATHS, PODS, SUBNETS},
};

/// A rule with one of these priorities comes after podlane's rules for forwarded packets, and before
/// the main table's own.
pub const OWN_PRIORITIES: Range<u32> = 32_699..32_766;

/// A rule in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub RuleMessage);

impl Rule {
    fn attribute<T>(&self, pick: impl Fn(&RuleAttribute) -> Option<T>) -> Option<T> {
        self.0.attributes.iter().find_map(pick)
    }

    pub fn family(&self) -> IpFamily {
        let is_ipv6 = self.0.header.family == address_family(IpFamily::V6);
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

    pub fn is_podlanes(&self) -> bool {
        OwnRule::ALL.iter().any(|own| own.is(self))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OwnRule {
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

    fn priority_and_table(self) -> (u32, u32) {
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
        let has = |attribute| rule.0.attributes.contains(&attribute);
        (rule.priority(), rule.table()) == self.priority_and_table()
            && has(RuleAttribute::Protocol(RouteProtocol::Kernel))
    }
}

impl Host {
    pub(super) async fn rules(&self, families: &[IpFamily]) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for family in families {
            let messages = self.0.rule().get(family.pick(IpVersion::V4, IpVersion::V6)).execute();
            let listed: Vec<_> =
                messages.map_ok(Rule).try_collect().await.context("cannot list rules")?;
            rules.extend(listed);
        }
        Ok(rules)
    }

    pub(super) async fn delete_rules(
        &self,
        present: &[Rule],
        is_unwanted: impl Fn(&Rule) -> bool,
    ) -> Result<()> {
        for rule in present.iter().filter(|rule| is_unwanted(rule)) {
            self.0.rule().del(rule.0.clone()).execute().await.context("cannot delete a rule")?;
        }
        Ok(())
    }

    /// Has the packets from `address` routed by `table`.
    pub(super) async fn add_source_rule(&self, address: IpAddr, table: u32) -> Result<()> {
        let mut rule = self.0.rule().add().priority(table).table_id(table);
        let message = rule.message_mut();
        message.header.family = address_family(IpFamily::of(address));
        message.header.src_len = IpNet::from(address).prefix_len();
        message.attributes.push(RuleAttribute::Source(address));
        match rule.action(RuleAction::ToTable).execute().await {
            Err(error) if super::is_errno(&error, libc::EEXIST) => Ok(()),
            added => added.with_context(|| format!("cannot add a rule for {address}")),
        }
    }

    /// The protocol is `kernel`, which systemd-networkd leaves alone.
    pub(super) async fn add_rule(&self, family: IpFamily, rule: OwnRule) -> Result<()> {
        let (priority, table) = rule.priority_and_table();
        let request = self.0.rule().add().priority(priority).table_id(table);
        let mut request =
            request.action(if table == 0 { RuleAction::Unreachable } else { RuleAction::ToTable });
        let message = request.message_mut();
        message.header.family = address_family(family);
        message.attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
        if rule.is_for_forwarding() {
            message.header.flags |= RuleFlags::Invert;
            message.attributes.push(RuleAttribute::Iifname("lo".into()));
        }
        message.attributes.extend(match rule {
            OwnRule::Unreachable => {
                vec![RuleAttribute::FwMark(mark::UNREACHABLE), RuleAttribute::FwMask(u32::MAX)]
            }
            OwnRule::MainWithoutDefault => vec![RuleAttribute::SuppressPrefixLen(0)],
            _ => vec![],
        });
        request.execute().await.with_context(|| format!("cannot add the rule {priority}"))
    }
}
