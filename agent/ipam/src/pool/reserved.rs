//! Secondary addresses that are the operator's, such as a keepalived VIP.
//!
//! Being on one of the host's links is not enough to tell: some network managers copy every address
//! of an ENI there. An address is the operator's if it is on the host, and podlane has neither asked
//! EC2 for it nor seen a pod with it. It stays so until EC2 no longer lists it, since a VIP leaves
//! the host whenever the node is the standby.

use std::{collections::BTreeSet, net::Ipv4Addr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::Pool;
use crate::{
    Eni, Owner,
    ledger::{Block, addresses, size},
};

/// Whose the instance's secondary addresses are. A boot loses the ledger, and neither EC2 nor the
/// host can tell this afterwards, so it is stored where it lasts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ownership {
    /// An image that was made from a node has that node's file.
    instance_id: String,
    pool: Vec<Ipv4Net>,
    reserved: BTreeSet<Ipv4Addr>,
}

impl Pool {
    /// The ownership to store, if it may have changed since the last call. It lists every block, so it
    /// is made when EC2 has answered or the operator's addresses have changed, and never for an ADD.
    /// There is none until EC2 has described the ENIs.
    pub fn take_ownership(&mut self) -> Option<Ownership> {
        if !std::mem::take(&mut self.is_ownership_stale) {
            return None;
        }
        let ledger = &self.ledger;
        let blocks = ledger.enis().filter(|eni| self.manages(eni)).flat_map(Eni::blocks);
        let is_pools =
            |&block: &Ipv4Net| size(block) > 1 || !ledger.reserved.contains(&block.addr());
        (!ledger.enis.is_empty()).then(|| Ownership {
            instance_id: ledger.instance_id.clone(),
            pool: blocks.filter(is_pools).collect(),
            reserved: ledger.reserved.clone(),
        })
    }

    /// Gives a new ledger what was known before the boot. Call it right after [`Pool::new`].
    pub fn recall(&mut self, known: Ownership) {
        if self.ledger.enis.is_empty() && known.instance_id == self.ledger.instance_id {
            self.ledger.requested.extend(known.pool);
            self.ledger.reserved.extend(known.reserved);
        }
    }

    /// Says which addresses the host's own links have.
    pub fn set_host_addresses(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        // A new address in the VPC may be on an ENI that the user has just attached.
        let is_known = |address| {
            self.ledger.enis.values().any(|eni| eni.address == address || eni.covers(address))
        };
        let is_in_vpc =
            |address| self.instance.vpc_ranges.iter().any(|range| range.contains(&address));
        let mut new = addresses.difference(&self.host_addresses);
        self.describe.must_describe |= new.any(|&address| is_in_vpc(address) && !is_known(address));
        self.host_addresses = addresses;
        self.update_reserved();
    }

    /// An older ledger does not say what podlane asked for. Prefixes and its own ENIs' addresses are
    /// certainly the pool's.
    pub(super) fn infer_requested(&mut self) {
        if !std::mem::replace(&mut self.ledger.knows_requested, true) {
            for eni in self.ledger.enis.values() {
                let is_pools = |&block: &_| eni.owner == Owner::Podlane || size(block) > 1;
                self.ledger.requested.extend(eni.blocks().filter(is_pools));
            }
        }
    }

    pub(super) fn update_reserved(&mut self) {
        let ledger = &mut self.ledger;
        let is_listed = |address| ledger.enis.values().any(|eni| eni.covers(address));
        // A stale description can leave a whole ENI out, so nothing is forgotten while one is missing.
        let is_unsure = ledger.enis.is_empty() || ledger.enis.values().any(|eni| eni.missing);
        ledger.requested.retain(|block| is_unsure || is_listed(block.addr()));
        let is_pools = |address: &Ipv4Addr| {
            ledger.allocations.contains_key(address)
                || ledger.rested_at.contains_key(address)
                || ledger.requested.iter().any(|block| block.contains(address))
        };
        let kept = ledger.reserved.iter().filter(|&&address| is_unsure || is_listed(address));
        let found = self.host_addresses.iter().filter(|&&address| is_listed(address));
        let reserved = kept.chain(found).filter(|address| !is_pools(address)).copied().collect();
        if ledger.reserved != reserved {
            ledger.reserved = reserved;
            (self.changed, self.is_ownership_stale) = (true, true);
        }
    }

    /// The addresses that EC2 has confirmed for the pool, and that no pod has.
    pub fn unused_addresses(&self) -> impl Iterator<Item = (Ipv4Addr, &Eni)> {
        let held = self.links().filter(|eni| self.manages(eni)).flat_map(|eni| {
            let blocks = eni.blocks.iter().filter(|&(_, &state)| state == Block::Held);
            blocks.flat_map(move |(&block, _)| addresses(block).map(move |address| (address, eni)))
        });
        held.filter(|(address, _)| !self.is_taken(*address))
    }

    pub(super) fn is_taken(&self, address: Ipv4Addr) -> bool {
        self.ledger.allocations.contains_key(&address) || self.ledger.reserved.contains(&address)
    }
}
