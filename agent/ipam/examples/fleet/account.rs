//! What all nodes share: EC2's rate limits and latencies, kubelet's retries, and the statistics.

use std::collections::BTreeMap;

use fastrand::Rng;
use podlane_ipam::{Api, Millis};

use crate::SECOND;

pub struct Account {
    pub rng: Rng,
    /// For each API, when its token bucket will be full again.
    full_at: BTreeMap<Api, Millis>,
    /// The start of the measurement. Earlier calls and pods are not counted.
    from: Millis,
    /// Mutating calls that EC2 carried out.
    pub granted: u64,
    /// Mutating calls that it throttled.
    pub throttled: u64,
    pub failed_adds: u64,
    /// The failed ADDs during which none of the node's calls was throttled.
    pub failed_unthrottled: u64,
    /// The time from each pod's first ADD until it had an address, or was deleted without one.
    pub waits: Vec<Millis>,
}

impl Account {
    pub fn new(seed: u64, from: Millis) -> Self {
        let (rng, full_at) = (Rng::with_seed(seed), BTreeMap::new());
        Self {
            rng,
            full_at,
            from,
            granted: 0,
            throttled: 0,
            failed_adds: 0,
            failed_unthrottled: 0,
            waits: Vec::new(),
        }
    }

    /// Makes a call, and says how long it takes, or `None` if it is throttled.
    pub fn call(&mut self, api: Api, now: Millis) -> Option<Millis> {
        let (burst, per_second, latency) = match api {
            Api::AttachNetworkInterface => (50, 5, 1000..2000),
            Api::DetachNetworkInterface => (50, 5, 300..700),
            Api::CreateNetworkInterface => (100, 5, 500..1000),
            _ if api.mutates() => (100, 5, 300..700),
            _ => (100, 20, 100..300),
        };
        let full_at = self.full_at.entry(api).or_default();
        let after = now.max(*full_at) + SECOND / per_second;
        let granted = after - now <= burst * SECOND / per_second;
        // No pool starts the measured hour with a backlog.
        if granted && now >= self.from {
            *full_at = after;
        }
        if api.mutates() && now >= self.from {
            *if granted { &mut self.granted } else { &mut self.throttled } += 1;
        }
        granted.then(|| self.rng.u64(latency))
    }

    /// Returns the time from an attach call's reply until the link carries traffic.
    pub fn hot_plug(&mut self) -> Millis {
        self.rng.u64(2 * SECOND..4 * SECOND)
    }

    /// Counts a failed ADD, and says when kubelet tries again.
    pub fn add_failed(&mut self, throttled: bool, now: Millis) -> Millis {
        self.failed_unthrottled += u64::from(now >= self.from && !throttled);
        self.failed_adds += u64::from(now >= self.from);
        now + self.rng.u64(10 * SECOND..15 * SECOND)
    }

    pub fn waited(&mut self, since: Millis, now: Millis) {
        if since >= self.from {
            self.waits.push(now - since);
        }
    }
}
