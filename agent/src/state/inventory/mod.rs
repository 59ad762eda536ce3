//! The node's pods, kept in step with the sources that their addresses come from.

mod carriers;

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use podlane_abi::IpFamily;
use podlane_cni::protocol::PodName;
use podlane_ipam::{
    Action, AddressTaken, Answer, Api, Cause, Claim, Instance, Ipv6Summary, Key, Ledger, Limit,
    Millis, Ownership, Policy, Pool, Prefix, PrefixCall, Room, Start, Summary, capacity::IPV6_PODS,
};
use serde::{Deserialize, Serialize};

use super::{Trunk, Trunking, cards::Cards};
use crate::{
    pod::{Addresses, Carrier, Exceptions, Interface, Pods, Source, Veth, egress_range},
    settings::IpFamilies,
};

/// Which addresses a new pod gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addressing {
    pub ip_family: IpFamilies,
    /// It also gets an egress address, in the family that it lacks.
    pub other_family_egress: bool,
}

impl Addressing {
    fn egress_family(self) -> Option<IpFamily> {
        let lacking = if self.ip_family.has_ipv4() { IpFamily::V6 } else { IpFamily::V4 };
        self.other_family_egress.then_some(lacking)
    }

    #[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
    pub(super) fn is_ipv4_alone(&self) -> bool {
        !self.needs_ipv6()
    }

    pub fn needs_ipv6(self) -> bool {
        self.ip_family.has_ipv6() || self.other_family_egress
    }
}

/// What an earlier agent has saved.
#[derive(Default)]
pub struct Saved {
    pub ledger: Option<Ledger<()>>,
    pub ownership: Ownership,
    pub claim: Claim,
    pub cards: BTreeMap<u32, Ledger<()>>,
    pub trunk: Option<Trunk>,
    pub pods: Pods,
}

/// Why an interface gets no addresses now.
#[derive(Debug)]
pub enum Shortfall {
    /// Ask again after the next event.
    Wait(Cause),
    Refuse(Cause),
}

impl Shortfall {
    fn unless_leased(answer: Answer) -> Result<IpAddr, Self> {
        match answer {
            Answer::Lease(lease) => Ok(lease.address.into()),
            Answer::Wait(cause) => Err(Self::Wait(cause)),
            Answer::Refuse(cause) => Err(Self::Refuse(cause)),
        }
    }
}

/// A call to EC2, on behalf of one source of addresses.
pub enum Ec2Call {
    /// For the default network card, or for the one that is given.
    Pool(Option<u32>, Action),
    Prefix(PrefixCall),
}

/// Which of the stored files are out of date.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub ledger: bool,
    pub ipv6: bool,
    pub carriers: bool,
}

pub struct Inventory {
    /// Addresses are taken from these three and given back only through the methods below. The pool
    /// stays idle on a node whose pods get no IPv4 address.
    pub pool: Pool<()>,
    pub prefix: Option<Prefix>,
    pub cards: Cards,
    pub trunking: Trunking,
    addressing: Addressing,
    pods: Pods,
    changes: Changes,
    /// Egress addresses are given out in turn, so that each rests for as long as it can.
    last_egress: Option<IpAddr>,
}

impl Inventory {
    pub fn new(
        Saved { ledger, ownership, claim, cards, trunk, mut pods }: Saved,
        addressing: Addressing,
        (instance, policy): (Instance, Policy),
        start: Start,
    ) -> Self {
        let provisions = policy.housekeeping.provisions;
        let prefix =
            addressing.ip_family.has_ipv6().then(|| Prefix::new(claim, provisions, start.seed));
        let mut cards = Cards::new(cards, start);
        cards.configure(&instance, &policy, false);
        let trunking = Trunking { trunk, ..Trunking::default() };
        let mut pool = Pool::new(ledger, instance, policy, start);
        pool.recall(ownership);
        // The pool starts afresh if the ledger is another instance's.
        pods.retain(|interface| {
            interface.of_pool().is_none_or(|own| pool.ledger().allocation(own).is_some())
        });
        Self {
            pool,
            prefix,
            cards,
            trunking,
            addressing,
            pods,
            changes: Changes::default(),
            last_egress: None,
        }
    }

    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    pub fn ip_family(&self) -> IpFamilies {
        self.addressing.ip_family
    }

    pub fn uses_pool(&self) -> bool {
        self.addressing.ip_family.has_ipv4()
    }

