//! The formats of `ledger.json`, in which each address of the pool carries a record of the pod that
//! holds it, of `ipv6.json`, which has the prefix and the pods that have only an address of that, and of
//! `carriers.json`, which has the trunk, the further network cards, and the interfaces on either.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_cni::protocol::{HostPort, PodName};
use podlane_ipam::{Claim, Key, Ledger, Mac, Millis};
use serde::{Deserialize, Serialize};

use crate::{
    pod::{Addresses, Carrier, EgressLink, Exceptions, Interface, Pod, Pods, Veth},
    state::{Inventory, Saved, Trunk},
};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    name: Option<PodName>,
    link: String,
    host_ports: Vec<HostPort>,
    shaped: bool,
    inherited_mac: Option<Mac>,
    exceptions: Exceptions,
    #[serde(skip_serializing_if = "Option::is_none")]
    second_address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    egress_link: Option<EgressLink>,
    #[serde(skip_serializing_if = "Carrier::is_shared")]
    carrier: Carrier,
}

impl Record {
    fn of((pod, interface): (&Pod, &Interface)) -> Self {
        let Veth { link, host_ports, shaped, inherited_mac, exceptions, egress_link } =
            interface.veth.clone();
        let (name, second_address) = (pod.name.clone(), interface.addresses.second);
        Self {
            name,
            link,
            host_ports,
            shaped,
            inherited_mac,
            exceptions,
            second_address,
            egress_link,
            carrier: interface.carrier.clone(),
        }
    }

    fn add_to(self, pods: &mut Pods, key: Key, first: IpAddr, since: Millis) {
        let Self {
            name,
            link,
            host_ports,
            shaped,
            inherited_mac,
            exceptions,
            second_address,
            egress_link,
            carrier,
        } = self;
        let veth = Veth { link, host_ports, shaped, inherited_mac, exceptions, egress_link };
        let addresses = Addresses { first, second: second_address };
        pods.insert(name, Interface { key, addresses, since, veth, carrier });
    }
}

/// Adds the ledger's pods to `pods`, and returns the rest of it.
pub fn split(stored: &Ledger<Record>, pods: &mut Pods) -> Ledger<()> {
    for (address, held) in stored.allocations() {
        held.record.clone().add_to(pods, held.key.clone(), address.into(), held.since);
    }
    stored.with_records(|_| ())
}

pub fn join(addresses: &Ledger<()>, pods: &Pods) -> Ledger<Record> {
    addresses.with_records(|held| pods.get(&held.key).map(Record::of).unwrap_or_default())
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ipv6Ledger {
    claim: Claim,
    allocations: Vec<Allocation>,
}

#[derive(Serialize, Deserialize)]
struct Allocation {
    address: IpAddr,
    key: Key,
    since: Millis,
    record: Record,
}

impl Allocation {
    fn list(pods: &Pods, is_meant: impl Fn(&Interface) -> bool) -> Vec<Self> {
        let allocation = |(pod, interface): (_, &Interface)| Self {
            address: interface.addresses.first,
            key: interface.key.clone(),
            since: interface.since,
            record: Record::of((pod, interface)),
        };
        pods.interfaces().filter(|(_, interface)| is_meant(interface)).map(allocation).collect()
    }

    fn add_all(allocations: Vec<Self>, pods: &mut Pods) {
        for Self { address, key, since, record } in allocations {
            record.add_to(pods, key, address, since);
        }
    }
}

impl Ipv6Ledger {
    pub fn of(claim: Claim, pods: &Pods) -> Self {
        let is_own = |it: &Interface| it.carrier.is_shared() && it.of_pool().is_none();
        Self { claim, allocations: Allocation::list(pods, is_own) }
    }

    pub fn add_to(self, saved: &mut Saved) {
        Allocation::add_all(self.allocations, &mut saved.pods);
        saved.claim = self.claim;
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CarrierLedger {
    trunk: Option<Trunk>,
    cards: BTreeMap<u32, Ledger<()>>,
    allocations: Vec<Allocation>,
}

impl CarrierLedger {
    pub fn of(inventory: &Inventory) -> Self {
        Self {
            trunk: inventory.trunking.trunk.clone(),
            cards: inventory
                .cards
                .pools()
                .map(|(card, pool)| (card, pool.ledger().clone()))
                .collect(),
            allocations: Allocation::list(inventory.pods(), |it| !it.carrier.is_shared()),
        }
    }

    pub fn add_to(self, saved: &mut Saved) {
        Allocation::add_all(self.allocations, &mut saved.pods);
        (saved.trunk, saved.cards) = (self.trunk, self.cards);
    }
}
