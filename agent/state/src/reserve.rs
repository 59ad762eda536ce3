//! The addresses that a full node keeps from ordinary pods, for DaemonSets and critical pods.

use std::collections::{BTreeMap, BTreeSet};

use podlane_ipam::{Load, Millis, Room};

use super::Configuration;
use crate::cluster::PodFacts;

/// For how long a DaemonSet's place is kept after its pod has gone.
const REPLACEMENT_WAIT: Millis = 30_000;

#[derive(Default)]
pub struct Reserve {
    /// The DaemonSets that have a pod here, and do not tolerate the taint.
    daemon_sets: BTreeSet<String>,
    /// Those whose pod has gone, and until when each is waited for.
    awaited: BTreeMap<String, Millis>,
    /// The DaemonSets' and the critical pods that are bound to the node and have no address yet.
    arriving: usize,
}

impl Reserve {
    /// `pods` are those that are bound to the node, each with whether it has been given an address.
    pub fn observe<'a>(
        &mut self,
        pods: impl Iterator<Item = (&'a PodFacts, bool)> + Clone,
        taint_key: &str,
        now: Millis,
    ) {
        let hindered = pods.clone().filter(|(pod, _)| !pod.tolerates(taint_key));
        let present: BTreeSet<_> = hindered.filter_map(|(pod, _)| pod.daemon_set.clone()).collect();
        let gone = self.daemon_sets.difference(&present);
        self.awaited.extend(gone.map(|set| (set.clone(), now + REPLACEMENT_WAIT)));
        self.awaited.retain(|set, &mut until| now < until && !present.contains(set));
        self.daemon_sets = present;
        let unserved = pods.filter(|(pod, is_served)| pod.awaits_address && !is_served);
        self.arriving =
            unserved.filter(|(pod, _)| pod.is_critical || pod.daemon_set.is_some()).count();
    }

    pub fn awaits_daemon_set(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.awaited.values().copied().min()
    }

    /// Nothing is kept where the scheduler knows the node's real room, because there it makes way
    /// for such pods by itself.
    pub fn size(&self, configuration: &Configuration, room: &Room, load: Load) -> u32 {
        let (settings, all) = (&configuration.settings().capacity, room.used + room.pods);
        let is_overbooked =
            load.kubelet_max_pods.is_some_and(|most| most > all + load.host_network);
        if !(is_overbooked && settings.taint && settings.return_pods && !settings.advertise) {
            return 0;
        }
        let promised = u32::try_from(self.awaited.len() + self.arriving).unwrap_or(all);
        settings.reserve.min(all / 4) + promised
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{NOW, configuration, inventory};

    fn size(reserve: &Reserve, yaml: &str, kubelet: u32) -> u32 {
        let configuration = configuration(yaml);
        let load = Load { kubelet_max_pods: Some(kubelet), host_network: 2, ..Load::default() };
        reserve.size(&configuration, &inventory(&configuration).room(NOW), load)
    }

    #[test]
    fn an_address_is_kept_only_where_the_scheduler_cannot_know_the_room() {
        for (yaml, kubelet, kept) in [
            ("{}", 110, 1),
            ("{}", 29, 0),
            ("capacity: {advertise: true}", 110, 0),
            ("capacity: {returnPods: false}", 110, 0),
            ("capacity: {reserve: 99}", 110, 6),
            ("pool: {maxIps: 3}", 110, 0),
        ] {
            assert_eq!(size(&Reserve::default(), yaml, kubelet), kept, "{yaml}");
        }
    }

    #[test]
    fn a_daemon_set_keeps_its_place_until_its_next_pod_has_an_address_but_not_for_ever() {
        let pod = PodFacts {
            daemon_set: Some("logs".into()),
            awaits_address: true,
            ..PodFacts::default()
        };
        let tolerant = PodFacts {
            daemon_set: Some("any".into()),
            tolerated: vec![String::new()],
            ..PodFacts::default()
        };
        let mut reserve = Reserve::default();
        let mut observe = |pods: &[(&PodFacts, bool)], now| {
            reserve.observe(pods.iter().copied(), "full", now);
            (reserve.awaits_daemon_set(), size(&reserve, "{}", 110))
        };
        assert_eq!(observe(&[(&pod, true), (&tolerant, true)], 0), (false, 1));
        assert_eq!(observe(&[], 1), (true, 2));
        assert_eq!(observe(&[(&pod, false)], 2), (false, 2));
        assert_eq!(observe(&[(&pod, true)], 3), (false, 1));
        assert_eq!(observe(&[], 4), (true, 2));
        assert_eq!(observe(&[], 4 + REPLACEMENT_WAIT), (false, 1));
    }
}
