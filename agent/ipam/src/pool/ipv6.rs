//! The figures of a node whose pods have only IPv6 addresses, and whose pool therefore stays empty.

use super::{EniState, EniSummary, Pool, Room, Summary};
use crate::{Limit, Millis, Owner, PrimaryEni, capacity::IPV6_PODS};

impl<T> Pool<T> {
    /// `used` counts the pods.
    pub fn ipv6_room(&self, used: u32) -> Room {
        let host_network = self.load.host_network;
        let by_profile = (self.policy.max_pods)
            .map(|pods| (pods.saturating_sub(host_network), Limit::MaxPods { pods, host_network }));
        let (capacity, limit) = by_profile
            .filter(|&(pods, _)| pods < IPV6_PODS)
            .unwrap_or((IPV6_PODS, Limit::Ipv6Pods { pods: IPV6_PODS }));
        let kubelet_full = self.is_kubelet_full(used);
        Room { pods: capacity.saturating_sub(used), limit, used, capacity, kubelet_full }
    }

    pub fn ipv6_summary(&self, used: u32, now: Millis) -> Summary {
        let PrimaryEni { id, mac, address, subnet_id, subnet } = self.instance.primary.clone();
        let primary = EniSummary {
            id,
            mac,
            device_index: Some(0),
            address,
            subnet_id,
            subnet,
            owner: Owner::Primary,
            state: if self.is_primary_ready() { EniState::Ready } else { EniState::Attaching },
            used,
            cooling: 0,
            free: 0,
            slots: 0,
            addresses: Vec::new(),
            prefixes: Vec::new(),
        };
        let room = self.ipv6_room(used);
        Summary {
            total: used,
            used,
            cooling: 0,
            free: 0,
            room,
            enis: vec![primary],
            ..self.summary(now)
        }
    }
}
