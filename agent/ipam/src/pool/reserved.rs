//! Secondary addresses that are the operator's, such as a keepalived VIP.
//!
//! Being on one of the host's links is not enough to tell: some network managers copy every address
//! of an ENI there. An address is the operator's if it is on the host, and podlane has neither asked
//! EC2 for it nor seen a pod with it. It stays so until EC2 no longer lists it, since a VIP leaves
//! the host whenever the node is the standby.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::Pool;
use crate::{
    Eni, Owner,
    ledger::{Block, addresses, size},
};

impl<T> Pool<T> {
    /// Says which addresses the host's own links have.
    pub fn set_host_addresses(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        // A new address in the VPC may be on an ENI that the user has just attached.
        let is_known = |address| {
            self.ledger.enis.values().any(|eni| eni.address == address || eni.covers(address))
        };
        let is_in_vpc =
            |address| self.instance.vpc_ranges.iter().any(|range| range.contains(&address));
        let mut new = addresses.difference(&self.host_addresses);
        self.doubts.must_describe |= new.any(|&address| is_in_vpc(address) && !is_known(address));
        self.host_addresses = addresses;
        self.update_reserved();
    }

    /// An older ledger does not say what podlane asked for. Prefixes and its own ENIs' addresses are
    /// the pool's beyond doubt.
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
        let is_unsure = ledger.enis.values().any(|eni| eni.missing);
        ledger.requested.retain(|block| is_unsure || is_listed(block.addr()));
        let is_pools = |address: &Ipv4Addr| {
            ledger.allocations.contains_key(address)
                || ledger.rested_at.contains_key(address)
                || ledger.requested.iter().any(|block| block.contains(address))
        };
        let kept = ledger.reserved.iter().filter(|&&address| is_unsure || is_listed(address));
        let found = self.host_addresses.iter().filter(|&&address| is_listed(address));
        let reserved = kept.chain(found).filter(|address| !is_pools(address)).copied().collect();
        self.changed |= ledger.reserved != reserved;
        ledger.reserved = reserved;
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
