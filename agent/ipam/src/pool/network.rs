//! What is particular to a network's pool: which ENIs are its own, and its pods' IPv6 addresses.

use std::{collections::BTreeSet, net::Ipv6Addr};

use super::{Pool, PoolRole};
use crate::{
    Action, Amount, Cause, Eni, EniId, EniView, Instance, Ipv6Use, Ledger, Limit, Millis, Network,
    NetworkName, Owner, Placement, Policy, Start, count, random_address::random_address,
};

impl Pool {
    /// Like [`Pool::new`], for a policy from [`Policy::for_network`].
    pub fn of_network(
        saved: Option<Ledger>,
        instance: Instance,
        policy: Policy,
        start: Start,
    ) -> Self {
        Self { role: PoolRole::Network, ..Self::new(saved, instance, policy, start) }
    }

    pub(super) fn network(&self) -> Option<&Network> {
        if let Placement::Network { network, .. } = &self.policy.placement {
            Some(network)
        } else {
            None
        }
    }

    pub(super) fn is_reserved(&self) -> bool {
        matches!(self.policy.placement, Placement::Network { is_reserved: true, .. })
            && !self.load.draining
    }

    pub(super) fn ipv6_use(&self) -> Ipv6Use {
        if let Placement::Network { ipv6, .. } = self.policy.placement {
            ipv6
        } else {
            Ipv6Use::None
        }
    }

    pub(super) fn is_ipv6_alone(&self) -> bool {
        self.ipv6_use() == Ipv6Use::Alone
    }

    /// The networks that the instance had ENIs of, when they were last described.
    pub fn seen_networks(&self) -> &BTreeSet<NetworkName> {
        &self.seen_networks
    }

    /// Whether an ENI belongs in this pool's ledger. Its tags may lag, so who has created it counts first.
    pub(super) fn is_own(&self, view: &EniView) -> bool {
        let is_known_as_own =
            self.ledger.eni(&view.id).is_some_and(|eni| eni.owner == Owner::Podlane);
        match (view.network(), self.network()) {
            _ if view.id == self.instance.primary.id || self.role == PoolRole::Auxiliary => true,
            (Some(tagged), own) => own.is_some_and(|it| it.name == tagged),
            (None, Some(_)) => is_known_as_own,
            (None, None) => is_known_as_own || !self.neighbours.enis.contains(&view.id),
        }
    }

    /// Whether an ENI has all that the network's settings say now.
    pub(super) fn conforms(&self, eni: &Eni, network: &Network) -> bool {
        let tags =
            self.ledger.subnets.get(&eni.subnet_id).map(|it| it.tags.clone()).unwrap_or_default();
        let groups = self.security_groups().map(|all| all.iter().collect::<BTreeSet<_>>());
        eni.owner == Owner::Podlane
            && network.subnets.include(&eni.subnet_id, &tags)
            && groups == Some(eni.security_groups.iter().collect())
            && (eni.ipv6_prefix.is_some() || self.ipv6_use() == Ipv6Use::None)
    }

    /// Whether the pods on an ENI have other subnets or groups than a new pod of the network would get.
    pub fn is_outdated(&self, eni: &Eni) -> bool {
        self.network().is_some_and(|network| !self.conforms(eni, network))
    }

    /// Says which IPv6 addresses the network's pods have. The ledger has no record of them.
    pub fn set_ipv6_addresses(&mut self, addresses: BTreeSet<Ipv6Addr>) {
        self.ipv6_addresses = addresses;
    }

    pub fn eni_with_prefix_of(&self, address: Ipv6Addr) -> Option<&Eni> {
        self.ledger.enis().find(|eni| eni.ipv6_prefix.is_some_and(|it| it.contains(&address)))
    }

    pub(super) fn ipv6_pods_on(&self, eni: &Eni) -> u32 {
        eni.ipv6_prefix.map_or(0, |prefix| {
            count(self.ipv6_addresses.range(prefix.network()..=prefix.broadcast()))
        })
    }

    pub(super) fn carries_pods(&self, eni: &Eni) -> bool {
        self.ipv6_pods_on(eni) > 0 || self.ledger.has_pods(&eni.id)
    }

    /// How many pods have an address from it.
    pub fn pods(&self) -> u32 {
        self.ledger.allocations.len().max(self.ipv6_addresses.len()).try_into().unwrap_or(u32::MAX)
    }

    /// An IPv6 address for a new pod, on the ENI that has its IPv4 address if it has one.
    pub fn pick_ipv6(&mut self, beside: Option<&EniId>, now: Millis) -> Result<Ipv6Addr, Cause> {
        let census = self.census(now);
        let mut usable = census
            .enis
            .iter()
            .filter(|it| it.suits && it.ready && now >= self.describe.unconfirmed_until);
        let prefix = usable
            .find(|it| beside.is_none_or(|id| *id == it.eni.id))
            .and_then(|it| it.eni.ipv6_prefix);
        let prefix = prefix.ok_or_else(|| self.trouble().unwrap_or(Cause::AwaitingEc2))?;
        Ok(random_address(prefix, &mut self.rng, |it| self.ipv6_addresses.contains(&it)))
    }

    /// In IPv6 alone, one ENI's prefix serves all the network's pods.
    pub(super) fn grow_for_ipv6(&self, now: Millis) -> Option<Action> {
        let subnet = *self
            .candidate_subnets()
            .first()
            .filter(|_| self.is_ipv6_alone() && self.wants_slot(now))?;
        self.allowed(self.create(subnet, Amount::Addresses(0), now)?, now)
    }

    pub(super) fn lack_of_subnets(&self) -> Limit {
        let zone = self.instance.zone.clone();
        match self.network() {
            Some(network) => Limit::NoSubnetOfNetwork { network: network.name, zone },
            None => Limit::NoSubnet { zone },
        }
    }

    /// The pods that its own ENIs could have, apart from those that another pool may take over.
    pub fn capacity_of_own_enis(&self) -> u32 {
        let limits = &self.instance.limits;
        let enis = count(self.ledger.enis().filter(|eni| eni.owner == Owner::Podlane))
            .saturating_sub(self.spare_slots())
            + u32::from(self.is_creating());
        enis.max(self.is_reserved().into())
            * limits.slots_per_eni()
            * self.policy.mode().slot_size(limits)
    }
}
