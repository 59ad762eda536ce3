//! Getting more addresses.

use super::{
    Pool, PoolRole,
    census::{Census, EniCount},
    goal::Goal,
    subnets::Need,
};
use crate::{
    Action, Amount, Ipv6Use, Limit, Millis, NewEni, Owner, SubnetId, capacity::PREFIX_SIZE,
    ledger::Stage,
};

impl Pool {
    /// The next step for an ENI that has been asked for, but is not attached yet.
    pub(super) fn finish_new_eni(&self, now: Millis) -> Option<Action> {
        if let Some(new) = &self.ledger.unanswered_create {
            return self.allowed(Action::Create(new.clone()), now);
        }
        let enis = || self.ledger.enis.values();
        let eni = enis().find(|eni| matches!(eni.stage, Stage::Created { .. }))?;
        // EKS's controller crashes on an index that is not below a further card's limit. That card's
        // pool also counts the primary ENI, which is on another.
        let indexes = match self.role {
            PoolRole::Main | PoolRole::Network => 1..u32::MAX,
            PoolRole::Auxiliary => 0..self.instance.limits.enis - 1,
        };
        let on_card = || enis().filter(|eni| eni.owner != Owner::Primary);
        let vacant = indexes.filter(|&index| {
            on_card().all(|eni| eni.device_index() != Some(index))
                && !self.neighbours.device_indexes.contains(&index)
        });
        let untried = vacant.clone().find(|index| !self.describe.taken_indexes.contains(index));
        let device_index = untried.or_else(|| vacant.clone().next())?;
        self.allowed(
            Action::Attach { eni: eni.id.clone(), device_index, options: self.attach_options() },
            now,
        )
    }

    /// Without this, an ENI would outlive its instance.
    pub(super) fn tie_to_instance(&self, now: Millis) -> Option<Action> {
        let action = self.ledger.enis.values().find_map(|eni| match &eni.stage {
            Stage::Attached(attachment)
                if eni.owner == Owner::Podlane
                    && !attachment.delete_on_termination
                    && !eni.missing =>
            {
                let attachment = attachment.id.clone();
                Some(Action::DeleteOnTermination { eni: eni.id.clone(), attachment })
            }
            _ => None,
        });
        self.allowed(action?, now)
    }

    pub(super) fn grow(&self, census: &Census<'_>, goal: Goal, now: Millis) -> Option<Action> {
        let request = if goal.short > 0 {
            let kinds = self.uses_prefixes().then_some(true).into_iter().chain([false]);
            let requests =
                kinds.flat_map(|prefixes| self.requests(census, goal.short, prefixes, now));
            requests.min_by_key(|request| self.refusals.repeats(request, now))
        } else {
            self.eni_in_advance(census, goal, now)
        };
        let Some(request) = request else { return self.probe(census, goal, now) };
        // A new ENI stays in its subnet for good, so that choice deserves a recent count.
        let at_leisure = goal.needed == 0 || matches!(request, Action::Create(_));
        let recount = (at_leisure && self.subnet_scan.is_old(now))
            || (self.subnet_scan.exhausted().is_some()
                && self.subnet_scan.may_probe(Need::PodsWait, now));
        let recount = recount.then(|| self.allowed(Action::DescribeSubnets, now)).flatten();
        recount.or_else(|| self.allowed(request, now))
    }

    /// The requests that could bring addresses, the best first: the ENIs that are there are filled
    /// before another is asked for.
    fn requests(
        &self,
        census: &Census<'_>,
        short: u32,
        prefixes: bool,
        now: Millis,
    ) -> Vec<Action> {
        let amount = |subnet: &SubnetId, slots: u32, overhead: u32| {
            let size = if prefixes { PREFIX_SIZE } else { 1 };
            let slots = match self.fragmented(subnet).filter(|_| prefixes) {
                Some(fragmented) if now < fragmented.retry_at => 0,
                Some(_) => slots.min(1),
                None => slots,
            };
            let allowed = self.policy.mode().growth(census.held, slots, size);
            let in_subnet = self.free_in(subnet).saturating_sub(overhead);
            let n = short.div_ceil(size).min(allowed.min(in_subnet) / size);
            (n > 0).then_some(if prefixes { Amount::Prefixes(n) } else { Amount::Addresses(n) })
        };
        // An agent that lost its ledger may have been detaching an ENI that has no pods.
        let may_be_leaving = |e: &EniCount<'_>| {
            e.eni.inherited
                && e.eni.owner == Owner::Podlane
                && e.used == 0
                && now < self.ledger.blind_until
        };
        let usable =
            census.enis.iter().filter(|e| e.suits && e.is_attached() && !may_be_leaving(e));
        let on_attached = usable.filter_map(|e| {
            let amount = amount(&e.eni.subnet_id, e.open_slots, 0)?;
            Some(Action::Assign { eni: e.eni.id.clone(), amount })
        });
        let slots = self.instance.limits.slots_per_eni();
        let subnets = self.candidate_subnets().into_iter();
        let on_new = subnets.filter_map(|id| self.create(id, amount(id, slots, 1)?, now));
        on_attached.chain(on_new).collect()
    }

    fn eni_in_advance(&self, census: &Census<'_>, goal: Goal, now: Millis) -> Option<Action> {
        let fits = census.free + census.cooling + census.open_slots;
        let allowed = self.policy.mode().growth(census.held, 1, 1) > 0;
        if fits >= goal.eni_lead || !allowed || self.uses_prefixes() {
            return None;
        }
        self.create(self.candidate_subnets().first()?, Amount::Addresses(1), now)
    }

    /// The token is left for [`Pool::plan`] to fill in.
    pub(super) fn create(&self, subnet: &SubnetId, amount: Amount, now: Millis) -> Option<Action> {
        let one_under_way = self.ledger.unanswered_create.is_some()
            || self.ledger.enis.values().any(|eni| matches!(eni.stage, Stage::Created { .. }));
        let must_leave_slot = self.neighbours.wants_slot && !self.wants_slot(now);
        if one_under_way || must_leave_slot || self.vacant_eni_slots(now) == 0 {
            return None;
        }
        Some(Action::Create(NewEni {
            token: String::new(),
            subnet: subnet.clone(),
            security_groups: self.security_groups()?.clone(),
            tracking: self.tracking(),
            amount,
            with_ipv6_prefix: self.ipv6_use() != Ipv6Use::None,
            tags: self.tags_of_new_eni(),
            created_at: self.unix_seconds(now),
        }))
    }

    /// Counts the subnets again while they are what holds the node back.
    fn probe(&self, census: &Census<'_>, goal: Goal, now: Millis) -> Option<Action> {
        let (supply, limit) = self.supply(census, now);
        let has_room = census.free + supply > self.load.reserve;
        let need = match goal {
            Goal { needed: 1.., .. } => Need::PodsWait,
            _ if self.is_ipv6_alone() && self.load.pending() > 0 => Need::PodsWait,
            _ if !has_room && !self.load.draining => Need::NoRoom,
            Goal { short: 1.., .. } => Need::BelowTarget,
            _ => return None,
        };
        let dry = (supply == 0 || !has_room)
            && matches!(
                limit,
                Limit::SubnetFull { .. } | Limit::NoSubnet { .. } | Limit::NoSubnetOfNetwork { .. }
            );
        self.allowed(Action::DescribeSubnets, now)
            .filter(|_| dry && self.subnet_scan.may_probe(need, now))
    }
}
