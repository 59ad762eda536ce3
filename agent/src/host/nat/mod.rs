//! podlane's nftables tables, by which netfilter translates the connections that cross the stack.
//! No packet on the fast path meets them.

mod chains;
mod expressions;
mod kept;
mod marker;
mod own_node;
mod sctp;

use anyhow::Result;
use ipnet::IpNet;
use podlane_abi::IpFamily;
use podlane_state::{
    datapath::Ranges,
    firewall::{Exemptions, Iptables, NatChain},
    nat::{NatRules, NodeNat, PodNat, snat_ranges},
    pod::Pods,
};

use self::kept::KeptTable;
pub use self::{own_node::OwnNodeGuard, sctp::SctpServices};
use super::{conntrack, nftables};

const TABLE: &str = "podlane";

/// Keeps the tables as they are wanted. Its methods block.
pub struct NatTables {
    /// Absent until the first [`Self::set`].
    wanted: Option<NatRules>,
    written: Option<Written>,
    /// The node has had no table before, so the attached programs may be ones that do SNAT on the stack
    /// themselves. They keep a UDP flow's port when they move it there, and netfilter would not.
    defers_snat: bool,
    /// The last agent's, until this one has written the tables.
    earlier_ranges: Option<Vec<(IpNet, bool)>>,
}

struct Written {
    rules: NatRules,
    defers_snat: bool,
    table: KeptTable,
}

impl NatTables {
    /// `ranges` are those that the last agent has left in the maps.
    pub fn open(ranges: &Ranges) -> Result<Self> {
        let has_table = !nftables::list_table(IpFamily::V4, TABLE)?.is_empty();
        Ok(Self {
            wanted: None,
            written: None,
            defers_snat: !has_table,
            earlier_ranges: has_table.then(|| snat_ranges(ranges)),
        })
    }

    /// Says that every link has this release's programs.
    pub fn take_over_snat(&mut self) -> Result<()> {
        self.defers_snat = false;
        self.write_if_outdated()
    }

    /// A chain to which the markers cannot be added exempts nothing.
    pub fn set(&mut self, rules: &NatRules, exemptions: &Exemptions) -> Result<()> {
        let Exemptions { accepting, marked, enclosed, .. } = exemptions;
        self.wanted = Some(rules.clone());
        if self.is_intact() { self.write_if_outdated() } else { self.write(rules.clone()) }?;
        accepting.difference(enclosed).copied().try_for_each(marker::enclose)?;
        marked.difference(accepting).copied().try_for_each(marker::remove)
    }

    /// Most pods change nothing.
    pub fn set_pods(&mut self, pods: &Pods) -> Result<()> {
        if let Some(rules) = &mut self.wanted {
            rules.pods = PodNat::of(pods, &rules.node.veth_prefix);
        }
        self.write_if_outdated()
    }

    fn write_if_outdated(&mut self) -> Result<()> {
        let written = self.written.as_ref().filter(|it| it.defers_snat == self.defers_snat);
        let outdated = self.wanted.as_ref().filter(|&it| Some(it) != written.map(|it| &it.rules));
        outdated.cloned().map_or(Ok(()), |rules| self.write(rules))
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
        self.written = Some(Written { rules, defers_snat: self.defers_snat, table });
        Ok(())
    }
}

/// Deletes all of podlane's tables and rules.
pub fn remove() -> Result<()> {
    let has_nftables = nftables::generation()?.is_some();
    for table in [TABLE, sctp::TABLE, own_node::TABLE].into_iter().filter(|_| has_nftables) {
        IpFamily::BOTH.into_iter().try_for_each(|family| nftables::delete_table(family, table))?;
    }
    let exists = |chain: &NatChain| has_nftables || chain.iptables == Iptables::Legacy;
    NatChain::all().filter(exists).try_for_each(marker::remove)
}
