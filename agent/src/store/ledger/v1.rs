//! Reads version 1 of the ledger, which was three files.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use podlane_cni::protocol::PodName;
use podlane_ipam::{Claim, Key, Ledger, Millis};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    pod::{Addresses, Carrier, Interface, Pods, Veth},
    state::{PoolId, Saved, Trunk},
};

pub const IPV6_FILE: &str = "ipv6.json";
pub const CARRIERS_FILE: &str = "carriers.json";

/// `ledger.json`: the main pool's ledger, in which each allocation also describes its pod.
pub struct MainFile {
    ledger: Ledger,
    holders: BTreeMap<Ipv4Addr, Holder>,
}

impl MainFile {
    pub fn parse(content: &Value) -> serde_json::Result<Self> {
        Ok(Self {
            ledger: Deserialize::deserialize(content)?,
            holders: Deserialize::deserialize(&content["allocations"])?,
        })
    }
}

/// `ipv6.json`: the prefix, and the pods that have no IPv4 address.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Ipv6File {
    claim: Claim,
    allocations: Vec<Allocation>,
}

/// `carriers.json`: the trunk, the further network cards' ledgers, and the interfaces on either.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CarriersFile {
    trunk: Option<Trunk>,
    cards: BTreeMap<u32, Ledger>,
    allocations: Vec<Allocation>,
}

#[derive(Deserialize)]
struct Allocation {
    address: IpAddr,
    #[serde(flatten)]
    holder: Holder,
}

/// The interface that holds an address.
#[derive(Deserialize)]
struct Holder {
    key: Key,
    since: Millis,
    record: Record,
}

#[derive(Deserialize)]
struct Record {
    name: Option<PodName>,
    second_address: Option<IpAddr>,
    #[serde(default)]
    carrier: Carrier,
    #[serde(flatten)]
    veth: Veth,
}

pub fn import(main: Option<MainFile>, ipv6: Ipv6File, carriers: CarriersFile) -> Saved {
    let (ledger, holders) = main.map(|main| (main.ledger, main.holders)).unzip();
    let of_main = holders.into_iter().flatten();
    let of_main = of_main.map(|(address, holder)| Allocation { address: address.into(), holder });
    let mut pods = Pods::default();
    for allocation in ipv6.allocations.into_iter().chain(of_main).chain(carriers.allocations) {
        let Holder { key, since, record } = allocation.holder;
        let Record { name, second_address, carrier, veth } = record;
        let addresses = Addresses { first: allocation.address, second: second_address };
        pods.insert(name, Interface { key, addresses, since, veth, carrier });
    }
    let cards = carriers.cards.into_iter().map(|(card, ledger)| (PoolId::Card(card), ledger));
    Saved {
        pools: ledger.map(|ledger| (PoolId::Main, ledger)).into_iter().chain(cards).collect(),
        claim: ipv6.claim,
        trunk: carriers.trunk,
        pods,
        ..Saved::default()
    }
}
