//! The entries by which the programs apply the domain names of an egress rule set.
//!
//! A name is only asked about a connection that the set's other rules deny. It allows the connection if its
//! rule comes before the one that denies, in a tier that the connection gets to. So each rule with names has
//! a *rank* within its tier, and each class of addresses a *reach*: the last rank that counts in each tier.

use std::collections::BTreeMap;

use podlane_abi::{NameDigest, NameKey, NameRanks, Ruling};

use crate::{
    budget::{Exceeded, Meter},
    objects::NamedPort,
    policy::{Action, Direction, Tier},
    rule_set::{self, Entry, RuleSet},
    verdicts::{self, Open},
};

/// The work of making one name's digest.
const WORK_PER_NAME: usize = 32;
/// The tiers that can have names, in the order of [`NameRanks::new`].
const TIERS: [Tier; 3] = [Tier::Admin, Tier::NetworkPolicy, Tier::Baseline];

pub struct NameRules {
    /// For each step, the rank of the last rule with names up to it in its tier. Rules with no Deny or Pass
    /// between them share a rank.
    ranks: Vec<u32>,
    /// The place of each tier's first step, and the place after the last tier.
    starts: [usize; 4],
}

impl NameRules {
    /// `None` if the set has no names that count.
    pub fn of(set: &RuleSet) -> Option<Self> {
        let has_names = |place: usize| set.steps[place].rule.domain_names().next().is_some();
        if set.key.direction == Direction::Ingress || !(0..set.steps.len()).any(has_names) {
            return None;
        }
        let (mut ranks, mut rank, mut is_rank_open) = (Vec::new(), 0, false);
        for (place, step) in set.steps.iter().enumerate() {
            if place > 0 && set.steps[place - 1].tier != step.tier {
                (rank, is_rank_open) = (0, false);
            }
            if has_names(place) && !is_rank_open {
                (rank, is_rank_open) = (rank + 1, true);
            }
            is_rank_open &= step.rule.action == Action::Accept;
            ranks.push(rank);
        }
        let start = |tier| set.steps.partition_point(|step| step.tier < tier);
        let starts = [Tier::Admin, Tier::NetworkPolicy, Tier::Baseline, Tier::Strict].map(start);
        Some(Self { ranks, starts })
    }

    /// The first of the `open` steps in the tier at an index of [`TIERS`].
    fn first_in(&self, tier: usize, open: &Open) -> Option<usize> {
        let first = open.range((self.starts[tier], 0)..(self.starts[tier + 1], 0)).next();
        first.map(|&(place, _)| place)
    }

    /// The entries for each name and for its tag. They cover every service.
    pub fn name_entries(
        &self,
        set: &RuleSet,
        key: &NameKey,
        meter: &mut Meter,
    ) -> Result<Vec<(NameDigest, Vec<Entry>)>, Exceeded> {
        let mut listers = BTreeMap::<_, Vec<_>>::new();
        for (place, step) in set.steps.iter().enumerate() {
            for name in step.rule.domain_names() {
                meter.work(WORK_PER_NAME)?;
                let digest = name.digest(key);
                // The tag 0 is that of a connection which no name has allowed.
                let tag = (digest.tag() != 0).then(|| NameDigest::of_tag(digest.tag()));
                for digest in [digest].into_iter().chain(tag) {
                    listers.entry(digest).or_default().push(place);
                }
            }
        }
        let first_ranks = |open: &Open| {
            let rank = |tier| self.first_in(tier, open).map_or(0, |place| self.ranks[place]);
            // A rule whose rank does not fit allows nothing.
            let fitting = |tier| Some(rank(tier)).filter(|&it| it <= NameRanks::LAST[tier]);
            Ruling(NameRanks::new([0, 1, 2].map(|tier| fitting(tier).unwrap_or(0))).0)
        };
        let entries = |(digest, places): (NameDigest, Vec<usize>)| {
            let spans = set.spans(places.into_iter(), &[], meter)?;
            Ok((digest, rule_set::covering(verdicts::flatten_by(&spans, first_ranks))))
        };
        listers.into_iter().map(entries).collect()
    }

    /// The reach at the addresses that no rule names. The entries cover every service.
    pub fn general_reach(&self, set: &RuleSet) -> Vec<Entry> {
        rule_set::covering(verdicts::flatten_by(&set.general_spans(), |open| self.reach(set, open)))
    }

    /// The reach at a class that matches the steps at `places`, wherever it differs from the general one.
    pub fn reach_for(
        &self,
        set: &RuleSet,
        places: impl Iterator<Item = usize>,
        ports: &[NamedPort],
        meter: &mut Meter,
    ) -> Result<Vec<Entry>, Exceeded> {
        let stopping = places.filter(|&place| set.steps[place].rule.action != Action::Accept);
        let spans = set.spans_with_general(stopping, ports, meter)?;
        Ok(rule_set::differing(verdicts::flatten_by(&spans, |open| self.reach(set, open))))
    }

    fn reach(&self, set: &RuleSet, open: &Open) -> Ruling {
        let mut reach = [0; TIERS.len()];
        for (tier, reach) in reach.iter_mut().enumerate() {
            let first = self.first_in(tier, open);
            let last = first.or((self.starts[tier]..self.starts[tier + 1]).next_back());
            *reach = last.map_or(0, |place| self.ranks[place].min(NameRanks::LAST[tier]));
            if first.is_some_and(|place| set.steps[place].rule.action != Action::Pass) {
                break;
            }
        }
        Ruling(NameRanks::new(reach).0)
    }
}
