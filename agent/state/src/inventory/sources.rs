//! The sources of addresses that a node has.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use podlane_abi::{FIRST_CARD_ENI, TRUNK_ENI};
use podlane_ipam::{
    Action, Claim, Eni, EniId, Instance, Ipv6Use, Ledger, Millis, NetworkName, Owner, Ownership,
    Policy, Pool, Prefix, PrefixEni, Start, share_slots,
};

use super::{
    Addressing,
    egress::EgressRange,
    pool::{Activity, Ipv4Pool},
    prefix::Ipv6Prefix,
    source::{AddressSource, Ec2Answer, Ec2Call, PoolId, SourceId},
};

pub struct AddressSources {
    pools: BTreeMap<PoolId, Ipv4Pool>,
    prefix: Option<Ipv6Prefix>,
    egress: Option<EgressRange>,
    /// The saved ledgers of cards and networks that have no pool yet.
    unopened: BTreeMap<PoolId, Ledger>,
    start: Start,
    /// What a network's pool is made from.
    template: (Instance, Policy, Ipv6Use),
}

impl AddressSources {
    pub(super) fn new(
        (mut ledgers, ownership, claim): (BTreeMap<PoolId, Ledger>, Ownership, Claim),
        addressing: Addressing,
        (instance, policy): (&Instance, &Policy),
        start: Start,
    ) -> Self {
        let (saved, families) = (ledgers.remove(&PoolId::Main), addressing.ip_family);
        let has_enis = saved.as_ref().is_some_and(|ledger| ledger.enis().next().is_some());
        let main = (families.has_ipv4() || has_enis).then(|| {
            let mut pool = Pool::new(saved, instance.clone(), policy.clone(), start);
            pool.recall(ownership);
            let activity = if families.has_ipv4() { Activity::Always } else { Activity::Retired };
            (PoolId::Main, Ipv4Pool { id: PoolId::Main, pool, activity })
        });
        let prefix = || Ipv6Prefix(Prefix::new(claim, policy.housekeeping.provisions, start.seed));
        let ipv6 = match (families.has_ipv4(), families.has_ipv6()) {
            (true, true) => Ipv6Use::BesideIpv4,
            (false, _) => Ipv6Use::Alone,
            (_, false) => Ipv6Use::None,
        };
        let mut sources = Self {
            pools: main.into_iter().collect(),
            prefix: families.has_ipv6().then(prefix),
            egress: addressing.egress_family().map(EgressRange::new),
            unopened: ledgers,
            start,
            template: (instance.clone(), policy.clone(), ipv6),
        };
        sources.configure(instance, policy, false);
        sources
    }

    /// Gives every pool its policy, and each further card a pool if `uses_cards`. A card keeps the pool
    /// that it has had, so that its ENIs are given back.
    pub(super) fn configure(&mut self, instance: &Instance, policy: &Policy, uses_cards: bool) {
        if let Some(main) = self.pool_mut(PoolId::Main) {
            main.set_policy(policy.clone());
        }
        self.configure_networks(instance, policy);
        self.pools_mut().for_each(|(_, pool)| pool.set_features(instance.features));
        for card in instance.other_cards.iter().map(|card| card.index) {
            let (id, policy) = (PoolId::Card(card), policy.for_other_card());
            if let Some(pool) = self.pool_mut(id) {
                pool.set_policy(policy);
            } else if let Some(instance) =
                instance.on_card(card).filter(|_| uses_cards || self.unopened.contains_key(&id))
            {
                let start = Start { seed: self.start.seed ^ (u64::from(card) + 1), ..self.start };
                let pool = Pool::auxiliary(self.unopened.remove(&id), instance, policy, start);
                self.pools.insert(id, Ipv4Pool { id, pool, activity: Activity::OnDemand });
            }
        }
    }

