//! A count of the pool at one moment, from which every decision is made.

use std::{cmp::Reverse, collections::BTreeMap};

use ipnet::Ipv4Net;

use super::Pool;
use crate::{
    Eni, EniId, Ledger, Limit, Millis, Owner, Placement,
    capacity::PREFIX_SIZE,
    count,
    ledger::{Block, Stage, SubnetRole, size},
};

pub(super) struct Census<'a> {
    /// Every ENI, in the order in which pods are packed onto them.
    pub enis: Vec<EniCount<'a>>,
    /// All pods, also those whose ENI is not known or takes no new ones.
    pub used: u32,
    /// These two count only the ENIs that take new pods, and include those that are not ready yet.
    pub cooling: u32,
    pub free: u32,
    /// Every address on an ENI that podlane manages, whatever its state.
    pub held: u32,
    /// Empty slots on the ENIs that take new pods.
    pub open_slots: u32,
}

pub(super) struct EniCount<'a> {
    pub eni: &'a Eni,
    /// Whether new pods may go here, now or once it is ready.
    pub suits: bool,
    pub ready: bool,
    pub blocks: Vec<BlockCount>,
    pub used: u32,
    pub cooling: u32,
    /// Zero unless the ENI suits.
    pub free: u32,
    pub open_slots: u32,
}

pub(super) struct BlockCount {
    pub range: Ipv4Net,
    pub used: u32,
    pub cooling: u32,
    pub free: u32,
    /// The operator's.
    pub reserved: u32,
}

impl BlockCount {
    /// Whether it could be given back.
    pub fn is_idle(&self) -> bool {
        self.free == size(self.range)
    }
}

impl EniCount<'_> {
    pub fn is_attached(&self) -> bool {
        matches!(self.eni.stage, Stage::Attached(_))
    }

    pub fn is_idle(&self) -> bool {
        self.used == 0 && self.cooling == 0 && self.blocks.iter().all(|block| block.reserved == 0)
    }
}

/// The addresses that are not free, as sorted numbers. A census asks about hundreds of blocks for
/// each ADD, and these are much quicker to search than the ledger.
struct Taken<'a> {
    used: Vec<u32>,
    reserved: Vec<u32>,
    resting: Vec<u32>,
    pods_by_eni: BTreeMap<&'a EniId, u32>,
}

impl<'a> Taken<'a> {
    fn of(ledger: &'a Ledger, now: Millis) -> Self {
        let mut pods_by_eni = BTreeMap::new();
        for eni in ledger.allocations.values().filter_map(|held| held.eni.as_ref()) {
            *pods_by_eni.entry(eni).or_default() += 1;
        }
        let resting = ledger.rested_at.iter().filter(|&(_, &at)| at > now);
        Self {
            used: ledger.allocations.keys().map(|address| address.to_bits()).collect(),
            reserved: ledger.reserved.iter().map(|address| address.to_bits()).collect(),
            resting: resting.map(|(address, _)| address.to_bits()).collect(),
            pods_by_eni,
        }
    }

    fn count_block(&self, range: Ipv4Net, state: Block) -> BlockCount {
        let (first, size) = (range.network().to_bits(), size(range));
        let within = |sorted: &[u32]| {
            let rest = &sorted[sorted.partition_point(|&address| address < first)..];
            count(rest.iter().take_while(|&&address| address - first < size))
        };
        let (used, reserved, resting) =
            (within(&self.used), within(&self.reserved), within(&self.resting));
        let unused = size - used - reserved;
        let (cooling, free) = match state {
            Block::Held => (resting, unused - resting),
            Block::Quarantined { .. } => (unused, 0),
            Block::Releasing => (0, 0),
        };
        BlockCount { range, used, cooling, free, reserved }
    }
}

