//! Interfaces on a branch ENI, and on further network cards.

use std::net::IpAddr;

use podlane_abi::{NO_ENI, PRIMARY_ENI, TRUNK_ENI};
use podlane_cni_types::protocol::PodName;
use podlane_ipam::{EniId, Key, Millis, Pool};

use super::{Inventory, PoolId, Shortfall, source::SourceId};
use crate::{
    Trunk,
    cluster::Grant,
    pod::{Addresses, Branch, CARD_INTERFACE, Carrier, Interface, Veth},
    settings::IpFamilies,
};

impl Inventory {
    /// The addresses of a branch that the node's pods use, or what the branch lacks.
    pub fn addresses_of(&self, grant: &Grant) -> Result<Addresses, &'static str> {
        let ipv4 = || grant.ipv4.map(IpAddr::from).ok_or("IPv4");
        let ipv6 = || grant.ipv6.map(IpAddr::from).ok_or("IPv6");
        Ok(match self.ip_family() {
            IpFamilies::Ipv4 => ipv4()?.into(),
            IpFamilies::Ipv6 => ipv6()?.into(),
            IpFamilies::Dual => Addresses { first: ipv4()?, second: Some(ipv6()?) },
        })
    }

    /// Gives `key` an interface on its branch, which has `addresses`.
    pub fn allocate_branch(
        &mut self,
        (key, name, veth): (&Key, Option<PodName>, Veth),
        branch: Branch,
        mut addresses: Addresses,
        now: Millis,
    ) -> Result<(), Shortfall> {
        let egress = self.collect_offers([SourceId::EgressRange], key, now)?;
        addresses.second = self.accept_offers(egress, key, now).pop().or(addresses.second);
        let carrier = Carrier::Branch(branch);
        self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        Ok(())
    }

    /// The interfaces that `key`'s pod has or would have on the further cards.
    pub fn card_keys(&self, key: &Key) -> Vec<(u32, Key)> {
        let key = |number| Key::new(&key.container_id, format!("{CARD_INTERFACE}{number}"));
        let usable = self.sources.cards().filter(|(_, pool)| !pool.has_only_adapters());
        usable.zip(1..).map(|((card, _), number)| (card, key(number))).collect()
    }

    /// Fails with the first further card that has no address for `key`'s pod now.
    pub fn check_cards(&mut self, key: &Key, now: Millis) -> Result<(), (u32, Shortfall)> {
        for (card, key) in self.card_keys(key) {
            let offers = self.collect_offers([SourceId::Pool(PoolId::Card(card))], &key, now);
            offers.map_err(|shortfall| (card, shortfall))?;
        }
        Ok(())
    }

    /// Gives `key` an interface on a card that [`Self::check_cards`] has passed.
    pub fn allocate_on_card(
        &mut self,
        card: u32,
        (key, name, veth): (&Key, Option<PodName>, Veth),
        now: Millis,
    ) {
        let offers = self.collect_offers([SourceId::Pool(PoolId::Card(card))], key, now);
        if let Some(address) = self.accept_offers(offers.unwrap_or_default(), key, now).pop() {
            let (addresses, carrier) = (address.into(), Carrier::Card(card));
            self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        }
    }

    /// The ENI that has an interface's first address, once that is known.
    pub fn eni_id<'a>(&'a self, interface: &'a Interface) -> Option<&'a EniId> {
        match (&interface.carrier, interface.addresses.ipv4()) {
            (Carrier::Branch(branch), _) => branch.eni.as_ref(),
            (Carrier::Network(name), None) => {
                let IpAddr::V6(address) = interface.addresses.first else { return None };
                Some(&self.sources.pool(PoolId::Network(*name))?.eni_with_prefix_of(address)?.id)
            }
            (_, None) => {
                let secondary = self.sources.prefix_eni(interface.addresses.first);
                Some(secondary.map_or(&self.instance.primary.id, |eni| &eni.id))
            }
            (carrier, Some(address)) => {
                self.sources.pool(PoolId::of(carrier)?)?.ledger().allocation(address)?.eni.as_ref()
            }
        }
    }

    /// The index, in the map of uplinks, of the ENI that has one of an interface's addresses.
    pub fn uplink_of(&self, interface: &Interface, address: IpAddr) -> u8 {
        let index = || match SourceId::of(&interface.carrier, address) {
            Some(SourceId::EgressRange) => Some(PRIMARY_ENI),
            Some(SourceId::Ipv6Prefix) => {
                Some(self.sources.prefix_eni(address).map_or(PRIMARY_ENI, |eni| eni.device_index))
            }
            Some(SourceId::Pool(pool)) => {
                let eni = self.sources.pool(pool)?.ledger().eni(self.eni_id(interface)?)?;
                self.sources.uplink_index(pool, eni)
            }
            None => TRUNK_ENI.checked_add(interface.carrier.branch()?.vlan),
        };
        index().unwrap_or(NO_ENI)
    }

    /// Whether EC2 has said which ENIs carry the pods.
    pub fn knows_every_uplink(&self) -> bool {
        let knows_trunk = self.trunking.trunk.is_some()
            || self.trunking.is_described
            || self.pods.branches().next().is_none();
        let is_needed = |(id, pool): &(PoolId, &Pool)| match id {
            PoolId::Main => self.uses_pool(),
            PoolId::Card(_) | PoolId::Network(_) => pool.pods() > 0,
        };
        let mut pools = self.sources.pools().filter(is_needed);
        let knows_prefix = self.ipv6_prefixes().next().is_some()
            || self.sources.prefix().is_none()
            || self.pods.interfaces().all(|(_, it)| !it.is_inherited() || !it.carrier.is_shared());
        knows_trunk && knows_prefix && pools.all(|(_, pool)| pool.links().next().is_some())
    }

    pub fn set_trunk(&mut self, trunk: Option<Trunk>, now: Millis) {
        if trunk != self.trunking.trunk {
            self.is_changed = true;
            // The trunk takes one of the main pool's ENI slots.
            if let Some(pool) = self.sources.pool_mut(PoolId::Main) {
                pool.schedule_describe(now);
            }
        }
        (self.trunking.trunk, self.trunking.is_described) = (trunk, true);
    }

    /// Whether the main pool counts the trunk among the ENIs that are attached.
    pub fn has_counted_trunk(&self) -> bool {
        let trunk = self.trunking.trunk.as_ref();
        trunk.is_some_and(|trunk| self.sources.main_enis().any(|eni| eni.id == trunk.id))
    }

    /// Says which ENIs' links can carry traffic.
    pub fn set_ready(&mut self, enis: &[EniId]) {
        self.is_primary_ready = enis.contains(&self.instance.primary.id);
        self.trunking.is_ready =
            self.trunking.trunk.as_ref().is_some_and(|it| enis.contains(&it.id));
        for (_, pool) in self.sources.pools_mut() {
            pool.set_ready(enis.iter().cloned());
        }
    }
}
