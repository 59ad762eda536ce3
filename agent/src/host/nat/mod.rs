//! podlane's nftables tables, by which netfilter translates the connections that cross the stack.
//! No packet on the fast path meets them.

mod chains;
mod expressions;
mod kept;
mod marker;
mod sctp;

use anyhow::Result;
use ipnet::IpNet;
use podlane_abi::IpFamily;
use podlane_state::{
    datapath::Ranges,
    firewall::{Exemptions, Iptables},
    nat::{NatRules, NodeNat, PodNat, snat_ranges},
    pod::Pods,
};

use self::kept::KeptTable;
pub use self::sctp::SctpServices;
use super::{conntrack, nftables};

const TABLE: &str = "podlane";

/// Keeps the tables as they are wanted. Its methods block.
pub struct NatTables {
    written: Option<Written>,
    /// The node has had no table before, so the attached programs may be ones that do SNAT on the stack
    /// themselves. They keep a UDP flow's port when they move it there, and netfilter would not.
    defers_snat: bool,
    /// The last agent's, until this one has written the tables.
    earlier_ranges: Option<Vec<(IpNet, bool)>>,
}

struct Written {
    rules: NatRules,
    table: KeptTable,
}

impl NatTables {
    /// `ranges` are those that the last agent has left in the maps.
    pub fn open(ranges: &Ranges) -> Self {
        let has_table =
            nftables::list_table(IpFamily::V4, TABLE).is_ok_and(|rules| !rules.is_empty());
        Self {
            written: None,
            defers_snat: !has_table,
            earlier_ranges: has_table.then(|| snat_ranges(ranges)),
        }
    }

    /// Says that every link has this release's programs.
    pub fn take_over_snat(&mut self) -> Result<()> {
        match self.written.take_if(|_| std::mem::take(&mut self.defers_snat)) {
            Some(Written { rules, .. }) => self.write(rules),
            None => Ok(()),
        }
    }

    /// The marker is there for as long as the tables wait for it. If it cannot be added, nothing is exempt.
    pub fn set(&mut self, rules: &NatRules, exemptions: &Exemptions) -> Result<()> {
        let Exemptions { accepting, marked, .. } = exemptions;
        let marking = accepting.difference(marked).copied().try_for_each(marker::add);
        let mut rules = rules.clone();
        rules.node.awaits_marker &= marking.is_ok();
        if !self.is_intact() || self.written.as_ref().is_none_or(|written| written.rules != rules) {
            self.write(rules)?;
        }
        marking.and(marked.difference(accepting).copied().try_for_each(marker::remove))
    }

    /// Most pods change nothing. Before the first [`Self::set`], none does.
    pub fn set_pods(&mut self, pods: &Pods) -> Result<()> {
        let Some(Written { rules, .. }) = &self.written else { return Ok(()) };
        let pods = PodNat::of(pods, &rules.node.veth_prefix);
        if pods == rules.pods {
            return Ok(());
        }
        self.write(NatRules { node: rules.node.clone(), pods })
    }

    /// Whether nobody has changed the tables since they were written.
    pub fn is_intact(&mut self) -> bool {
        self.written.as_mut().is_none_or(|written| written.table.is_intact())
    }

    fn write(&mut self, rules: NatRules) -> Result<()> {
        let table = KeptTable::write(TABLE, |family| {
            let node = rules.node.addresses.iter().find(|&&address| family.has(address));
            node.map_or(Vec::new(), |&node| chains::chains(&rules, node, self.defers_snat))
        })?;
        let earlier = self.earlier_ranges.take().map(|ranges| NatRules {
            node: NodeNat { ranges, ..rules.node.clone() },
            pods: rules.pods.clone(),
        });
        let old = self.written.as_ref().map(|written| &written.rules).or(earlier.as_ref());
        if let Some(old) = old.filter(|old| rules.outdate_connections_of(old)) {
            conntrack::delete(|it| rules.outdate(old, it.protocol, &it.original, &it.reply))?;
        }
        self.written = Some(Written { rules, table });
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
