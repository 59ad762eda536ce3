//! The node's pods, kept in step with the sources that their addresses come from.

mod capacity;
mod carriers;
mod closures;
mod egress;
mod networks;
mod pool;
mod prefix;
mod source;
mod sources;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use podlane_abi::IpFamily;
use podlane_cni_types::protocol::PodName;
use podlane_ipam::{
    AddressTaken, Cause, Claim, ImdsListing, Instance, Key, Ledger, Load, Millis, Ownership,
    Policy, Prefix, Room, Start,
};
use serde::{Deserialize, Serialize};

pub use self::source::{Ec2Answer, Ec2Call, PoolId, Shortfall};
use self::{
    source::{Offer, SourceId},
    sources::AddressSources,
};
use super::{Trunk, Trunking};
use crate::{
    pod::{Addresses, Carrier, Exceptions, Interface, Pods, Veth},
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

    /// The sources of an ordinary pod's first address, and of its second if it has one.
    fn sources(self) -> impl DoubleEndedIterator<Item = SourceId> {
        let all = [
            (SourceId::Pool(PoolId::Main), self.ip_family.has_ipv4()),
            (SourceId::Ipv6Prefix, self.ip_family.has_ipv6()),
            (SourceId::EgressRange, self.other_family_egress),
        ];
        all.into_iter().filter_map(|(source, is_used)| is_used.then_some(source))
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
    pub pools: BTreeMap<PoolId, Ledger>,
    pub ownership: Ownership,
    pub claim: Claim,
    pub trunk: Option<Trunk>,
    pub pods: Pods,
}

pub struct Inventory {
    sources: AddressSources,
    pub trunking: Trunking,
    addressing: Addressing,
    instance: Instance,
    policy: Policy,
    load: Load,
    is_primary_ready: bool,
    pods: Pods,
    closures: closures::Closures,
    /// The pods or the trunk have changed since the ledger was last saved.
    is_changed: bool,
}

impl Inventory {
    pub fn new(
        Saved { pools, ownership, claim, trunk, mut pods }: Saved,
        addressing: Addressing,
        (instance, policy): (Instance, Policy),
        start: Start,
    ) -> Self {
        let sources =
            AddressSources::new((pools, ownership, claim), addressing, (&instance, &policy), start);
        // The pool starts afresh if the ledger is another instance's.
        if let Some(pool) = sources.pool(PoolId::Main) {
            pods.retain(|interface| {
                interface.of_pool().is_none_or(|own| pool.ledger().allocation(own).is_some())
            });
        }
        let networks: BTreeSet<_> =
            pods.interfaces().filter_map(|(_, it)| it.carrier.network()).collect();
        let mut inventory = Self {
            sources,
            trunking: Trunking { trunk, ..Trunking::default() },
            addressing,
            instance,
            policy,
            load: Load::default(),
            is_primary_ready: false,
            pods,
            closures: closures::Closures::default(),
            is_changed: true,
        };
        for network in networks {
            inventory.note_ipv6_addresses(network);
        }
        inventory
    }

    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    pub fn sources(&self) -> &AddressSources {
        &self.sources
    }

    pub fn ip_family(&self) -> IpFamilies {
        self.addressing.ip_family
    }

    /// Whether new pods get IPv4 addresses.
    pub fn uses_pool(&self) -> bool {
        self.addressing.ip_family.has_ipv4()
    }

    /// The families that the datapath must carry. Pods may be left from other settings.
    pub fn families(&self) -> &'static [IpFamily] {
        let has_ipv6 = self.addressing.needs_ipv6() || self.pods.addresses().any(|it| it.is_ipv6());
        if has_ipv6 { &IpFamily::BOTH } else { &[IpFamily::V4] }
    }

    pub fn ipv6_prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.sources.prefix().into_iter().flat_map(Prefix::prefixes).map(|&prefix| prefix.into())
    }

    /// Applies the profile's policy. With `multi_nic`, each further network card gets a pool.
    pub fn configure(&mut self, instance: &Instance, policy: &Policy, multi_nic: bool) {
        self.policy.clone_from(policy);
        self.instance.features = instance.features;
        self.sources.configure(instance, policy, multi_nic && self.uses_pool());
    }

    /// `on_cards` counts only the pods that ask for every network card.
    pub fn set_load(&mut self, load: Load, on_cards: Load) {
        self.load = load;
        for (id, pool) in self.sources.pools_mut().filter(|(id, _)| id.network().is_none()) {
            pool.set_load(if id == PoolId::Main { load } else { on_cards });
        }
    }

    /// Says which addresses the host's own links have.
    pub fn set_host_addresses(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        if let Some(pool) = self.sources.pool_mut(PoolId::Main) {
            pool.set_host_addresses(addresses);
        }
    }

    /// Whether the ledger has changed since the last call, and so must be saved.
    pub fn take_changed(&mut self) -> bool {
        let is_changed = mem::take(&mut self.is_changed);
        self.sources.all_mut().fold(is_changed, |any, source| source.take_changed() || any)
    }

    /// See [`podlane_ipam::Pool::take_ownership`].
    pub fn take_ownership(&mut self) -> Option<Ownership> {
        self.sources.pool_mut(PoolId::Main)?.take_ownership()
    }

    /// See [`Pods::update_exceptions`].
    pub fn update_exceptions(&mut self, decide: impl Fn(&PodName) -> Option<Exceptions>) -> bool {
        let has_changed = self.pods.update_exceptions(decide);
        self.is_changed |= has_changed;
        has_changed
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
            // An adopted pod waits until EC2 has said which ENI has its address.
            let pool = known
                .addresses
                .ipv4()
                .filter(|_| known.carrier.card().is_none())
                .and(PoolId::of(&known.carrier))
                .map(SourceId::Pool);
            return self.collect_offers(pool, key, now).map(drop);
        }
        self.sources.share_slots(now);
        // The pool is asked last, since its answer costs the most.
        let mut offers = self.collect_offers(self.addressing.sources().rev(), key, now)?;
        offers.reverse();
        // A pool applies the profile's limit on pods, and the prefix does not.
        if !self.uses_pool()
            && let Room { pods: 0, limit, .. } = self.room_in(None, now)
        {
            return Err(Shortfall::Refuse(Cause::Limit(limit)));
        }
        let given = self.accept_offers(offers, key, now);
        let addresses = Addresses { first: given[0], second: given.get(1).copied() };
        let carrier = Carrier::Shared;
        self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        Ok(())
    }

    /// Asks each of these sources that the node has for an address, and takes none.
    fn collect_offers(
        &mut self,
        sources: impl IntoIterator<Item = SourceId>,
        key: &Key,
        now: Millis,
    ) -> Result<Vec<(SourceId, Offer)>, Shortfall> {
        let mut offers = Vec::new();
        for id in sources {
            if let Some(source) = self.sources.get_mut(id) {
                offers.push((id, source.offer(key, &self.pods, now)?));
            }
        }
        Ok(offers)
    }

    fn accept_offers(
        &mut self,
        offers: Vec<(SourceId, Offer)>,
        key: &Key,
        now: Millis,
    ) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        for (id, offer) in offers {
            if let Some(source) = self.sources.get_mut(id) {
                addresses.push(offer.address);
                source.accept(key, offer, now);
            }
        }
        addresses
    }

    fn insert(&mut self, name: Option<PodName>, interface: Interface) {
        self.is_changed = true;
        let network = interface.carrier.network();
        self.pods.insert(name, interface);
        if let Some(network) = network {
            self.note_ipv6_addresses(network);
        }
    }

    /// Records an interface that a running pod already has.
    pub fn adopt(
        &mut self,
        name: Option<PodName>,
        interface: Interface,
        now: Millis,
    ) -> Result<(), AddressTaken> {
        if let Some(network) = interface.carrier.network() {
            self.sources.network_mut(network);
        }
        for address in interface.addresses.all() {
            let id = SourceId::of(&interface.carrier, address);
            if let Some(source) = id.and_then(|id| self.sources.get_mut(id)) {
                source.adopt(&interface.key, address, now)?;
            }
        }
        self.insert(name, interface);
        Ok(())
    }

    /// Forgets an interface, and gives its addresses back. Returns them.
    pub fn release(&mut self, key: &Key, now: Millis) -> Option<Addresses> {
        let interface = self.pods.remove(key)?;
        self.sources.all_mut().for_each(|source| source.release(key, now));
        if let Some(network) = interface.carrier.network() {
            self.note_ipv6_addresses(network);
        }
        self.is_changed = true;
        Some(interface.addresses)
    }

    /// The keys of the interfaces for which `is_wanted` holds.
    pub fn keys_where(&self, is_wanted: impl Fn(&Interface) -> bool) -> Vec<Key> {
        let interfaces = self.pods.interfaces().filter(|(_, interface)| is_wanted(interface));
        interfaces.map(|(_, interface)| interface.key.clone()).collect()
    }

    /// The calls to start now, once what has changed is saved.
    pub fn plan(&mut self, now: Millis) -> Vec<Ec2Call> {
        self.sources.plan(now)
    }

    pub fn complete(&mut self, answer: Ec2Answer, now: Millis) {
        self.sources.complete(answer, now);
    }

    pub fn next_wake(&self, now: Millis) -> Millis {
        self.sources
            .all()
            .filter_map(|source| source.next_wake(now))
            .chain(self.closures.next_deadline(now))
            .min()
            .unwrap_or(Millis::MAX)
    }

    pub fn compare_with_imds(&mut self, listing: &ImdsListing, now: Millis) {
        self.sources.all_mut().for_each(|source| source.compare_with_imds(listing, now));
    }

    /// Has EC2 asked again, because somebody else has changed the instance's ENIs.
    pub fn schedule_describe(&mut self, now: Millis) {
        self.sources.all_mut().for_each(|source| source.schedule_describe(now));
    }
}
