//! The state machine around the ledger: it hands out addresses and plans EC2 calls.

mod attributes;
mod backoff;
mod census;
mod describe;
mod goal;
mod grow;
mod imds;
mod network;
mod options;
mod outcome;
mod plan;
mod refusals;
mod report;
mod reserved;
mod shrink;
mod slots;
mod subnets;
mod sweep;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, Ipv6Addr},
};

pub use imds::ImdsListing;
use ipnet::Ipv4Net;
pub use report::{EniState, EniSummary, Ipv6Summary, Room, Summary};
pub use reserved::Ownership;
pub use slots::share_slots;

use self::{
    backoff::Backoffs, census::Census, imds::ImdsWatch, refusals::Refusals, slots::Share,
    subnets::SubnetScan, sweep::Maintenance,
};
pub(crate) use self::{
    backoff::pause,
    describe::{LAG, LATE_CALL},
};
use crate::{
    Action, Allocation, Api, Cause, Eni, EniId, Failure, Instance, Key, Lease, Ledger, Millis,
    NetworkName, Owner, Policy, SECOND,
    ledger::{Block, Stage, addresses},
};

/// How long after a restart ADDs wait for EC2 to confirm the ledger, if it is slow or throttling.
const CONFIRMATION_WAIT: Millis = 10 * SECOND;

/// When and how a [`Pool`] starts.
#[derive(Debug, Clone, Copy)]
pub struct Start {
    pub now: Millis,
    /// The wall clock at `now`, for ENIs' creation tags.
    pub unix_seconds: u64,
    /// For jitter and client tokens. It must differ between nodes and between starts.
    pub seed: u64,
}

/// The node's pods, as far as they bear on the pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    /// ADDs that wait for an address.
    pub waiting: u32,
    /// Pods that are bound to the node and have no address yet, whether or not their ADD waits.
    pub expected: u32,
    pub host_network: u32,
    /// Pods that have, or wait for, a branch ENI.
    pub branches: u32,
    /// A slot is to stay free for a trunk ENI.
    pub awaits_trunk: bool,
    pub kubelet_max_pods: Option<u32>,
    /// See [`NodeRole::is_draining`](crate::NodeRole::is_draining).
    pub draining: bool,
    /// How many of the last addresses are kept from ordinary pods.
    pub reserve: u32,
    /// How many of the cluster's nodes are closed for want of addresses, if that is known.
    pub waiting_nodes: Option<u32>,
}

impl Load {
    fn pending(&self) -> u32 {
        self.waiting.max(self.expected)
    }

    /// The pods that count towards a limit on pods, and take no address of the pool.
    fn others(&self) -> u32 {
        self.host_network + self.branches
    }

    /// Whether kubelet admits no further pod, when `used` pods have an address.
    pub(crate) fn is_kubelet_full(&self, used: u32) -> bool {
        self.kubelet_max_pods.is_some_and(|most| used + self.pending() + self.others() >= most)
    }
}

/// The answer to an ADD.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    Lease(Lease),
    /// Ask again after the next event.
    Wait(Cause),
    /// Waiting would not help.
    Refuse(Cause),
}

/// An address cannot be adopted, because another pod holds it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{address} is already held by {holder}")]
pub struct AddressTaken {
    pub address: Ipv4Addr,
    pub holder: Key,
}

/// The IPv4 addresses of one set of ENIs. The crate's documentation says how to drive it.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Pool {
    ledger: Ledger,
    changed: bool,
    /// [`Ownership`] may have changed since it was last taken.
    is_ownership_stale: bool,
    role: PoolRole,
    instance: Instance,
    policy: Policy,
    load: Load,
    ready: BTreeSet<EniId>,
    host_addresses: BTreeSet<Ipv4Addr>,
    start: Start,
    rng: fastrand::Rng,
    /// When the call in flight was planned.
    busy_since: Option<Millis>,
    /// The call in flight is the first attempt to give something back.
    just_withdrawn: bool,
    backoffs: Backoffs,
    refusals: Refusals,
    /// The tags of the attached ENIs, as last described.
    seen_tags: BTreeMap<EniId, BTreeMap<String, String>>,
    describe: DescribeState,
    imds: ImdsWatch,
    subnet_scan: SubnetScan,
    maintenance: Maintenance,
    /// Since when the pool has had something to give back.
    surplus_since: Option<Millis>,
    /// The last failure that stands in the way of new addresses.
    trouble: Option<(Api, Cause)>,
    /// The other pools of the default network card, together.
    neighbours: Share,
    seen_networks: BTreeSet<NetworkName>,
    ipv6_addresses: BTreeSet<Ipv6Addr>,
    rejects_attach_options: bool,
    refused_options: Vec<Action>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PoolRole {
    /// It has the primary ENI's addresses, and looks for every pool's leaked ENIs. A node has one.
    Main,
    /// A further network card's.
    Auxiliary,
    Network,
}

