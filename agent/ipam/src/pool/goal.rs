//! How many addresses the pool should have.

use super::{Pool, census::Census};
use crate::{Cause, Millis, Target, capacity::PREFIX_SIZE, ledger::size};

/// The adaptive pool refills when fewer addresses than this are free.
pub(super) const LOW_WATER: u32 = 1;
/// What it keeps free on a quiet node.
const QUIET_SPARE: u32 = 2;
/// The most that it keeps free, however busy the node has been.
const MOST_SPARE: u32 = 8;
/// Its spare addresses are at most this fraction of what is left in the subnets.
const SUBNET_SHARE: u32 = 32;
/// An ENI takes longer to attach than a pod to start, so the adaptive pool attaches the next one
/// when fewer pods than this fit on those it has.
const ENI_LEAD: u32 = 4;
/// A node is usually launched because pods are waiting, and often with many others that share its
/// account's rate limits. For this many seconds, the adaptive pool therefore has a *head start*:
const HEAD_START_SECONDS: u64 = 300;
/// it holds this many ENIs' worth of addresses, used or not,
const HEAD_START_ENIS: u32 = 2;
/// of which at most this fraction of what is left in the subnets may be spare.
const HEAD_START_SHARE: u32 = 128;

/// The distance between the pool and its target, in addresses.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Goal {
    /// To ask for now.
    pub short: u32,
    /// The part of `short` that pods are waiting or about to ask for.
    pub needed: u32,
    /// Free addresses that may go back.
    pub surplus: u32,
    /// How many more pods the attached ENIs should be able to take.
    pub eni_lead: u32,
}

/// Bounds on the free addresses beyond those that pending pods will take.
struct Band {
    /// Below this the pool grows,
    low: u32,
    /// up to this,
    refill: u32,
    /// and above this it shrinks.
    high: u32,
}

impl Band {
    fn exactly(spare: u32) -> Self {
        Self { low: spare, refill: spare, high: spare }
    }
}

impl Pool {
    pub(super) fn target(&self) -> Target {
        let is_unused_network = self.network().is_some()
            && !self.is_reserved()
            && self.pods() + self.load.pending() == 0;
        if self.load.draining || is_unused_network {
            Target::WarmIps(0)
        } else {
            self.policy.target
        }
    }

    pub(super) fn goal(&self, census: &Census<'_>, now: Millis) -> Goal {
        if self.is_ipv6_alone() {
            return Goal::default();
        }
        let allowance = self.pod_allowance(census).map_or(u32::MAX, |(pods, _)| pods);
        let pending = if self.has_only_adapters() { 0 } else { self.load.pending().min(allowance) };
        // No more pods can come than kubelet admits, but one that is here is always served.
        let admitted = (self.load.kubelet_max_pods)
            .map_or(u32::MAX, |most| most.saturating_sub(self.other_pods() + census.used));
        let ceiling = admitted.min(allowance).max(pending);
        let minimum = if self.load.draining { 0 } else { self.policy.minimum_ips };
        let floor = minimum.saturating_sub(census.used + census.cooling);
        let wanted = |spare: u32| (pending + spare).max(floor).min(ceiling);

        let band = self.band(census, now);
        let short = if census.free < wanted(band.low) {
            self.rounded_up(wanted(band.refill) - census.free, census).min(ceiling - census.free)
        } else {
            0
        };
        let mut surplus = census.free.saturating_sub(wanted(band.high));
        if let Target::WarmPrefixes(prefixes) = self.target() {
            let blocks = census.enis.iter().filter(|eni| eni.suits).flat_map(|eni| &eni.blocks);
            let idle: u32 = blocks.filter(|b| b.is_idle()).map(|b| size(b.range)).sum();
            surplus = surplus.min(idle.saturating_sub((prefixes * PREFIX_SIZE).min(ceiling)));
        }
        let leads = self.target() == Target::Adaptive
            && self.network().is_none()
            && self.spare_allowance() >= MOST_SPARE;
        let lead = ENI_LEAD.min(self.instance.limits.slots_per_eni() / 3);
        Goal {
            short,
            needed: pending.saturating_sub(census.free),
            surplus,
            eni_lead: if leads { (pending + lead).min(ceiling) } else { 0 },
        }
    }

    fn band(&self, census: &Census<'_>, now: Millis) -> Band {
        match self.target() {
            Target::WarmIps(addresses) => Band::exactly(addresses),
            Target::WarmEnis(enis) => Band::exactly(enis * self.instance.limits.slots_per_eni()),
            Target::WarmPrefixes(prefixes) => Band::exactly(prefixes * PREFIX_SIZE),
            Target::Adaptive => {
                let history = &self.ledger.history;
                let most = self.spare_allowance().clamp(LOW_WATER, MOST_SPARE);
                let arrivals = history.recent_arrivals(now) + self.load.pending();
                let refill = (QUIET_SPARE + arrivals / 2).min(most);
                let below_peak = history.peak().saturating_sub(census.used + census.cooling);
                let slack = if history.is_empty() { 0 } else { QUIET_SPARE };
                let high = (below_peak + QUIET_SPARE + slack).clamp(refill, most);
                let (wanted, kept) = self.head_start(census, now);
                Band {
                    low: LOW_WATER.max(wanted),
                    refill: refill.max(wanted),
                    high: high.max(kept),
                }
            }
        }
    }

    /// How many spare addresses a node that has just been launched asks for, and how many it keeps.
    fn head_start(&self, census: &Census<'_>, now: Millis) -> (u32, u32) {
        let ends_at = self.instance.launched_at.map_or(0, |at| at + HEAD_START_SECONDS);
        if self.unix_seconds(now) >= ends_at || self.network().is_some() {
            return (0, 0);
        }
        let whole = HEAD_START_ENIS * self.instance.limits.slots_per_eni();
        let share = self.free_in_subnets() / HEAD_START_SHARE;
        let taken = census.used + census.cooling + self.load.pending();
        // What it takes lowers its share, which must not make it give that back at once.
        (whole.saturating_sub(taken).min(share), whole.min(2 * share))
    }

    /// This node's fair share of what is left in its subnets.
    fn spare_allowance(&self) -> u32 {
        self.free_in_subnets() / SUBNET_SHARE
    }

    /// A warm ENI target fills whole ENIs. So does the adaptive pool while EC2 throttles it, if the
    /// subnet can afford that: calls are then scarcer than addresses.
    fn rounded_up(&self, short: u32, census: &Census<'_>) -> u32 {
        let mut open = census.enis.iter().filter(|eni| eni.suits).map(|eni| eni.open_slots);
        let rest = open.find(|&slots| slots > 0).unwrap_or(self.instance.limits.slots_per_eni());
        let throttled = matches!(self.trouble, Some((_, Cause::Throttled { .. })));
        match self.target() {
            Target::WarmEnis(_) => short.max(rest),
            Target::Adaptive if throttled => short.max(rest.min(self.spare_allowance())),
            _ => short,
        }
    }
}
