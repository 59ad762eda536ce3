//! Interfaces on a network's ENIs, and what a network without room means for the node.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use podlane_cni_types::protocol::PodName;
use podlane_ipam::{
    Cause, Key, LabelsUnknown, Limit, Load, Millis, Network, NetworkName, Owner, Room, Summary,
};
use podlane_messages::report::Placement;

use super::{Inventory, PoolId, Shortfall, source::SourceId};
use crate::{
    cluster::View,
    pod::{Addresses, Carrier, Interface, Veth},
};

impl Inventory {
    /// Gives `key` an interface on a network's ENI. It gets no egress address, since that would leave by the primary ENI.
    pub fn allocate_in_network(
        &mut self,
        network: NetworkName,
        (key, name, veth): (&Key, Option<PodName>, Veth),
        now: Millis,
    ) -> Result<(), Shortfall> {
        let (families, source) = (self.ip_family(), SourceId::Pool(PoolId::Network(network)));
        self.sources.network_mut(network);
        self.sources.share_slots(now);
        let offers = self.collect_offers(families.has_ipv4().then_some(source), key, now)?;
        let beside = offers.first().and_then(|(_, offer)| offer.eni.as_ref());
        let pool = self.sources.network_mut(network);
        if !families.has_ipv4()
            && let Room { pods: 0, limit, .. } = pool.room(now)
        {
            return Err(Shortfall::Refuse(Cause::Limit(limit)));
        }
        let ipv6 = families
            .has_ipv6()
            .then(|| pool.pick_ipv6(beside, now).map(IpAddr::V6))
            .transpose()
            .map_err(Shortfall::Wait)?;
        let mut given = self.accept_offers(offers, key, now);
        given.extend(ipv6);
        let (addresses, carrier) = (
            Addresses { first: given[0], second: given.get(1).copied() },
            Carrier::Network(network),
        );
        self.insert(name, Interface { key: key.clone(), addresses, since: now, veth, carrier });
        Ok(())
    }

    fn network_of(
        &self,
        namespace: &str,
        view: &View,
    ) -> Result<Option<NetworkName>, LabelsUnknown> {
        Network::of(&self.policy.networks, namespace, view.namespace_labels(namespace))
    }

    pub fn placement(&self, pod: &PodName, interface: &Interface, view: &View) -> Placement {
        let own = interface.carrier.network();
        let is_outdated = || {
            let pool = self.sources.pool(PoolId::Network(own?))?;
            Some(pool.is_outdated(pool.ledger().eni(self.eni_id(interface)?)?))
        };
        match self.network_of(&pod.namespace, view) {
            _ if is_outdated() == Some(true) => Placement::Outdated,
            Ok(wanted) if wanted == own => Placement::Current,
            Ok(_) => Placement::Outdated,
            Err(LabelsUnknown) => Placement::Unknown,
        }
    }