/// How the ledger and EC2 may differ, and so when the ENIs must be described.
#[derive(Debug, Default)]
struct DescribeState {
    /// No address is handed out before then, unless EC2 confirms the ledger or proves to be down.
    unconfirmed_until: Millis,
    /// No call may change anything before the ENIs have been described.
    must_describe: bool,
    /// The last description may have been stale, so another is due then.
    recheck_at: Option<Millis>,
    /// What EC2's replies confirmed a moment ago, and its descriptions may not show yet.
    fresh_blocks: BTreeMap<Ipv4Net, Millis>,
    fresh_enis: BTreeMap<EniId, Millis>,
    /// Device indexes that EC2 says are taken, although it lists no ENI there.
    taken_indexes: BTreeSet<u32>,
    /// EC2 refused another ENI, although it lists fewer than the limit.
    no_eni_slot_until: Millis,
}

impl Pool {
    /// Starts from the saved ledger. Without one, or with another instance's, the addresses that
    /// the ENIs already have rest for a cooldown first, since pods may just have left them.
    pub fn new(saved: Option<Ledger>, instance: Instance, policy: Policy, start: Start) -> Self {
        let now = start.now;
        let mut rng = fastrand::Rng::with_seed(start.seed);
        let ledger =
            saved.filter(|ledger| ledger.instance_id == instance.id).unwrap_or_else(|| {
                Ledger::new(instance.id.clone(), now + policy.housekeeping.cooldown)
            });
        let mut pool = Self {
            ledger,
            changed: true,
            is_ownership_stale: true,
            role: PoolRole::Main,
            instance,
            policy,
            load: Load::default(),
            ready: BTreeSet::new(),
            host_addresses: BTreeSet::new(),
            start,
            maintenance: Maintenance::new(now, &mut rng),
            rng,
            busy_since: None,
            just_withdrawn: false,
            backoffs: Backoffs::default(),
            refusals: Refusals::default(),
            seen_tags: BTreeMap::new(),
            describe: DescribeState {
                unconfirmed_until: now + CONFIRMATION_WAIT,
                must_describe: true,
                ..DescribeState::default()
            },
            imds: ImdsWatch::default(),
            subnet_scan: SubnetScan::default(),
            surplus_since: None,
            trouble: None,
            neighbours: Share::default(),
            seen_networks: BTreeSet::new(),
            ipv6_addresses: BTreeSet::new(),
            rejects_attach_options: false,
            refused_options: Vec::new(),
        };
        pool.infer_requested();
        if let Some(action) = pool.ledger.in_flight.take() {
            pool.absorb_failure(&action, &Failure::Unreachable(String::new()), now);
        }
        pool
    }

