//! How full each subnet is, and how many more pods fit in each zone.

use std::{cmp::Reverse, collections::BTreeMap};

use ipnet::Ipv4Net;
use podlane_ipam::Summary;
use serde::Serialize;

/// AWS keeps a subnet's first four addresses, and its last.
const RESERVED: u32 = 5;

#[derive(Serialize)]
pub struct Subnet {
    pub zone: String,
    /// Not known for a subnet in which no node has an ENI yet.
    pub range: Option<Ipv4Net>,
    pub free: u32,
    /// How long ago EC2 gave that count.
    pub age_seconds: u64,
}

impl Subnet {
    /// The share of its addresses that are taken, by podlane or by anything else.
    pub fn used_percent(&self) -> Option<u32> {
        let size = 1_u32.checked_shl(32 - u32::from(self.range?.prefix_len()))?;
        let usable = size.saturating_sub(RESERVED);
        (usable.saturating_sub(self.free) * 100).checked_div(usable)
    }
}

/// Each subnet by its id, with the most recent count that a node has. `pools` gives each pool's zone.
pub fn subnets(pools: &[(&str, &Summary)]) -> BTreeMap<String, Subnet> {
    let enis = pools.iter().flat_map(|(_, pool)| &pool.enis);
    let ranges: BTreeMap<_, _> = enis.map(|eni| (&eni.subnet_id, eni.subnet)).collect();
    let mut oldest_first = pools.to_vec();
    oldest_first.sort_by_key(|(_, pool)| Reverse(pool.subnets_age_seconds));
    let mut subnets = BTreeMap::new();
    for (zone, pool) in oldest_first {
        let age_seconds = pool.subnets_age_seconds.unwrap_or_default();
        for (id, &free) in &pool.subnets {
            let range = ranges.get(id).copied();
            subnets.insert(id.to_string(), Subnet { zone: zone.into(), range, free, age_seconds });
        }
    }
    subnets
}

/// Each node counts a subnet's free addresses as its own, so the nodes' room cannot just be added
/// up. Together they can use the spare addresses that they hold, and each free address once.
pub fn zones(
    pools: &[(&str, &Summary)],
    subnets: &BTreeMap<String, Subnet>,
) -> BTreeMap<String, u32> {
    let mut certain_and_wanted = BTreeMap::<&str, (u32, u32)>::new();
    for (zone, pool) in pools {
        let room = pool.room.pods;
        // A pool that names no subnet, as in IPv6, does not compete for addresses.
        let own = if pool.subnets.is_empty() { room } else { room.min(pool.free + pool.cooling) };
        let (certain, wanted) = certain_and_wanted.entry(zone).or_default();
        *certain += own;
        *wanted += room - own;
    }
    let free_in = |zone: &str| -> u32 {
        subnets.values().filter(|subnet| subnet.zone == zone).map(|subnet| subnet.free).sum()
    };
    certain_and_wanted
        .into_iter()
        .map(|(zone, (certain, wanted))| (zone.to_owned(), certain + wanted.min(free_in(zone))))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// It holds two spare addresses.
    fn pool(room: u32, subnet: &str, free_in_subnet: u32, age: u64) -> Summary {
        let pool = json!({
            "target": "adaptive", "prefix_delegation": false, "draining": false, "max_enis": 1,
            "total": 2, "used": 0, "cooling": 0, "free": 2, "lost": [], "reserved": [],
            "room": {
                "pods": room, "used": 0, "capacity": room, "kubelet_full": false,
                "limit": {"limit": "max_ips", "addresses": room},
            },
            "subnets": {subnet: free_in_subnet}, "subnets_age_seconds": age,
            "enis": [{
                "id": "eni-01", "mac": "02:00:00:00:00:01", "address": "10.0.0.4",
                "subnet_id": subnet, "subnet": "10.0.0.0/27", "owner": "primary", "state": "ready",
                "used": 0, "cooling": 0, "free": 2, "slots": 2, "addresses": [], "prefixes": [],
            }],
        });
        serde_json::from_value(pool).unwrap()
    }

    #[test]
    fn a_zones_nodes_share_the_latest_count_of_its_free_addresses() {
        let (recent, stale, alone) = (
            pool(7, "subnet-01", 5, 1),
            pool(22, "subnet-01", 20, 900),
            pool(9, "subnet-02", 27, 1),
        );
        let pools = [("a", &recent), ("a", &stale), ("b", &alone)];
        let subnets = subnets(&pools);
        assert_eq!(
            subnets.values().map(Subnet::used_percent).collect::<Vec<_>>(),
            [Some(81), Some(0)]
        );
        assert_eq!(zones(&pools, &subnets), [("a".into(), 2 + 2 + 5), ("b".into(), 9)].into());
    }
}
