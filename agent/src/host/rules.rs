//! Routing rules, as podlane reads and writes them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::{
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleFlags},
};
use podlane_abi::{IpFamily, UNREACHABLE_MARK};
use podlane_state::host::{OwnRule, Rule};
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