    /// The IPv6 prefixes of the networks' ENIs.
    pub fn network_prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.network_enis().filter_map(|eni| Some(eni.ipv6_prefix?.into()))
    }

    /// The attached ENIs of all networks.
    pub fn network_enis(&self) -> impl Iterator<Item = &podlane_ipam::Eni> {
        self.sources
            .networks()
            .flat_map(|(_, pool)| pool.links())
            .filter(|eni| eni.owner != Owner::Primary)
    }

    /// Tells a network's pool of its pods' IPv6 addresses, after one of those pods has come or gone.
    pub(super) fn note_ipv6_addresses(&mut self, network: NetworkName) {
        let own = self.pods.interfaces().filter(|(_, it)| it.carrier.network() == Some(network));
        let all = own.flat_map(|(_, it)| it.addresses.all());
        let addresses = all
            .filter_map(|it| if let IpAddr::V6(address) = it { Some(address) } else { None })
            .collect();
        self.sources.network_mut(network).set_ipv6_addresses(addresses);
    }

    /// `arriving` has each network's waiting ADDs, and its pods that are bound to the node and have no address yet.
    pub fn set_network_loads(&mut self, arriving: &BTreeMap<NetworkName, (u32, u32)>, now: Millis) {
        let open = self.sources.networks().map(|(name, _)| name);
        for name in open.chain(arriving.keys().copied()).collect::<Vec<_>>() {
            let (waiting, expected) = arriving.get(&name).copied().unwrap_or_default();
            self.sources.network_mut(name).set_load(Load {
                waiting,
                expected,
                reserve: 0,
                ..self.load
            });
        }
        self.sources.share_slots(now);
        for (name, pool) in self.sources.networks() {
            if pool.pending() > 0 || self.closures.is_full(name) {
                self.closures.note(name, (pool.pending(), pool.room(now).pods), now);
            }
        }
        self.closures.expire(now);
    }

    /// Whether the node has lately had no room for a network's pod.
    pub fn has_full_network(&self) -> bool {
        self.closures.has_full_network()
    }

    /// Keeps the node open for the unschedulable pods that it has an address for.
    pub fn note_unschedulable_pods(&mut self, view: &View, now: Millis) {
        let mut verdicts = BTreeMap::new();
        let mut has_room = |namespace: &str| {
            // A pod whose network is not known may be of any.
            let Ok(network) = self.network_of(namespace, view) else { return true };
            *verdicts.entry(network).or_insert_with(|| {
                !network.is_some_and(|it| self.closures.is_full(it))
                    && self.room_in(network, now).pods > 0
            })
        };
        let pods = view.unschedulable.as_ref().filter(|_| self.has_full_network());
        let uids = pods.map(|pods| {
            pods.values()
                .filter(|pod| has_room(&pod.namespace))
                .map(|pod| pod.uid.clone())
                .collect()
        });
        self.closures.set_waiting_pods(uids, now);
    }

    /// How many more pods of a network the node can give an address. `None` stands for the ordinary ENIs.
    pub fn room_in(&self, network: Option<NetworkName>, now: Millis) -> Room {
        let pool = network.and_then(|name| self.sources.pool(PoolId::Network(name)));
        self.closed_without_encryption(
            pool.map_or_else(|| self.ordinary_room(now), |pool| pool.room(now)),
        )
    }

    /// The room that the scheduler is to go by.
    pub fn room(&self, now: Millis) -> Room {
        let mut room = self.room_in(None, now);
        for (_, pool) in self.sources.networks() {
            room.used += pool.pods();
            if self.uses_pool() {
                let most = self
                    .policy
                    .max_pods
                    .map_or(u32::MAX, |it| it.saturating_sub(self.load.host_network));
                room.capacity = (room.capacity + pool.capacity_of_own_enis()).min(most);
            }
        }
        match self.closures.cause(now).filter(|_| room.pods > 0) {
            Some(name) => Room { pods: 0, limit: self.room_in(Some(name), now).limit, ..room },
            None => room,
        }
    }

    /// The limit that keeps every pod off the node, if the setting `encryption` does.
    pub fn lack_of_encryption(&self) -> Option<Limit> {
        let instance_type = || self.instance.instance_type.clone();
        (self.policy.requires_encryption && !self.instance.encrypts())
            .then(|| Limit::Unencrypted { instance_type: instance_type() })
    }

    fn closed_without_encryption(&self, room: Room) -> Room {
        let Some(limit) = self.lack_of_encryption() else { return room };
        Room { pods: 0, limit, ..room }
    }

    /// The figures of each network that has a pod or an ENI here. The primary ENI, which its pool sees, is left out.
    pub fn network_summaries(&self, now: Millis) -> BTreeMap<NetworkName, Summary> {
        let mut all: BTreeMap<_, _> =
            self.sources.networks().map(|(name, pool)| (name, pool.summary(now))).collect();
        for summary in all.values_mut() {
            summary.enis.retain(|eni| eni.owner != Owner::Primary);
        }
        all.retain(|name, it| {
            !it.enis.is_empty()
                || it.used > 0
                || it.trouble.is_some()
                || self.closures.is_full(*name)
        });
        all
    }
}
