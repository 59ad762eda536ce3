//! PodIdentities: the small objects in which each node tells all others who has its addresses.
//!
//! kubelet reports an address too late, and leaves out those of further network cards. A whole Pod is
//! also ten times as large. A node's objects are named `NODE.SLOT`, and a slot is used again by later
//! pods, because the API server adds `managedFields` to every object that it creates.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_messages::workload::Workload;
use podlane_policy::{NamedPort, parse_address};
use serde::{Deserialize, Deserializer, Serialize};

use crate::cluster::watch::{Collection, Name};

pub const API_VERSION: &str = "podlane.io/v1";
pub const KIND: &str = "PodIdentity";
pub const PATH: &str = "/apis/podlane.io/v1/podidentities";
/// Its value is the uid of the Node.
pub const NODE_LABEL: &str = "podlane.io/node";

pub fn collection() -> Collection {
    Collection::at(KIND, PATH.to_owned())
}

/// The object's `spec`. A vacant slot has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    #[serde(flatten)]
    pub pod: Description,
    /// When the pod got its addresses, in Unix seconds.
    pub since: i64,
}

/// All that network policy can see of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub namespace: String,
    pub name: String,
    /// Empty for a pod that the API server has never described.
    pub uid: String,
    #[serde(deserialize_with = "readable_addresses")]
    pub addresses: Vec<IpAddr>,
    /// The index of its first veth, which tells this sandbox from the pod's last.
    pub veth: u32,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<NamedPort>,
    /// Only reports use it.
    #[serde(flatten)]
    pub workload: Option<Workload>,
}

/// The label by which an identity is found from its first address of a family.
fn address_label(address: IpAddr) -> (&'static str, String) {
    match address {
        IpAddr::V4(address) => ("podlane.io/ipv4", address.to_string()),
        IpAddr::V6(address) => ("podlane.io/ipv6", format!("{:032x}", address.to_bits())),
    }
}

/// The label selectors that find the identities with these addresses.
pub fn selectors_for(addresses: &[IpAddr]) -> Vec<String> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (key, value) in addresses.iter().copied().map(address_label) {
        values.entry(key).or_default().push(value);
    }
    values.into_iter().map(|(key, values)| format!("{key} in ({})", values.join(","))).collect()
}

impl Description {
    pub fn address_labels(&self) -> BTreeMap<&'static str, String> {
        self.addresses.iter().rev().copied().map(address_label).collect()
    }
}

/// The schema cannot say exactly what an address is, and one node's mistake must not stop the others.
fn readable_addresses<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<IpAddr>, D::Error> {
    Ok(Vec::<String>::deserialize(list)?.iter().filter_map(|text| parse_address(text)).collect())
}

/// What each of a node's objects holds.
pub type Slots = BTreeMap<Name, Option<Identity>>;

pub fn is_slot_of(node: &str, object: &str) -> bool {
    object.rsplit_once('.').is_some_and(|(owner, _)| owner == node)
}

/// The writes that make `slots` hold the `wanted` pods. A pod replaces the last holder of its
/// addresses in one write, so that no two objects of a node claim an address for longer than a round.
pub fn plan_writes(node: &str, slots: &Slots, wanted: &[Description], now: i64) -> Slots {
    let mut missing: BTreeSet<_> = wanted.iter().collect();
    let mut is_right = |held: &Identity| missing.remove(&held.pod);
    let spare = slots.iter().filter(|(_, held)| !held.as_ref().is_some_and(&mut is_right));
    let mut spare: Slots = spare.map(|(name, held)| (name.clone(), held.clone())).collect();
    let (mut writes, mut homeless) = (Slots::new(), Vec::new());
    for pod in missing {
        let overlaps =
            |held: &Identity| held.pod.addresses.iter().any(|it| pod.addresses.contains(it));
        match take_slot(&mut spare, |held| held.is_some_and(overlaps)) {
            Some((name, held)) => {
                let same =
                    held.filter(|held| (&held.pod.uid, held.pod.veth) == (&pod.uid, pod.veth));
                let since = same.map_or(now, |held| held.since);
                writes.insert(name, Some(Identity { pod: pod.clone(), since }));
            }
            None => homeless.push(pod),
        }
    }
    let mut unused = (0..).map(|slot| Name::from(format!("{node}.{slot}")));
    for pod in homeless {
        let outdated = take_slot(&mut spare, |held| held.is_some());
        let name = outdated.or_else(|| spare.pop_first()).map(|(name, _)| name);
        let name = name.or_else(|| unused.find(|name| !slots.contains_key(name)));
        writes.extend(name.map(|name| (name, Some(Identity { pod: pod.clone(), since: now }))));
    }
    writes.extend(spare.into_iter().filter_map(|(name, held)| held.map(|_| (name, None))));
    writes
}

