//! The format of `ledger.json`, in which each address carries a record of the pod that holds it.

use podlane_cni::protocol::{HostPort, PodName};
use podlane_ipam::{Ledger, Mac};
use serde::{Deserialize, Serialize};

use crate::pod::{Exceptions, Interface, Pods, Veth};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    name: Option<PodName>,
    link: String,
    host_ports: Vec<HostPort>,
    shaped: bool,
    inherited_mac: Option<Mac>,
    exceptions: Exceptions,
}

pub fn split(stored: &Ledger<Record>) -> (Ledger<()>, Pods) {
    let mut pods = Pods::default();
    for (address, held) in stored.allocations() {
        let Record { name, link, host_ports, shaped, inherited_mac, exceptions } =
            held.record.clone();
        let veth = Veth { link, host_ports, shaped, inherited_mac, exceptions };
        pods.insert(name, Interface::from_pool(held.key.clone(), address, veth));
    }
    (stored.with_records(|_| ()), pods)
}

pub fn join(addresses: &Ledger<()>, pods: &Pods) -> Ledger<Record> {
    addresses.with_records(|held| {
        pods.get(&held.key).map_or_else(Record::default, |(pod, interface)| {
            let Veth { link, host_ports, shaped, inherited_mac, exceptions } =
                interface.veth.clone();
            Record { name: pod.name.clone(), link, host_ports, shaped, inherited_mac, exceptions }
        })
    })
}
