//! podlane's nftables tables, by which netfilter translates the connections that cross the stack.
//! No packet on the fast path meets them.

mod chains;
mod expressions;
mod marker;

use anyhow::Result;
use podlane_abi::IpFamily;
use podlane_state::{
    firewall::{Exemptions, Iptables},
    nat::{NatRules, PodNat},
    pod::Pods,
};

use super::{conntrack, nftables};

const TABLE: &str = "podlane";

/// Keeps the tables as they are wanted. Its methods block.
#[derive(Default)]
pub struct NatTables(Option<Written>);

struct Written {
    rules: NatRules,
    /// The rules as the kernel has listed them after they were written.
    listing: Vec<Vec<u8>>,
    /// The last generation of nftables' ruleset in which the listing was the same.
    generation: Option<u32>,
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
        let Some(written) = &mut self.0 else { return true };
        let generation = nftables::generation().ok().flatten();
        let is_same = (generation.is_some() && generation == written.generation)
            || list().is_ok_and(|listing| listing == written.listing);
        if is_same {
            written.generation = generation;
        }
        is_same
    }

    fn write(&mut self, rules: NatRules) -> Result<()> {
        for family in IpFamily::BOTH {
            match rules.node.addresses.iter().find(|&&address| family.has(address)) {
                Some(&node) => {
                    nftables::replace_table(family, TABLE, chains::chains(&rules, node))?
                }
                None if self.0.is_none() => nftables::delete_table(family, TABLE)?,
                None => {}
            }
        }
        if let Some(old) = self.0.as_ref().filter(|old| rules.outdate_connections_of(&old.rules)) {
            conntrack::delete(|it| {
                rules.outdate(&old.rules, it.protocol, &it.original, &it.reply)
            })?;
        }
        self.0 = Some(Written { rules, listing: list()?, generation: None });
        Ok(())
    }
}

fn list() -> Result<Vec<Vec<u8>>> {
    let mut listing = Vec::new();
    for family in IpFamily::BOTH {
        listing.extend(nftables::list_table(family, TABLE)?);
    }
    Ok(listing)
}

pub fn remove() -> Result<()> {
    if nftables::generation()?.is_some() {
        IpFamily::BOTH.into_iter().try_for_each(|family| nftables::delete_table(family, TABLE))?;
        marker::remove(Iptables::Nft)?;
    }
    marker::remove(Iptables::Legacy)
}