fn take_slot(
    slots: &mut Slots,
    is_meant: impl Fn(Option<&Identity>) -> bool,
) -> Option<(Name, Option<Identity>)> {
    slots.extract_if(.., |_, held| is_meant(held.as_ref())).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: u32, address: u8, role: u8) -> Description {
        Description {
            uid: uid.to_string(),
            veth: uid,
            addresses: vec![[10, 0, 0, address].into()],
            labels: [("role".to_owned(), role.to_string())].into(),
            ..Description::default()
        }
    }

    #[test]
    fn a_relabelled_pod_keeps_its_age_and_its_successor_takes_its_slot() {
        let slots = plan_writes("n", &Slots::new(), &[pod(1, 1, 0), pod(2, 2, 0)], 100);
        let after = |second| {
            let writes = plan_writes("n", &slots, &[pod(1, 1, 0), second], 200).into_iter();
            writes.map(|(name, held)| (name.to_string(), held.unwrap().since)).collect::<Vec<_>>()
        };
        assert_eq!(after(pod(2, 2, 0)), []);
        assert_eq!(after(pod(2, 2, 1)), [("n.1".to_owned(), 100)]);
        assert_eq!(after(pod(3, 2, 0)), [("n.1".to_owned(), 200)]);
    }

    #[test]
    fn whichever_writes_fail_no_address_is_claimed_twice_and_the_slots_stay_few() {
        let (mut random, mut slots) = (fastrand::Rng::with_seed(1), Slots::new());
        let mut running = BTreeMap::new();
        for round in 0..2000 {
            let address = random.u8(..8);
            if random.bool() {
                running.insert(address, pod(round, address, random.u8(..2)));
            } else {
                running.remove(&address);
            }
            let wanted: Vec<_> = running.values().cloned().collect();
            let is_healthy = random.bool();
            let writes = plan_writes("n", &slots, &wanted, round.into()).into_iter();
            slots.extend(writes.filter(|_| is_healthy || random.bool()));
            let mut held: Vec<_> = slots.values().flatten().map(|it| it.pod.clone()).collect();
            held.sort_by_key(|pod| pod.addresses.clone());
            assert!(held.windows(2).all(|pair| pair[0].addresses != pair[1].addresses));
            assert!(!is_healthy || held == wanted, "round {round}");
            assert!(slots.len() <= 9, "{} slots for 8 addresses", slots.len());
        }
    }

    #[test]
    fn text_that_is_no_address_does_not_make_an_identity_unreadable() {
        let text = r#"{"namespace": "a", "name": "b", "since": 1, "addresses": ["x", "10.0.0.1"]}"#;
        let read: Identity = serde_json::from_str(text).unwrap();
        assert_eq!(read.pod.addresses, pod(0, 1, 0).addresses);
    }

    #[test]
    fn a_node_whose_name_begins_with_anothers_has_slots_of_its_own() {
        assert!(is_slot_of("a.b", "a.b.7") && !is_slot_of("a", "a.b.7"));
    }
}
