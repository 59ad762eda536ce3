//! podlane's nftables tables, by which netfilter translates the connections that cross the stack.
//! No packet on the fast path meets them.

mod chains;
mod expressions;
mod kept;
mod marker;
mod sctp;

use anyhow::Result;
use podlane_abi::IpFamily;
use podlane_state::{
    firewall::{Exemptions, Iptables},
    nat::{NatRules, PodNat},
    pod::Pods,
};

use self::kept::KeptTable;
pub use self::sctp::SctpServices;
use super::{conntrack, nftables};

const TABLE: &str = "podlane";

/// Keeps the tables as they are wanted. Its methods block.
#[derive(Default)]
pub struct NatTables(Option<Written>);

struct Written {
    rules: NatRules,
    table: KeptTable,
}

impl NatTables {
    /// The marker is there for as long as the tables wait for it.
    pub fn set(&mut self, rules: &NatRules, exemptions: &Exemptions) -> Result<()> {
        let Exemptions { accepting, marked, .. } = exemptions;
        accepting.difference(marked).copied().try_for_each(marker::add)?;
        if !self.is_intact() || self.0.as_ref().is_none_or(|written| written.rules != *rules) {
            self.write(rules.clone())?;
        }
        marked.difference(accepting).copied().try_for_each(marker::remove)
    }

    /// Most pods change nothing. Before the first [`Self::set`], none does.
    pub fn set_pods(&mut self, pods: &Pods) -> Result<()> {
        let Some(Written { rules, .. }) = &self.0 else { return Ok(()) };
        let pods = PodNat::of(pods, &rules.node.veth_prefix);
        if pods == rules.pods {
            return Ok(());
        }
        self.write(NatRules { node: rules.node.clone(), pods })
    }

    /// Whether nobody has changed the tables since they were written.
    pub fn is_intact(&mut self) -> bool {
        self.0.as_mut().is_none_or(|written| written.table.is_intact())
    }

    fn write(&mut self, rules: NatRules) -> Result<()> {
        let table = KeptTable::write(TABLE, |family| {
            let node = rules.node.addresses.iter().find(|&&address| family.has(address));
            node.map_or(Vec::new(), |&node| chains::chains(&rules, node))
        })?;
        if let Some(old) = self.0.as_ref().filter(|old| rules.outdate_connections_of(&old.rules)) {
            conntrack::delete(|it| {
                rules.outdate(&old.rules, it.protocol, &it.original, &it.reply)
            })?;
        }
        self.0 = Some(Written { rules, table });
        Ok(())
    }
}

pub fn remove() -> Result<()> {
    if nftables::generation()?.is_some() {
        for (family, table) in
            IpFamily::BOTH.into_iter().flat_map(|it| [(it, TABLE), (it, sctp::TABLE)])
        {
            nftables::delete_table(family, table)?;
        }
        marker::remove(Iptables::Nft)?;
    }
    marker::remove(Iptables::Legacy)
}
