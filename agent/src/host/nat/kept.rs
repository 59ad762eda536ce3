//! An nftables table of podlane's, in each IP family, and whether somebody has changed it.

use anyhow::{Result, ensure};
use podlane_abi::IpFamily;

use crate::host::nftables::{self, NewChain};

pub struct KeptTable {
    name: &'static str,
    /// Its rules as the kernel has listed them after they were written.
    listing: Vec<Vec<u8>>,
    /// The last generation of nftables' ruleset in which the listing was the same.
    generation: Option<u32>,
}

impl KeptTable {
    /// A family for which `chains` returns none gets no table.
    pub fn write(name: &'static str, chains: impl Fn(IpFamily) -> Vec<NewChain>) -> Result<Self> {
        let mut count = 0;
        for family in IpFamily::BOTH {
            let chains = chains(family);
            count += chains.iter().map(|chain| chain.rules.len()).sum::<usize>();
            if !chains.is_empty() {
                nftables::replace_table(family, name, chains)?;
            } else if !nftables::list_table(family, name)?.is_empty() {
                nftables::delete_table(family, name)?;
            }
        }
        let listing = list(name)?;
        ensure!(listing.len() == count, "somebody has changed the nftables table {name} just now");
        Ok(Self { name, listing, generation: None })
    }

    pub fn is_intact(&mut self) -> bool {
        let generation = nftables::generation().ok().flatten();
        let is_same = (generation.is_some() && generation == self.generation)
            || list(self.name).is_ok_and(|listing| listing == self.listing);
        if is_same {
            self.generation = generation;
        }
        is_same
    }
}

fn list(name: &str) -> Result<Vec<Vec<u8>>> {
    let mut listing = Vec::new();
    for family in IpFamily::BOTH {
        listing.extend(nftables::list_table(family, name)?);
    }
    Ok(listing)
}