    /// The families that the datapath must carry. Pods may be left from other settings.
    pub fn families(&self) -> &'static [IpFamily] {
        let has_ipv6 = self.addressing.needs_ipv6() || self.pods.addresses().any(|it| it.is_ipv6());
        if has_ipv6 { &IpFamily::BOTH } else { &[IpFamily::V4] }
    }

    pub fn ipv6_prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.prefix.iter().flat_map(Prefix::prefixes).map(|&prefix| prefix.into())
    }

    /// What has changed since the last call, and so must be saved.
    pub fn take_changes(&mut self) -> Changes {
        self.changes.ledger |= self.pool.take_changed();
        self.changes.ipv6 |= self.prefix.as_mut().is_some_and(Prefix::take_changed);
        for pool in self.cards.pools_mut() {
            self.changes.carriers |= pool.take_changed();
        }
        std::mem::take(&mut self.changes)
    }

    /// See [`Pods::update_exceptions`].
    pub fn update_exceptions(&mut self, decide: impl Fn(&PodName) -> Option<Exceptions>) -> bool {
        let has_changed = self.pods.update_exceptions(decide);
        self.changes.ledger |= has_changed;
        self.changes.ipv6 |= has_changed && !self.uses_pool();
        self.changes.carriers |=
            has_changed && self.pods.interfaces().any(|(_, it)| !it.carrier.is_shared());
        has_changed
    }

    fn pool_of(&self, interface: &Interface) -> Option<&Pool<()>> {
        interface.carrier.card().map_or(Some(&self.pool), |card| self.cards.get(card))
    }

    /// Gives `key` an interface with all its addresses, or with none. Asking again changes nothing.
    pub fn allocate(
        &mut self,
        key: &Key,
        name: Option<PodName>,
        veth: Veth,
        now: Millis,
    ) -> Result<(), Shortfall> {
        if let Some((_, known)) = self.pods.get(key) {
            let waits_for_its_eni = known.of_pool().is_some();
            return if waits_for_its_eni { self.lease(key, now).map(drop) } else { Ok(()) };
        }
        // These two take nothing until the interface is recorded, so the pool is asked last.
        let is_taken = |address: std::net::Ipv6Addr| self.pods.has_address(address.into());
        let ipv6 = self.prefix.as_mut().map(|prefix| prefix.pick(is_taken)).transpose();
        let ipv6 = ipv6.map_err(Shortfall::Wait)?.map(IpAddr::from);
        let egress = self.addressing.egress_family().map(|it| self.pick_egress(it)).transpose()?;
        let addresses = match ipv6 {
            Some(first) if !self.uses_pool() => match self.room(now) {
                Room { pods: 0, limit, .. } => return Err(Shortfall::Refuse(Cause::Limit(limit))),
                _ => Addresses { first, second: egress },
            },
            _ => Addresses { first: self.lease(key, now)?, second: ipv6.or(egress) },
        };
        self.last_egress = egress;
        self.insert(
            name,
            Interface { key: key.clone(), addresses, since: now, veth, carrier: Carrier::Shared },
        );
        Ok(())
    }

    fn lease(&mut self, key: &Key, now: Millis) -> Result<IpAddr, Shortfall> {
        Shortfall::unless_leased(self.pool.allocate(key, (), now))
    }

    /// The first two addresses of the range are its own and, under aws-node, the pods' gateway's.
    fn pick_egress(&self, family: IpFamily) -> Result<IpAddr, Shortfall> {
        let range = egress_range(family);
        let usable = range.hosts().filter(|&address| address != range.network()).skip(1);
        let usable = usable.take(IPV6_PODS as usize);
        let later = usable.clone().filter(|&address| Some(address) > self.last_egress);
        let free = later.chain(usable).find(|&address| !self.pods.has_address(address));
        free.ok_or(Shortfall::Refuse(Cause::Limit(Limit::Ipv6Pods { pods: IPV6_PODS })))
    }

    fn insert(&mut self, name: Option<PodName>, interface: Interface) {
        self.note_change(&interface);
        self.pods.insert(name, interface);
    }

    fn note_change(&mut self, interface: &Interface) {
        *match interface.of_pool() {
            Some(_) => &mut self.changes.ledger,
            None if interface.carrier.is_shared() => &mut self.changes.ipv6,
            None => &mut self.changes.carriers,
        } = true;
    }

    /// Records an interface that a running pod already has.
    pub fn adopt(
        &mut self,
        name: Option<PodName>,
        interface: Interface,
        now: Millis,
    ) -> Result<(), AddressTaken> {
        let pool = match interface.carrier {
            Carrier::Shared => Some(&mut self.pool),
            Carrier::Card(card) => self.cards.get_mut(card),
            Carrier::Branch(_) => None,
        };
        if let Some((pool, address)) = pool.zip(interface.addresses.ipv4()) {
            pool.adopt(&interface.key, address, (), now)?;
        }
        self.insert(name, interface);
        Ok(())
    }

    /// Forgets an interface, and gives its addresses back. Returns them.
    pub fn release(&mut self, key: &Key, now: Millis) -> Option<Addresses> {
        let interface = self.pods.remove(key)?;
        for pool in self.cards.pools_mut().chain([&mut self.pool]) {
            pool.release(key, now);
        }
        self.note_change(&interface);
        Some(interface.addresses)
    }

    /// The keys of the interfaces for which `is_wanted` holds.
    pub fn keys_where(&self, is_wanted: impl Fn(&Interface) -> bool) -> Vec<Key> {
        let interfaces = self.pods.interfaces().filter(|(_, interface)| is_wanted(interface));
        interfaces.map(|(_, interface)| interface.key.clone()).collect()
    }

    /// The calls to start now, once what has changed is saved.
    pub fn plan(&mut self, now: Millis) -> Vec<Ec2Call> {
        let of_pool = self
            .uses_pool()
            .then(|| self.pool.plan(now))
            .flatten()
            .map(|action| Ec2Call::Pool(None, action));
        let of_cards = self
            .cards
            .plan(now)
            .into_iter()
            .map(|(card, action)| Ec2Call::Pool(Some(card), action));
        let of_prefix = self.prefix.as_mut().and_then(|prefix| prefix.plan(now));
        of_pool.into_iter().chain(of_cards).chain(of_prefix.map(Ec2Call::Prefix)).collect()
    }

    pub fn next_wake(&self, now: Millis) -> Millis {
        let of_pool = if self.uses_pool() { self.pool.next_wake(now) } else { Millis::MAX };
        let of_prefix = self.prefix.as_ref().and_then(Prefix::next_wake);
        // A call that is overdue is being held back, and is not worth waking for.
        of_pool
            .min(self.cards.next_wake(now))
            .min(of_prefix.filter(|&at| at > now).unwrap_or(Millis::MAX))
    }

    /// Has EC2 asked again, because somebody else has changed the instance's ENIs.
    pub fn doubt(&mut self, now: Millis) {
        self.cards.pools_mut().chain([&mut self.pool]).for_each(|pool| pool.doubt(now));
        self.prefix.iter_mut().for_each(|prefix| prefix.doubt(now));
    }

    /// Whether an ADD can succeed, as far as addresses go.
    pub fn can_serve(&self, now: Millis) -> bool {
        let has_ipv4 =
            if self.uses_pool() { self.pool.can_serve(now) } else { self.pool.is_primary_ready() };
        has_ipv4 && self.prefix.as_ref().is_none_or(|prefix| !prefix.prefixes().is_empty())
    }

    fn addresses_of_prefix(&self) -> impl Iterator<Item = IpAddr> {
        let shared = self.pods.interfaces().filter(|(_, interface)| interface.carrier.is_shared());
        let addresses = shared.flat_map(|(_, interface)| interface.addresses.all());
        addresses.filter(|&address| Source::of(address) == Source::Ipv6Prefix)
    }

    fn count_ipv6(&self) -> u32 {
        self.addresses_of_prefix().count().try_into().unwrap_or(u32::MAX)
    }

    pub fn room(&self, now: Millis) -> Room {
        let room = if self.uses_pool() {
            self.pool.room(now)
        } else {
            self.pool.ipv6_room(self.count_ipv6())
        };
        match self.prefix.as_ref().and_then(Prefix::trouble) {
            Some(Cause::Denied { api: api @ Api::AssignIpv6Addresses, .. }) => {
                Room { pods: 0, limit: Limit::Denied { api: *api }, ..room }
            }
            _ => room,
        }
    }

    pub fn summary(&self, now: Millis) -> Summary {
        let Some(prefix) = &self.prefix else { return self.pool.summary(now) };
        let used = self.count_ipv6();
        let mut summary = if self.uses_pool() {
            self.pool.summary(now)
        } else {
            self.pool.ipv6_summary(used, now)
        };
        let is_lost = |address: &IpAddr| {
            !prefix.prefixes().is_empty()
                && !self.ipv6_prefixes().any(|prefix| prefix.contains(address))
        };
        summary.lost.extend(self.addresses_of_prefix().filter(is_lost));
        Summary {
            room: self.room(now),
            trouble: prefix.trouble().cloned().or(summary.trouble),
            ipv6: Some(Ipv6Summary { prefixes: prefix.prefixes().to_vec(), used }),
            ..summary
        }
    }
}
