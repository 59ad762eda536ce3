//! Which subnets pods may use, and how much is left in them.

use std::collections::BTreeMap;

use super::{Pool, backoff::pause, census::Census};
use crate::{
    Amount, Limit, MINUTE, Millis, Network, Placement, SECOND, SubnetId, SubnetView, Subnets,
    capacity::PREFIX_SIZE,
    ledger::{Fragmented, Subnet, SubnetRole},
    tags,
};

/// A count older than this is renewed before the pool grows at leisure.
const COUNT_LIFETIME: Millis = 5 * MINUTE;

/// Each node that waits for a full subnet adds this much to the pause between two counts. Together
/// they then make about eight calls a second, of the twenty that EC2 allows an account.
const PAUSE_PER_WAITING_NODE: Millis = 160;

/// When the subnets were last counted, and when they may be again.
#[derive(Debug, Default)]
pub(super) struct SubnetScan {
    /// When EC2 was last asked, whether or not it answered.
    pub tried_at: Option<Millis>,
    /// Whether the ledger's subnets are all there are.
    pub complete: bool,
    /// Counts taken since the pool last grew.
    probes: u32,
    /// When to count again while pods wait, while the node has no room, and otherwise.
    next: [Millis; 3],
    /// The subnet that EC2 last found full, until the pool grows again.
    full: Option<SubnetId>,
}

/// How badly the node needs a full subnet to recover.
#[derive(Debug, Clone, Copy)]
pub(super) enum Need {
    PodsWait,
    NoRoom,
    BelowTarget,
}

impl SubnetScan {
    pub fn exhausted(&self) -> Option<Limit> {
        self.full.clone().map(|subnet| Limit::SubnetFull { subnets: vec![subnet] })
    }

    pub fn is_old(&self, now: Millis) -> bool {
        self.tried_at.is_none_or(|at| at + COUNT_LIFETIME <= now)
    }

    pub fn may_probe(&self, need: Need, now: Millis) -> bool {
        self.next[need as usize] <= now
    }

    pub fn deadlines(&self) -> [Millis; 2] {
        [self.next[Need::PodsWait as usize], self.next[Need::NoRoom as usize]]
    }

    pub fn tried(&mut self, waiting_nodes: Option<u32>, now: Millis, rng: &mut fastrand::Rng) {
        self.tried_at = Some(now);
        let share = PAUSE_PER_WAITING_NODE * Millis::from(waiting_nodes.unwrap_or(0));
        let without_room = if waiting_nodes.is_some() { 40 * SECOND } else { 2 * MINUTE };
        let pauses = [(SECOND, 8 * SECOND), (4 * SECOND, without_room), (4 * SECOND, 10 * MINUTE)];
        self.next = pauses
            .map(|(first, most)| now + pause(first.max(share), self.probes, most.max(share), rng));
        self.probes = self.probes.saturating_add(1);
    }

    pub fn grew(&mut self) {
        (self.probes, self.next, self.full) = (0, [0; 3], None);
    }
}

impl Pool {
    pub(super) fn subnet_role(&self, id: &SubnetId) -> SubnetRole {
        self.ledger.subnets.get(id).map(|subnet| subnet.role).unwrap_or_default()
    }

    /// The estimate of a subnet's free addresses. Without one, there is no reason not to try.
    pub(super) fn free_in(&self, id: &SubnetId) -> u32 {
        self.ledger.subnets.get(id).and_then(|subnet| subnet.free).unwrap_or(u32::MAX)
    }

    pub(super) fn fragmented(&self, id: &SubnetId) -> Option<Fragmented> {
        self.ledger.subnets.get(id)?.fragmented
    }

    /// The subnets that a new ENI may go in, the emptiest first.
    pub(super) fn candidate_subnets(&self) -> Vec<&SubnetId> {
        let own = &self.instance.primary.subnet_id;
        let known = &self.ledger.subnets;
        let mut candidates: Vec<_> = match &self.policy.placement {
            Placement::Node { discovery: true } => {
                let offered = known
                    .keys()
                    .filter(|&id| id != own && self.subnet_role(id) == SubnetRole::Offered);
                let own = (self.subnet_role(own) != SubnetRole::Withheld).then_some(own);
                own.into_iter().chain(offered).collect()
            }
            Placement::Custom { subnets, .. } if !subnets.is_empty() => subnets
                .iter()
                .filter(|id| !self.subnet_scan.complete || known.contains_key(id))
                .collect(),
            Placement::Node { .. } | Placement::Custom { .. } => vec![own],
            Placement::Network {
                network: Network { subnets: Subnets::Listed(listed), .. },
                ..
            } if !self.subnet_scan.complete => listed.iter().collect(),
            Placement::Network { network, .. } => known
                .iter()
                .filter(|(id, it)| network.subnets.include(id, &it.tags))
                .map(|(id, _)| id)
                .collect(),
            Placement::AwaitingEniConfig => Vec::new(),
        };
        candidates.sort_by_key(|id| std::cmp::Reverse(self.free_in(id)));
        candidates
    }

