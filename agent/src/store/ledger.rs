//! The formats of `ledger.json`, in which each address of the pool carries a record of the pod that
//! holds it, and of `ipv6.json`, which has the prefix and the pods without such an address.

use std::net::IpAddr;

use podlane_cni::protocol::{HostPort, PodName};
use podlane_ipam::{Claim, Key, Ledger, Mac, Millis};
use serde::{Deserialize, Serialize};

use crate::pod::{Addresses, EgressLink, Exceptions, Interface, Pod, Pods, Veth};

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
        } = self;
        let veth = Veth { link, host_ports, shaped, inherited_mac, exceptions, egress_link };
        let addresses = Addresses { first, second: second_address };
        pods.insert(name, Interface { key, addresses, since, veth });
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

impl Ipv6Ledger {
    pub fn of(claim: Claim, pods: &Pods) -> Self {
        let own =
            pods.interfaces().filter(|(_, interface)| interface.addresses.of_pool().is_none());
        let allocation = |(pod, interface): (_, &Interface)| Allocation {
            address: interface.addresses.first,
            key: interface.key.clone(),
            since: interface.since,
            record: Record::of((pod, interface)),
        };
        Self { claim, allocations: own.map(allocation).collect() }
    }

    /// Adds its pods to `pods`, and returns the rest of it.
    pub fn split(self, pods: &mut Pods) -> Claim {
        for Allocation { address, key, since, record } in self.allocations {
            record.add_to(pods, key, address, since);
        }
        self.claim
    }
}
