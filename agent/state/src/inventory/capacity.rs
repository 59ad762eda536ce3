//! How many more pods the node can serve, and its addresses in figures.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_ipam::{
    Api, Cause, Ipv6OnlyNode, Ipv6Summary, Limit, Load, Millis, Owner, Pool, Prefix, Room, Summary,
};

use super::{Inventory, PoolId, source::SourceId};

impl Inventory {
    /// Whether an ADD can succeed, as far as addresses go.
    pub fn can_serve(&self, now: Millis) -> bool {
        let mut sources = self.addressing.sources().filter_map(|id| self.sources.get(id));
        (self.uses_pool() || self.is_primary_ready) && sources.all(|source| source.can_serve(now))
    }

    /// The room for the pods of no network.
    pub(super) fn ordinary_room(&self, now: Millis) -> Room {
        let room =
            self.pool_in_use().map_or_else(|| self.ipv6_only().room(), |pool| pool.room(now));
        match self.sources.prefix().and_then(Prefix::trouble) {
            Some(Cause::Denied { api: api @ Api::AssignIpv6Addresses, .. }) => {
                Room { pods: 0, limit: Limit::Denied { api: *api }, ..room }
            }
            _ => room,
        }
    }

    /// The figures of the main pool and the IPv6 prefix.
    pub fn summary(&self, now: Millis) -> Summary {
        let mut summary = match self.sources.pool(PoolId::Main).map(|pool| pool.summary(now)) {
            Some(summary) if self.uses_pool() => summary,
            Some(Summary { lost, reserved, .. }) => {
                Summary { lost, reserved, ..self.ipv6_only().summary() }
            }
            None => self.ipv6_only().summary(),
        };
        if self.sources.prefix().is_some()
            || self.sources.networks().next().is_some()
            || self.policy.requires_encryption
        {
            summary.room = self.room(now);
        }
        let Some(prefix) = self.sources.prefix() else { return summary };
        let is_lost = |address: &IpAddr| {
            !prefix.prefixes().is_empty()
                && !self.ipv6_prefixes().any(|prefix| prefix.contains(address))
        };
        summary.lost.extend(self.addresses_of_prefix().filter(is_lost));
        Summary {
            trouble: prefix.trouble().cloned().or(summary.trouble),
            ipv6: Some(Ipv6Summary {
                prefixes: prefix.prefixes().to_vec(),
                used: self.count_ipv6(),
            }),
            ..summary
        }
    }

    /// The figures of each further card's pool. The primary ENI, which such a pool sees, is left out.
    pub fn card_summaries(&self, now: Millis) -> BTreeMap<u32, Summary> {
        let summary = |pool: &Pool| {
            let mut summary = pool.summary(now);
            summary.enis.retain(|eni| eni.owner != Owner::Primary);
            Summary { max_enis: summary.max_enis - 1, ..summary }
        };
        self.sources.cards().map(|(card, pool)| (card, summary(pool))).collect()
    }

    fn pool_in_use(&self) -> Option<&Pool> {
        self.sources.pool(PoolId::Main).filter(|_| self.uses_pool())
    }

    fn ipv6_only(&self) -> Ipv6OnlyNode<'_> {
        Ipv6OnlyNode {
            instance: &self.instance,
            policy: &self.policy,
            load: Load {
                branches: self.load.branches
                    + self.sources.networks().map(|(_, pool)| pool.pods()).sum::<u32>(),
                ..self.load
            },
            used: self.count_ipv6(),
            is_primary_ready: self.is_primary_ready,
        }
    }

    fn addresses_of_prefix(&self) -> impl Iterator<Item = IpAddr> {
        self.pods.interfaces().flat_map(|(_, interface)| {
            let source = |address| SourceId::of(&interface.carrier, address);
            interface.addresses.all().filter(move |&it| source(it) == Some(SourceId::Ipv6Prefix))
        })
    }

    fn count_ipv6(&self) -> u32 {
        self.addresses_of_prefix().count().try_into().unwrap_or(u32::MAX)
    }
}