    pub(super) fn free_in_subnets(&self) -> u32 {
        self.candidate_subnets().into_iter().map(|id| self.free_in(id)).fold(0, u32::saturating_add)
    }

    /// How many addresses the pool could still get, and what stops it there.
    pub(super) fn supply(&self, census: &Census<'_>, now: Millis) -> (u32, Limit) {
        let mut subnets = self.candidate_subnets();
        let whole = |id: &&SubnetId| self.fragmented(id).is_none();
        let prefixes = self.uses_prefixes() && subnets.iter().any(whole);
        let by_limits = self.growth(census, if prefixes { PREFIX_SIZE } else { 1 }, now);

        // Empty slots draw on their ENI's subnet. A new ENI also takes an address for itself.
        let mut in_subnets = 0_u32;
        let open = census.enis.iter().filter(|eni| eni.suits && eni.open_slots > 0);
        let open: Vec<_> = open.map(|eni| &eni.eni.subnet_id).collect();
        if self.vacant_eni_slots(now) == 0 && !open.is_empty() {
            subnets.clear();
        }
        subnets.extend(&open);
        subnets.sort_unstable();
        subnets.dedup();
        for id in &subnets {
            let free = self.free_in(id).saturating_sub((!open.contains(id)).into());
            in_subnets = in_subnets.saturating_add(free);
        }

        // A network's subnets are not lacking before EC2 has been asked for their tags.
        let is_unscanned = self.network().is_some() && self.subnet_scan.tried_at.is_none();
        if by_limits <= in_subnets || is_unscanned {
            let addresses = census.used + census.cooling + census.free + by_limits;
            return (by_limits, self.size_limit(addresses));
        }
        let limit = if self.policy.placement == Placement::AwaitingEniConfig {
            Limit::NoEniConfig
        } else if subnets.is_empty() {
            self.lack_of_subnets()
        } else {
            Limit::SubnetFull { subnets: subnets.into_iter().cloned().collect() }
        };
        (in_subnets, limit)
    }

    pub(super) fn absorb_subnets(&mut self, views: Vec<SubnetView>) {
        let cluster = self.policy.housekeeping.cluster_name.as_deref();
        let subnets = views.into_iter().map(|view| {
            let role = role(&view, cluster);
            let fragmented = self.fragmented(&view.id);
            let tags = if self.network().is_some() { view.tags } else { BTreeMap::new() };
            (view.id, Subnet { free: Some(view.free), role, fragmented, tags })
        });
        self.ledger.subnets = subnets.collect();
        self.subnet_scan.complete = true;
    }

    /// Notes that `taken` addresses have left the subnet, or come back to it if negative.
    pub(super) fn note_taken(&mut self, id: &SubnetId, taken: i64) {
        if let Some(free) = self.ledger.subnets.get_mut(id).and_then(|s| s.free.as_mut()) {
            *free = u32::try_from(i64::from(*free) - taken).unwrap_or(0);
        }
    }

    pub(super) fn note_granted(&mut self, id: &SubnetId, amount: Amount) {
        self.note_taken(id, amount.addresses().into());
        self.subnet_scan.grew();
        if let (Amount::Prefixes(_), Some(subnet)) = (amount, self.ledger.subnets.get_mut(id)) {
            subnet.fragmented = None;
        }
    }

    /// EC2 grants all of a request or nothing, so the next one asks for half as much.
    pub(super) fn note_refused(&mut self, id: &SubnetId, amount: Amount, now: Millis) {
        let subnet = self.ledger.subnets.entry(id.clone()).or_default();
        match amount {
            Amount::Addresses(asked) => {
                subnet.free = Some(asked / 2);
                self.subnet_scan.full = Some(id.clone());
            }
            Amount::Prefixes(1) => {
                let since = subnet.fragmented.map_or(now, |fragmented| fragmented.since);
                let retry_at = now + (now - since).clamp(5 * SECOND, 5 * MINUTE);
                subnet.fragmented = Some(Fragmented { since, retry_at });
            }
            // Find out whether there is even one.
            Amount::Prefixes(_) => {
                subnet.fragmented.get_or_insert(Fragmented { since: now, retry_at: now });
            }
        }
    }
}

fn role(subnet: &SubnetView, cluster: Option<&str>) -> SubnetRole {
    let mut reserved_for =
        subnet.tags.keys().filter_map(|key| key.strip_prefix(tags::SUBNET_CLUSTER)).peekable();
    let open_to_us =
        reserved_for.peek().is_none() || reserved_for.any(|name| Some(name) == cluster);
    match subnet.tags.get(tags::SUBNET_ROLE).map(|value| value.trim()) {
        Some("0") => SubnetRole::Withheld,
        Some(_) if open_to_us => SubnetRole::Offered,
        _ => SubnetRole::Untagged,
    }
}