    /// Like [`Pool::new`], for a pool beside the node's main one. It copies the primary ENI's security
    /// groups, but takes none of that ENI's addresses and does not look for leaked ENIs.
    pub fn auxiliary(
        saved: Option<Ledger>,
        instance: Instance,
        policy: Policy,
        start: Start,
    ) -> Self {
        Self { role: PoolRole::Auxiliary, ..Self::new(saved, instance, policy, start) }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Whether the ledger has changed since the last call, and so must be saved.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn set_policy(&mut self, policy: Policy) {
        if policy.placement != self.policy.placement
            || policy.housekeeping.cluster_name != self.policy.housekeeping.cluster_name
        {
            self.subnet_scan = SubnetScan::default();
        }
        if policy.eni_options != self.policy.eni_options {
            (self.rejects_attach_options, self.refused_options) = (false, Vec::new());
        }
        self.is_ownership_stale |= policy.housekeeping != self.policy.housekeeping;
        self.policy = policy;
    }

    pub fn set_load(&mut self, load: Load) {
        self.load = load;
    }

    /// The pods that count towards a limit on pods, and take no address of this pool.
    fn other_pods(&self) -> u32 {
        self.load.others() + self.neighbours.pods
    }

    /// The pods that are bound to the node or wait for an address, and have none from it yet.
    pub fn pending(&self) -> u32 {
        self.load.pending()
    }

    /// The ENIs whose links the agent must configure. With a new ledger there are none, not even
    /// the primary, until EC2 has described the instance.
    pub fn links(&self) -> impl Iterator<Item = &Eni> {
        self.ledger.enis.values().filter(|eni| {
            matches!(eni.stage, Stage::Attached(_)) && (self.manages(eni) || self.carries_pods(eni))
        })
    }

    /// Says which ENIs' links can carry traffic. Pods get addresses on those only.
    pub fn set_ready(&mut self, enis: impl IntoIterator<Item = EniId>) {
        let before = std::mem::replace(&mut self.ready, enis.into_iter().collect());
        // A link that goes may have gone with its ENI, which only EC2 can tell.
        if self.links().any(|eni| before.contains(&eni.id) && !self.ready.contains(&eni.id)) {
            self.describe.must_describe = true;
        }
    }

    /// Gives `key` an address. Asking again gives the same one.
    pub fn allocate(&mut self, key: &Key, now: Millis) -> Answer {
        let answer = self.offer(key, now);
        if let Answer::Lease(lease) = &answer {
            self.accept(key, lease.clone(), now);
        }
        answer
    }

    /// Gives `key` the lease that [`Pool::offer`] has just offered it.
    pub fn accept(&mut self, key: &Key, Lease { address, eni }: Lease, now: Millis) {
        if self.ledger.get(key).is_none() {
            self.hold(address, Allocation { key: key.clone(), eni: Some(eni), since: now });
            self.ledger.history.note_arrival(now);
        }
    }

    /// What [`Pool::allocate`] would answer.
    pub fn offer(&self, key: &Key, now: Millis) -> Answer {
        if let Some((address, allocation)) = self.ledger.get(key) {
            return match allocation.eni.clone() {
                Some(eni) => Answer::Lease(Lease { address, eni }),
                None => Answer::Wait(self.trouble().unwrap_or(Cause::AwaitingEc2)),
            };
        }
        let census = self.census(now);
        if let Some(limit) = self.reached_limit(&census, now) {
            return Answer::Refuse(Cause::Limit(limit));
        }
        let confirmed = now >= self.describe.unconfirmed_until;
        let Some(lease) = confirmed.then(|| self.choose(&census, now)).flatten() else {
            return self.explain_shortage(&census, now);
        };
        Answer::Lease(lease)
    }

    /// Whether it may own an ENI whose id it does not know yet.
    pub fn is_creating(&self) -> bool {
        self.ledger.unanswered_create.is_some()
            || matches!(self.ledger.in_flight, Some(Action::Create(_)))
    }

    /// Whether it is a further card's, on which all interfaces are adapters without IP. aws-node gives
    /// pods nothing on such a card.
    pub fn has_only_adapters(&self) -> bool {
        let mut own = self.ledger.enis().filter(|eni| eni.owner != Owner::Primary).peekable();
        self.role == PoolRole::Auxiliary
            && own.peek().is_some()
            && own.all(|eni| eni.address.is_unspecified())
    }

    /// Whether it is sure to hold no ENI or address that it would give back, and no pod wants one.
    pub fn is_dormant(&self) -> bool {
        let holds_nothing = |eni: &Eni| {
            eni.owner != Owner::Podlane && (eni.owner != Owner::Efa || eni.blocks.is_empty())
        };
        !self.describe.must_describe
            && !self.is_creating()
            && self.load.pending() == 0
            && !self.is_reserved()
            && (!self.sweeps() || !self.maintenance.has_work())
            && self.ledger.enis().all(holds_nothing)
    }

    /// Records that a running pod holds `address`. Do this for every such pod before the first
    /// call of [`Pool::allocate`] or [`Pool::plan`].
    pub fn adopt(&mut self, key: &Key, address: Ipv4Addr, now: Millis) -> Result<(), AddressTaken> {
        match self.ledger.allocations.get(&address) {
            Some(held) if held.key == *key => return Ok(()),
            Some(held) => return Err(AddressTaken { address, holder: held.key.clone() }),
            None => {}
        }
        self.release(key, now);
        let eni = self.ledger.enis.values_mut().find(|eni| eni.covers(address)).map(|eni| {
            // A ledger older than the pod may be about to give away what the pod uses.
            if let Stage::Detaching(attachment) = &eni.stage {
                eni.stage = Stage::Attached(attachment.clone());
            }
            for (_, state) in eni.blocks.iter_mut().filter(|(block, _)| block.contains(&address)) {
                if *state == Block::Releasing {
                    *state = Block::Quarantined { until: now + describe::LATE_CALL };
                }
            }
            eni.id.clone()
        });
        self.hold(address, Allocation { key: key.clone(), eni, since: now });
        Ok(())
    }

    /// Ends `key`'s allocation, if it has one, and starts its address cooling.
    pub fn release(&mut self, key: &Key, now: Millis) -> Option<(Ipv4Addr, Allocation)> {
        let (address, _) = self.ledger.get(key)?;
        self.ledger.rested_at.insert(address, now + self.policy.housekeeping.cooldown);
        self.changed = true;
        self.ledger.allocations.remove_entry(&address)
    }

    /// Whether an ADD can succeed: an address is free, or nothing is known to stand in the way of
    /// getting one. A node that is full of running pods counts too.
    pub fn can_serve(&self, now: Millis) -> bool {
        let census = self.census(now);
        let has_address = census.enis.iter().any(|eni| eni.ready && eni.free > 0);
        let can_get_one =
            self.is_primary_ready() && self.trouble.is_none() && self.room(now).pods > 0;
        now >= self.describe.unconfirmed_until && (has_address || can_get_one || census.used > 0)
    }

    pub fn is_primary_ready(&self) -> bool {
        self.ready.contains(&self.instance.primary.id)
    }

    fn hold(&mut self, address: Ipv4Addr, allocation: Allocation) {
        self.ledger.rested_at.remove(&address);
        self.is_ownership_stale |= self.ledger.reserved.remove(&address);
        self.ledger.allocations.insert(address, allocation);
        self.changed = true;
    }

    /// Packs pods onto the best ENI and its fullest prefix, so that the others can go back whole.
    /// Among equals, the address that has rested longest goes first.
    fn choose(&self, census: &Census<'_>, now: Millis) -> Option<Lease> {
        let eni = census.enis.iter().find(|eni| eni.ready && eni.free > 0)?;
        let candidates = eni.blocks.iter().filter(|block| block.free > 0).flat_map(|block| {
            let rank = (!self.is_wanted_kind(block.range), Reverse(block.used));
            addresses(block.range)
                .filter(|&address| !self.is_taken(address))
                .map(move |address| (rank, self.ledger.rested_at.get(&address).copied(), address))
        });
        let (_, _, address) =
            candidates.filter(|(_, rested, _)| rested.is_none_or(|at| at <= now)).min()?;
        Some(Lease { address, eni: eni.eni.id.clone() })
    }

    fn explain_shortage(&self, census: &Census<'_>, now: Millis) -> Answer {
        let on_its_way = census.enis.iter().find(|eni| !eni.ready && eni.free > 0);
        match (&self.trouble, on_its_way) {
            (Some((api, cause @ Cause::Denied { .. })), _)
                if census.cooling == 0
                    && census.enis.iter().all(|eni| eni.free == 0 || !eni.is_attached())
                    && !self.backoffs.allows(*api, true, now) =>
            {
                Answer::Refuse(cause.clone())
            }
            (Some((_, cause)), _) => Answer::Wait(cause.clone()),
            (None, _) if self.describe.must_describe => Answer::Wait(Cause::AwaitingEc2),
            (None, Some(eni)) if eni.is_attached() => {
                Answer::Wait(Cause::LinkNotReady { eni: eni.eni.id.clone() })
            }
            (None, Some(_)) => Answer::Wait(Cause::AwaitingEc2),
            (None, None) => Answer::Wait(match self.supply(census, now) {
                (0, _) if census.cooling > 0 => Cause::Cooling { addresses: census.cooling },
                (0, limit) => Cause::Limit(limit),
                _ => self.subnet_scan.exhausted().map_or(Cause::AwaitingEc2, Cause::Limit),
            }),
        }
    }

    fn trouble(&self) -> Option<Cause> {
        self.trouble.as_ref().map(|(_, cause)| cause.clone())
    }

    /// Whether podlane may assign and unassign this ENI's addresses.
    fn manages(&self, eni: &Eni) -> bool {
        match eni.owner {
            Owner::Primary | Owner::Podlane | Owner::Efa => true,
            Owner::Untagged => {
                self.policy.housekeeping.use_untagged_enis || !self.policy.housekeeping.provisions
            }
            Owner::Foreign => false,
        }
    }

    fn may_call(&self, api: Api, now: Millis) -> bool {
        self.backoffs.allows(api, self.load.pending() > 0, now)
    }

    fn allowed(&self, action: Action, now: Millis) -> Option<Action> {
        self.may_call(action.api(), now).then_some(action)
    }

    fn unix_seconds(&self, now: Millis) -> u64 {
        self.start.unix_seconds + now.saturating_sub(self.start.now) / SECOND
    }
}
