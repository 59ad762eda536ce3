//! Routing rules, as podlane reads and writes them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::{
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use podlane_abi::{IpFamily, NODE_ROUTE_BIT, UNREACHABLE_MARK};
use podlane_state::host::{MAIN, OwnRule, Rule, SourceRule};
use rtnetlink::IpVersion;

use super::{Host, address_family};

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

    pub async fn add_own_source_rule(&self, rule: SourceRule) -> Result<()> {
        let request = self.0.rule().add();
        let mut request = match rule {
            SourceRule::ToVpc(_) => {
                request.priority(SourceRule::TO_VPC).table_id(0).action(RuleAction::Goto)
            }
            SourceRule::MainWithoutDefault(_) => request
                .priority(SourceRule::MAIN_WITHOUT_DEFAULT)
                .table_id(MAIN)
                .action(RuleAction::ToTable),
            SourceRule::FromPod { table, .. } => {
                request.priority(SourceRule::FROM_POD).table_id(table).action(RuleAction::ToTable)
            }
        };
        let RuleMessage { header, attributes, .. } = request.message_mut();
        header.family = address_family(rule.family());
        attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
        attributes.extend(match rule {
            SourceRule::ToVpc(range) => {
                header.dst_len = range.prefix_len();
                vec![
                    RuleAttribute::Destination(range.addr()),
                    RuleAttribute::Goto(SourceRule::FROM_POD),
                ]
            }
            SourceRule::MainWithoutDefault(_) => {
                header.flags |= RuleFlags::Invert;
                vec![RuleAttribute::Iifname("lo".into()), RuleAttribute::SuppressPrefixLen(0)]
            }
            SourceRule::FromPod { pod, .. } => {
                header.src_len = IpNet::from(pod).prefix_len();
                let unmarked = [RuleAttribute::FwMark(0), RuleAttribute::FwMask(NODE_ROUTE_BIT)];
                [RuleAttribute::Source(pod)].into_iter().chain(unmarked).collect()
            }
        });
        match request.execute().await {
            Err(error) if super::is_errno(&error, libc::EEXIST) => Ok(()),
            added => added.with_context(|| format!("cannot add the routing rule {rule:?}")),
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
                vec![RuleAttribute::FwMark(UNREACHABLE_MARK), RuleAttribute::FwMask(u32::MAX)]
            }
            OwnRule::MainWithoutDefault => vec![RuleAttribute::SuppressPrefixLen(0)],
            _ => vec![],
        });
        request.execute().await.with_context(|| format!("cannot add the rule {priority}"))
    }
}
