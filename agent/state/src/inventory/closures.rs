//! Closes a node that has had no room for a network's pod.
//!
//! The scheduler knows nothing of networks, and would send the same pods back at once. Only a taint stops it, and that
//! stops every pod. So the node opens again for any other pod that the scheduler can place nowhere: one full network,
//! or its tenant, keeps nobody else from running.

use std::{collections::BTreeMap, sync::Arc};

use podlane_ipam::{Millis, NetworkName};

const CLOSURE: Millis = 5 * 60_000;
/// For how long the node stays open for one pod. One that does not come by then is unschedulable for another reason.
const OPENING: Millis = 30_000;

#[derive(Default)]
pub(super) struct Closures {
    /// The networks that have had no room, and until when that counts.
    full: BTreeMap<NetworkName, Millis>,
    /// The uids of the unschedulable pods that would get an address here, each with the end of its opening. Absent
    /// while those pods are not known.
    openings: Option<BTreeMap<Arc<str>, Millis>>,
}

impl Closures {
    pub fn is_full(&self, network: NetworkName) -> bool {
        self.full.contains_key(&network)
    }

    pub fn has_full_network(&self) -> bool {
        !self.full.is_empty()
    }

    /// `pending` pods of the network are on their way to an address, and there is `room` for so many.
    pub fn note(&mut self, network: NetworkName, (pending, room): (u32, u32), now: Millis) {
        if pending > room {
            self.full.insert(network, now + CLOSURE);
        } else if pending < room {
            self.full.remove(&network);
        }
    }

    pub fn expire(&mut self, now: Millis) {
        self.full.retain(|_, until| now < *until);
    }

    pub fn set_waiting_pods(&mut self, uids: Option<Vec<Arc<str>>>, now: Millis) {
        let known = self.openings.take().unwrap_or_default();
        let with_end = |uid| {
            let end = known.get(&uid).copied().unwrap_or(now + OPENING);
            (uid, end)
        };
        self.openings = uids.map(|uids| uids.into_iter().map(with_end).collect());
    }

    /// The network for whose sake the node takes no new pod, if there is one.
    pub fn cause(&self, now: Millis) -> Option<NetworkName> {
        let is_open = self.openings.as_ref()?.values().any(|&end| now < end);
        self.full.keys().next().copied().filter(|_| !is_open)
    }

    pub fn next_deadline(&self, now: Millis) -> Option<Millis> {
        let openings = self.openings.iter().flat_map(BTreeMap::values).filter(|&&end| now < end);
        self.full.values().chain(openings).copied().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_network_closes_the_node_only_while_no_other_pod_is_known_to_need_it() {
        let (mut closures, pci) = (Closures::default(), "pci".parse().unwrap());
        closures.note(pci, (1, 0), 0);
        let mut is_closed = |waiting: Option<&[&str]>, now| {
            closures.expire(now);
            closures.set_waiting_pods(
                waiting.map(|uids| uids.iter().map(|&it| it.into()).collect()),
                now,
            );
            closures.cause(now) == Some(pci)
        };
        assert!(!is_closed(None, 0));
        assert!(is_closed(Some(&[]), 1));
        assert!(!is_closed(Some(&["a"]), 2));
        assert!(is_closed(Some(&["a"]), 2 + OPENING), "it has had its chance");
        assert!(!is_closed(Some(&["a", "b"]), 3 + OPENING));
        assert!(is_closed(Some(&["a"]), 4 + OPENING));
        assert!(!is_closed(Some(&["a"]), CLOSURE));
    }
}
