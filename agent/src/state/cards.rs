//! A pool for each network card but the default one. It holds only what pods ask for.

use std::{collections::BTreeMap, net::Ipv4Addr};

use podlane_abi::{FIRST_CARD_ENI, TRUNK_ENI};
use podlane_ipam::{
    Action, Eni, EniId, Instance, Ledger, Load, Millis, Outcome, Owner, Policy, Pool, Reply, Start,
    Summary,
};

pub struct Cards {
    pools: BTreeMap<u32, Pool<()>>,
    /// The ledgers of cards that have no pool yet.
    saved: BTreeMap<u32, Ledger<()>>,
    start: Start,
}

impl Cards {
    pub fn new(saved: BTreeMap<u32, Ledger<()>>, start: Start) -> Self {
        Self { pools: BTreeMap::new(), saved, start }
    }

    /// A card keeps the pool that it has had, so that its ENIs are given back.
    pub fn configure(&mut self, instance: &Instance, policy: &Policy, is_on: bool) {
        let policy = policy.for_other_card();
        for card in instance.other_cards.iter().map(|card| card.index) {
            if let Some(pool) = self.pools.get_mut(&card) {
                pool.set_policy(policy.clone());
            } else if let Some(instance) =
                instance.on_card(card).filter(|_| is_on || self.saved.contains_key(&card))
            {
                let start = Start { seed: self.start.seed ^ (u64::from(card) + 1), ..self.start };
                self.pools.insert(
                    card,
                    Pool::new(self.saved.remove(&card), instance, policy.clone(), start),
                );
            }
        }
    }

    pub fn pools(&self) -> impl Iterator<Item = (u32, &Pool<()>)> {
        self.pools.iter().map(|(&card, pool)| (card, pool))
    }

    pub fn pools_mut(&mut self) -> impl Iterator<Item = &mut Pool<()>> {
        self.pools.values_mut()
    }

    pub fn get(&self, card: u32) -> Option<&Pool<()>> {
        self.pools.get(&card)
    }

    pub fn get_mut(&mut self, card: u32) -> Option<&mut Pool<()>> {
        self.pools.get_mut(&card)
    }

    /// `waiting` and `expected` count only the pods that ask for every card.
    pub fn set_load(&mut self, waiting: u32, expected: u32) {
        self.pools_mut()
            .for_each(|pool| pool.set_load(Load { waiting, expected, ..Load::default() }));
    }

    /// An ENI's place in the map of uplinks. Each card has a place for each of its slots.
    pub fn place_of(&self, card: u32, eni: &Eni) -> Option<u8> {
        let before = self.pools.range(..card).map(|(_, pool)| pool.instance().limits.enis);
        let index = eni.device_index().filter(|&index| {
            Some(index) < self.get(card).map(|pool| pool.instance().limits.enis)
        })?;
        let place = u32::from(FIRST_CARD_ENI) + before.sum::<u32>() + index;
        place.try_into().ok().filter(|&place| place < TRUNK_ENI)
    }

    /// The ENIs whose links the agent must configure, each with its place.
    pub fn links(&self) -> impl Iterator<Item = (&Eni, u8)> {
        self.pools().flat_map(move |(card, pool)| {
            let own = pool.links().filter(|eni| eni.owner != Owner::Primary);
            own.filter_map(move |eni| Some((eni, self.place_of(card, eni)?)))
        })
    }

    pub fn unused_addresses(&self) -> impl Iterator<Item = (Ipv4Addr, u8)> {
        self.pools().flat_map(move |(card, pool)| {
            pool.unused_addresses()
                .filter_map(move |(address, eni)| Some((address, self.place_of(card, eni)?)))
        })
    }

    /// A card that no pod uses costs no call. The default card's pool looks for all cards' leaks.
    pub fn plan(&mut self, now: Millis) -> Vec<(u32, Action)> {
        let mut calls = Vec::new();
        for (&card, pool) in self.pools.iter_mut().filter(|(_, pool)| !pool.is_dormant()) {
            let mut action = pool.plan(now);
            if let Some(sweep) = action.take_if(|it| matches!(it, Action::FindStrays { .. })) {
                pool.complete(&sweep, Ok(Reply::Strays(Vec::new())), now);
                action = pool.plan(now);
            }
            calls.extend(action.map(|action| (card, action)));
        }
        calls
    }

    pub fn next_wake(&self, now: Millis) -> Millis {
        let active = self.pools.values().filter(|pool| !pool.is_dormant());
        active.map(|pool| pool.next_wake(now)).min().unwrap_or(Millis::MAX)
    }

    pub fn complete(&mut self, card: u32, action: &Action, mut outcome: Outcome, now: Millis) {
        let Some(pool) = self.pools.get_mut(&card) else { return };
        if let Ok(Reply::Enis(views)) = &mut outcome {
            // The primary ENI's addresses are the default card's.
            for view in views.iter_mut().filter(|view| view.id == pool.instance().primary.id) {
                view.blocks.clear();
            }
        }
        pool.complete(action, outcome, now);
    }

    /// Whether a detached ENI may be on its way onto a card, or off one.
    pub fn may_own(&self, eni: &EniId) -> bool {
        self.pools.values().any(|pool| pool.is_creating() || pool.ledger().eni(eni).is_some())
    }

    pub fn summaries(&self, now: Millis) -> BTreeMap<u32, Summary> {
        let summary = |pool: &Pool<()>| {
            let mut summary = pool.summary(now);
            summary.enis.retain(|eni| eni.owner != Owner::Primary);
            Summary { max_enis: summary.max_enis - 1, ..summary }
        };
        self.pools().map(|(card, pool)| (card, summary(pool))).collect()
    }
}