impl Pool {
    pub(super) fn census(&self, now: Millis) -> Census<'_> {
        let taken = Taken::of(&self.ledger, now);
        let mut enis: Vec<_> =
            self.ledger.enis.values().map(|e| self.count_eni(e, &taken)).collect();
        enis.sort_by_key(|count| {
            let eni = count.eni;
            (
                eni.owner == Owner::Podlane,
                Reverse(count.used),
                eni.device_index().unwrap_or(u32::MAX),
            )
        });
        let suited = || enis.iter().filter(|eni| eni.suits);
        let managed = self.ledger.enis.values().filter(|eni| self.manages(eni));
        Census {
            used: self.pods(),
            cooling: suited().map(|eni| eni.cooling).sum(),
            free: suited().map(|eni| eni.free).sum(),
            held: (managed.flat_map(Eni::blocks).map(size).sum::<u32>())
                .saturating_sub(count(&self.ledger.reserved)),
            open_slots: suited().map(|eni| eni.open_slots).sum(),
            enis,
        }
    }

    fn count_eni<'a>(&self, eni: &'a Eni, taken: &Taken<'_>) -> EniCount<'a> {
        let blocks: Vec<_> =
            eni.blocks.iter().map(|(&range, &state)| taken.count_block(range, state)).collect();
        let suits = self.suits(eni);
        EniCount {
            eni,
            suits,
            ready: matches!(eni.stage, Stage::Attached(_)) && self.ready.contains(&eni.id),
            used: taken.pods_by_eni.get(&eni.id).copied().unwrap_or(0).max(self.ipv6_pods_on(eni)),
            cooling: blocks.iter().map(|block| block.cooling).sum(),
            free: if suits { blocks.iter().map(|block| block.free).sum() } else { 0 },
            open_slots: self.instance.limits.slots_per_eni().saturating_sub(count(&blocks)),
            blocks,
        }
    }

    /// Whether the policy lets new pods go on this ENI.
    fn suits(&self, eni: &Eni) -> bool {
        let secondary = eni.owner != Owner::Primary;
        let placed = match &self.policy.placement {
            Placement::Node { discovery } => {
                !discovery || self.subnet_role(&eni.subnet_id) != SubnetRole::Withheld
            }
            Placement::Custom { subnets, security_groups: groups } => {
                let same_groups = groups.iter().all(|group| eni.security_groups.contains(group))
                    && eni.security_groups.iter().all(|group| groups.contains(group));
                secondary
                    && (subnets.is_empty() || subnets.contains(&eni.subnet_id))
                    && (groups.is_empty() || same_groups)
            }
            Placement::AwaitingEniConfig => secondary,
            Placement::Network { network, .. } => self.conforms(eni, network),
        };
        let staying = matches!(eni.stage, Stage::Created { .. } | Stage::Attached(_));
        placed && staying && !eni.missing && self.manages(eni)
    }

    pub(super) fn uses_prefixes(&self) -> bool {
        self.policy.mode().uses_prefixes(&self.instance.limits)
    }

    pub(super) fn is_wanted_kind(&self, block: Ipv4Net) -> bool {
        (size(block) > 1) == self.uses_prefixes()
    }

    /// How many more ENIs could be attached right now.
    pub(super) fn vacant_eni_slots(&self, now: Millis) -> u32 {
        if now < self.describe.no_eni_slot_until {
            return 0;
        }
        let limit = self.policy.mode().eni_limit(&self.instance.limits);
        limit.saturating_sub(
            count(&self.ledger.enis) + self.neighbours.slots() + u32::from(self.load.awaits_trunk),
        )
    }

    /// The addresses that the limits let the pool add, at `slot_size` each, counting the slots
    /// that ENIs and blocks on their way out will leave.
    pub(super) fn growth(&self, census: &Census<'_>, slot_size: u32, now: Millis) -> u32 {
        if !self.policy.housekeeping.provisions {
            return 0;
        }
        let mode = self.policy.mode();
        let leaves =
            |eni: &&EniCount<'_>| !eni.suits && eni.used == 0 && eni.eni.owner == Owner::Podlane;
        let leaving = census.enis.iter().filter(leaves);
        let over_limit = (count(&census.enis) + self.neighbours.slots())
            .saturating_sub(mode.eni_limit(&self.instance.limits));
        let enis = self.vacant_eni_slots(now)
            + (count(leaving.clone()) + self.neighbours.spare_slots).saturating_sub(over_limit);
        let releasing = (census.enis.iter().filter(|eni| eni.suits))
            .flat_map(|eni| &eni.eni.blocks)
            .filter(|&(_, &state)| state == Block::Releasing)
            .map(|(&block, _)| block);
        let slots = census.open_slots
            + count(releasing.clone())
            + enis * self.instance.limits.slots_per_eni();
        let going: u32 = leaving.flat_map(|eni| eni.eni.blocks()).chain(releasing).map(size).sum();
        mode.growth(census.held - going, slots, slot_size)
    }

    /// The limit that leaves no place for one more pod, however long it waits.
    pub(super) fn reached_limit(&self, census: &Census<'_>, now: Millis) -> Option<Limit> {
        if let Some((0, limit)) = self.pod_allowance(census) {
            return Some(limit);
        }
        let slot_size = if self.uses_prefixes() { PREFIX_SIZE } else { 1 };
        let obtainable = census.free + census.cooling + self.growth(census, slot_size, now);
        let sure = !self.describe.must_describe && census.enis.iter().all(|eni| !eni.eni.missing);
        (obtainable == 0 && sure).then(|| self.size_limit(census.used))
    }

    /// How many more pods the profile's own caps allow, and the tighter of them.
    pub(super) fn pod_allowance(&self, census: &Census<'_>) -> Option<(u32, Limit)> {
        let host_network = self.load.host_network;
        let by_pods = self.policy.max_pods.map(|pods| {
            (
                pods.saturating_sub(self.other_pods() + census.used),
                Limit::MaxPods { pods, host_network },
            )
        });
        let by_addresses = (self.policy.max_ips)
            .map(|addresses| (addresses.saturating_sub(census.used), Limit::MaxIps { addresses }));
        by_pods.into_iter().chain(by_addresses).min_by_key(|(pods, _)| *pods)
    }

    /// What stops the pool at `addresses`, when the subnets do not.
    pub(super) fn size_limit(&self, addresses: u32) -> Limit {
        let (mode, limits) = (self.policy.mode(), &self.instance.limits);
        let enis = mode.eni_limit(limits);
        match mode.max_ips {
            _ if !self.policy.housekeeping.provisions => Limit::NoProvisioning { addresses },
            _ if let Some(network) = self.network() => {
                Limit::NoSlot { network: network.name, enis }
            }
            Some(most) if addresses + mode.slot_size(limits) > most => {
                Limit::MaxIps { addresses: most }
            }
            _ if enis < limits.enis => Limit::MaxEnis { enis, addresses },
            _ => {
                Limit::Enis { instance_type: self.instance.instance_type.clone(), enis, addresses }
            }
        }
    }
}
