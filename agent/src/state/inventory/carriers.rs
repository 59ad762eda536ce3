//! Interfaces on a branch ENI, and on further network cards.

use std::net::IpAddr;

use podlane_abi::{NO_ENI, PRIMARY_ENI, TRUNK_ENI};
use podlane_cni::protocol::PodName;
use podlane_ipam::{Action, Answer, EniId, Key, Millis, Outcome, Reply};

use super::{Inventory, Shortfall};
use crate::{
    cluster::Grant,
    pod::{Addresses, Branch, CARD_INTERFACE, Carrier, Interface, Source, Veth},
    settings::IpFamilies,
    state::Trunk,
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
        if let Some(family) = self.addressing.egress_family() {
            addresses.second = Some(self.pick_egress(family)?);
            self.last_egress = addresses.second;
        }
        let carrier = Carrier::Branch(branch);
        self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        Ok(())
    }

    /// The interfaces that `key`'s pod has or would have on the further cards.
    pub fn card_keys(&self, key: &Key) -> Vec<(u32, Key)> {
        let key = |number| Key::new(&key.container_id, format!("{CARD_INTERFACE}{number}"));
        self.cards.pools().zip(1..).map(|((card, _), number)| (card, key(number))).collect()
    }

    /// Fails with the first further card that has no address for `key`'s pod now.
    pub fn check_cards(&self, key: &Key, now: Millis) -> Result<(), (u32, Shortfall)> {
        self.card_keys(key).into_iter().zip(self.cards.pools()).try_for_each(
            |((card, key), (_, pool))| {
                Shortfall::unless_leased(pool.offer(&key, now))
                    .map(drop)
                    .map_err(|lack| (card, lack))
            },
        )
    }

    /// Gives `key` an interface on a card that [`Self::check_cards`] has passed.
    pub fn allocate_on_card(
        &mut self,
        card: u32,
        (key, name, veth): (&Key, Option<PodName>, Veth),
        now: Millis,
    ) {
        if let Some(Answer::Lease(lease)) =
            self.cards.get_mut(card).map(|pool| pool.allocate(key, (), now))
        {
            let (addresses, carrier) = (lease.address.into(), Carrier::Card(card));
            self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        }
    }

    /// The ENI that has an interface's first address, once that is known.
    pub fn eni_id<'a>(&'a self, interface: &'a Interface) -> Option<&'a EniId> {
        match &interface.carrier {
            Carrier::Branch(branch) => branch.eni.as_ref(),
            _ if interface.addresses.first.is_ipv6() => Some(&self.pool.instance().primary.id),
            _ => {
                let held =
                    self.pool_of(interface)?.ledger().allocation(interface.addresses.ipv4()?);
                held?.eni.as_ref()
            }
        }
    }

    /// The place, in the map of uplinks, of the ENI that has one of an interface's addresses.
    pub fn uplink_of(&self, interface: &Interface, address: IpAddr) -> u8 {
        let eni = || self.pool_of(interface)?.ledger().eni(self.eni_id(interface)?);
        let place = match (&interface.carrier, Source::of(address)) {
            (_, Source::EgressRange) | (Carrier::Shared, Source::Ipv6Prefix) => Some(PRIMARY_ENI),
            (Carrier::Branch(branch), _) => TRUNK_ENI.checked_add(branch.vlan),
            (Carrier::Card(card), _) => eni().and_then(|eni| self.cards.place_of(*card, eni)),
            (Carrier::Shared, _) => eni().and_then(|eni| eni.device_index()?.try_into().ok()),
        };
        place.unwrap_or(NO_ENI)
    }

    /// Whether EC2 has said which ENIs carry the pods.
    pub fn knows_every_uplink(&self) -> bool {
        let knows_trunk = self.trunking.trunk.is_some()
            || self.trunking.is_described
            || self.pods.branches().next().is_none();
        let pools = self
            .cards
            .pools()
            .map(|(_, pool)| pool)
            .filter(|pool| pool.ledger().allocations().next().is_some());
        let mut pools = pools.chain(self.uses_pool().then_some(&self.pool));
        knows_trunk && pools.all(|pool| pool.links().next().is_some())
    }

    pub fn set_trunk(&mut self, trunk: Option<Trunk>, now: Millis) {
        if trunk != self.trunking.trunk {
            self.changes.carriers = true;
            self.pool.doubt(now);
        }
        (self.trunking.trunk, self.trunking.is_described) = (trunk, true);
    }

    /// Whether the pool counts the trunk among the ENIs that are attached.
    pub fn has_counted_trunk(&self) -> bool {
        self.trunking
            .trunk
            .as_ref()
            .is_some_and(|trunk| self.pool.ledger().eni(&trunk.id).is_some())
    }

    /// Says which ENIs' links can carry traffic.
    pub fn set_ready(&mut self, enis: &[EniId]) {
        self.trunking.is_ready =
            self.trunking.trunk.as_ref().is_some_and(|it| enis.contains(&it.id));
        for pool in self.cards.pools_mut().chain([&mut self.pool]) {
            pool.set_ready(enis.iter().cloned());
        }
    }

    /// Takes EC2's answer to a call for the default card, or for another.
    pub fn complete(
        &mut self,
        card: Option<u32>,
        action: &Action,
        mut outcome: Outcome,
        now: Millis,
    ) {
        if let Some(card) = card {
            return self.cards.complete(card, action, outcome, now);
        }
        if let Ok(Reply::Strays(strays)) = &mut outcome {
            strays.retain(|stray| !self.cards.may_own(&stray.id));
        }
        self.pool.complete(action, outcome, now);
    }
}