    /// A network gets its pool when it is first needed, so that one without pods costs no call. Without a main pool,
    /// nothing else would find its ENIs after a boot.
    fn configure_networks(&mut self, instance: &Instance, policy: &Policy) {
        let ipv6 = self.template.2;
        self.template = (instance.clone(), policy.clone(), ipv6);
        let all = policy.networks.iter().map(|it| it.name).filter(|_| ipv6 == Ipv6Use::Alone);
        let saved = self.unopened.keys().filter_map(|id| id.network());
        let open = self.pools.keys().filter_map(|id| id.network());
        for name in all
            .chain(saved)
            .chain(open)
            .chain(policy.reserved_networks.iter().copied())
            .collect::<Vec<_>>()
        {
            self.network_mut(name).set_policy(policy.for_network(name, ipv6));
        }
    }

    /// A network's pool, which is made if there is none yet.
    pub(super) fn network_mut(&mut self, name: NetworkName) -> &mut Pool {
        let (id, (instance, policy, ipv6)) = (PoolId::Network(name), &self.template);
        let start = Start {
            seed: self.start.seed.wrapping_add((self.pools.len() as u64 + 1) << 32),
            ..self.start
        };
        let open = || {
            let pool = Pool::of_network(
                self.unopened.remove(&id),
                instance.clone(),
                policy.for_network(name, *ipv6),
                start,
            );
            Ipv4Pool { id, pool, activity: Activity::OnDemand }
        };
        &mut self.pools.entry(id).or_insert_with(open).pool
    }

    /// The networks that have a pool, in order.
    pub fn networks(&self) -> impl Iterator<Item = (NetworkName, &Pool)> {
        self.pools().filter_map(|(id, pool)| Some((id.network()?, pool)))
    }

    /// See [`share_slots`].
    pub(super) fn share_slots(&mut self, now: Millis) {
        let sharing = self.pools_mut().filter(|(id, _)| id.card().is_none());
        share_slots(&mut sharing.map(|(_, pool)| pool).collect::<Vec<_>>(), now);
    }

    /// A call of one pool may take a slot or a device index, so the next pool is told first.
    pub(super) fn plan(&mut self, now: Millis) -> Vec<Ec2Call> {
        let mut calls = Vec::new();
        self.share_slots(now);
        for id in self.pools.keys().copied().collect::<Vec<_>>() {
            if let Some(call) = self.pools.get_mut(&id).and_then(|pool| pool.plan(now)) {
                calls.push(call);
                self.share_slots(now);
            }
        }
        calls.extend(self.prefix.as_mut().and_then(|prefix| prefix.plan(now)));
        calls
    }

    pub(super) fn get(&self, id: SourceId) -> Option<&dyn AddressSource> {
        Some(match id {
            SourceId::Pool(pool) => self.pools.get(&pool)?,
            SourceId::Ipv6Prefix => self.prefix.as_ref()?,
            SourceId::EgressRange => self.egress.as_ref()?,
        })
    }

    pub(super) fn get_mut(&mut self, id: SourceId) -> Option<&mut dyn AddressSource> {
        Some(match id {
            SourceId::Pool(pool) => self.pools.get_mut(&pool)?,
            SourceId::Ipv6Prefix => self.prefix.as_mut()?,
            SourceId::EgressRange => self.egress.as_mut()?,
        })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &dyn AddressSource> {
        (self.pools.values().map(|pool| pool as &dyn AddressSource))
            .chain(self.prefix.iter().map(|prefix| prefix as _))
            .chain(self.egress.iter().map(|range| range as _))
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn AddressSource> {
        (self.pools.values_mut().map(|pool| pool as &mut dyn AddressSource))
            .chain(self.prefix.iter_mut().map(|prefix| prefix as _))
            .chain(self.egress.iter_mut().map(|range| range as _))
    }

    pub(super) fn complete(&mut self, answer: Ec2Answer, now: Millis) {
        let swept = if let Ec2Answer::Pool(id, Action::FindStrays { .. }, _) = answer {
            Some(id)
        } else {
            None
        };
        if let Some(source) = self.get_mut(answer.source()) {
            source.complete(answer, now);
        }
        if let Some(id) = swept {
            self.spare_enis_of_other_pools(id);
        }
        // After a boot, a network may have ENIs and neither pods nor a ledger.
        for name in
            self.pools().flat_map(|(_, pool)| pool.seen_networks()).copied().collect::<Vec<_>>()
        {
            self.network_mut(name);
        }
        self.share_slots(now);
    }

    /// A detached ENI that a pool's sweep has found may be on its way into another pool, or out.
    fn spare_enis_of_other_pools(&mut self, swept: PoolId) {
        let (own, others): (Vec<_>, Vec<_>) = self.pools_mut().partition(|(id, _)| *id == swept);
        let may_own =
            |pool: &Pool, eni: &EniId| pool.is_creating() || pool.ledger().eni(eni).is_some();
        for (_, own) in own {
            own.spare_strays(|eni| others.iter().any(|(_, pool)| may_own(pool, eni)));
        }
    }

    pub fn prefix(&self) -> Option<&Prefix> {
        self.prefix.as_ref().map(|prefix| &prefix.0)
    }

    /// The secondary ENI that has an IPv6 address in its prefix.
    pub(super) fn prefix_eni(&self, address: IpAddr) -> Option<&PrefixEni> {
        let mut all = self.prefix()?.elsewhere().iter();
        all.find(|&(&prefix, _)| IpNet::V6(prefix).contains(&address)).map(|(_, eni)| eni)
    }

    pub fn pools(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        self.pools.iter().map(|(&id, source)| (id, &source.pool))
    }

    pub(super) fn pools_mut(&mut self) -> impl Iterator<Item = (PoolId, &mut Pool)> {
        self.pools.iter_mut().map(|(&id, source)| (id, &mut source.pool))
    }

    pub(super) fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id).map(|source| &source.pool)
    }

    pub(super) fn pool_mut(&mut self, id: PoolId) -> Option<&mut Pool> {
        self.pools.get_mut(&id).map(|source| &mut source.pool)
    }

    /// The further network cards that have a pool, in order.
    pub fn cards(&self) -> impl Iterator<Item = (u32, &Pool)> {
        self.pools().filter_map(|(id, pool)| Some((id.card()?, pool)))
    }

    /// The ENIs on the default network card, as far as the main pool knows them.
    pub fn main_enis(&self) -> impl Iterator<Item = &Eni> {
        self.pool(PoolId::Main).into_iter().flat_map(|pool| pool.ledger().enis())
    }

    /// An ENI's index in the map of uplinks. Each card has an index for each of its slots.
    pub(super) fn uplink_index(&self, pool: PoolId, eni: &Eni) -> Option<u8> {
        let device = eni.device_index()?;
        let Some(card) = pool.card() else { return device.try_into().ok() };
        let slots = |pool: &Pool| pool.instance().limits.enis;
        let before = self.cards().filter(|(other, _)| *other < card).map(|(_, pool)| slots(pool));
        let index = u8::try_from(u32::from(FIRST_CARD_ENI) + before.sum::<u32>() + device).ok()?;
        (device < slots(self.pool(pool)?) && index < TRUNK_ENI).then_some(index)
    }

    /// The ENIs besides the primary whose links the agent must configure, each with its uplink index.
    pub fn secondary_enis(&self) -> impl Iterator<Item = (&Eni, u8)> {
        self.pools().flat_map(move |(id, pool)| {
            let secondary = pool.links().filter(|eni| eni.owner != Owner::Primary);
            secondary.filter_map(move |eni| Some((eni, self.uplink_index(id, eni)?)))
        })
    }

    /// The pools' addresses that no pod has, each with its ENI's uplink index.
    pub fn unused_addresses(&self) -> impl Iterator<Item = (Ipv4Addr, u8)> {
        self.pools().flat_map(move |(id, pool)| {
            pool.unused_addresses()
                .filter_map(move |(address, eni)| Some((address, self.uplink_index(id, eni)?)))
        })
    }
}
