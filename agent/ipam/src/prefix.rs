//! The /80 from which all pods have their IPv6 addresses. It is on the primary ENI, unless aws-node has
//! put one on another.
//!
//! The call that assigns one takes no client token, and the usual IAM policy cannot give a second one
//! back. So the ENI is described before every attempt, and an attempt that may have worked is waited
//! for. Like [`Pool`](crate::Pool), this is a state machine without I/O.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use ipnet::Ipv6Net;
use serde::{Deserialize, Serialize};

use crate::{
    Api, Cause, EniId, EniView, Failure, ImdsListing, Instance, Limit, MINUTE, Mac, Millis, SECOND,
    pool::{LAG, LATE_CALL, pause},
    random_address::random_address,
};

const FIRST_PAUSE: Millis = 400;
/// The longest pause between two calls while there is no prefix.
const LONGEST_PAUSE: Millis = 15 * SECOND;
/// About how often EC2 is asked whether the prefix is still there.
const CHECK_EVERY: Millis = 30 * MINUTE;

/// What must be remembered across a crash.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    /// New pods get addresses of the first.
    prefixes: Vec<Ipv6Net>,
    /// Those of them that are not on the primary ENI.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    elsewhere: BTreeMap<Ipv6Net, PrefixEni>,
    /// Until then, a description that lacks the prefixes is stale.
    fresh_until: Millis,
    /// Until then, an assign call that got no answer may still take effect.
    unanswered_until: Millis,
}

/// A secondary ENI that aws-node has made for a prefix, as it does where the node's subnet is withheld.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixEni {
    pub id: EniId,
    pub mac: Mac,
    pub address: Ipv4Addr,
    pub device_index: u8,
}

/// A prefix, and its ENI unless that is the primary.
pub type HeldPrefix = (Ipv6Net, Option<PrefixEni>);

/// The prefixes of an instance's ENIs that pods may have addresses from.
pub fn held_prefixes(instance: &Instance, enis: &[EniView]) -> Vec<HeldPrefix> {
    let mut held = Vec::new();
    for eni in enis {
        let is_usable = eni.is_made_for(&instance.id)
            && eni.network().is_none()
            && eni.card == instance.limits.network_card;
        let index = eni.attachment.as_ref().and_then(|it| it.device_index.try_into().ok());
        let holder = match index {
            _ if eni.id == instance.primary.id => None,
            Some(device_index) if is_usable => Some(PrefixEni {
                id: eni.id.clone(),
                mac: eni.mac,
                address: eni.address,
                device_index,
            }),
            _ => continue,
        };
        held.extend(eni.ipv6_prefixes.iter().map(|&prefix| (prefix, holder.clone())));
    }
    held
}

/// A call to EC2, which is answered with prefixes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PrefixCall {
    Describe,
    Assign,
}

impl PrefixCall {
    pub fn api(self) -> Api {
        match self {
            Self::Describe => Api::DescribeNetworkInterfaces,
            Self::Assign => Api::AssignIpv6Addresses,
        }
    }
}

pub type PrefixOutcome = Result<Vec<HeldPrefix>, Failure>;

#[derive(Debug)]
pub struct Prefix {
    claim: Claim,
    is_changed: bool,
    /// The next call and its time. `None` while one is in flight.
    next: Option<(PrefixCall, Millis)>,
    /// The calls in a row that have brought no prefix.
    setbacks: u32,
    trouble: Option<Cause>,
    may_assign: bool,
    /// Whether IMDS listed all the prefixes when it was last asked.
    is_in_imds: bool,
    /// Until then, a description that has the prefixes may be stale.
    describe_after: Millis,
    rng: fastrand::Rng,
}

impl Prefix {
    /// `seed` must differ between starts, since it decides the pods' addresses.
    pub fn new(claim: Claim, may_assign: bool, seed: u64) -> Self {
        Self {
            claim,
            is_changed: false,
            next: Some((PrefixCall::Describe, 0)),
            setbacks: 0,
            trouble: None,
            may_assign,
            is_in_imds: false,
            describe_after: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn claim(&self) -> &Claim {
        &self.claim
    }

    /// Whether the claim has changed since the last call, and so must be saved.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.is_changed)
    }

    pub fn prefixes(&self) -> &[Ipv6Net] {
        &self.claim.prefixes
    }

    /// The prefixes that are not on the primary ENI.
    pub fn elsewhere(&self) -> &BTreeMap<Ipv6Net, PrefixEni> {
        &self.claim.elsewhere
    }

    /// Has EC2 asked when a prefix vanishes from IMDS, and again once its descriptions have caught up.
    pub fn compare_with_imds(&mut self, listing: &ImdsListing, now: Millis) {
        let is_listed = |&prefix: &Ipv6Net| listing.iter().any(|(_, it)| *it == prefix.into());
        let is_in_imds = !self.prefixes().is_empty() && self.prefixes().iter().all(is_listed);
        if std::mem::replace(&mut self.is_in_imds, is_in_imds) && !is_in_imds {
            self.describe_after = now + LAG;
            self.schedule_describe(now.max(self.claim.fresh_until));
        }
    }

    /// The last failure, while there is no prefix.
    pub fn trouble(&self) -> Option<&Cause> {
        self.trouble.as_ref().filter(|_| self.claim.prefixes.is_empty())
    }

    /// An address for a new pod. It is one of 2^48, chosen at random, so that no pod gets the address
    /// of an earlier one, and nothing has to cool down or be remembered.
    pub fn pick(&mut self, is_taken: impl Fn(Ipv6Addr) -> bool) -> Result<Ipv6Addr, Cause> {
        let Some(prefix) = self.claim.prefixes.first() else {
            return Err(self.trouble.clone().unwrap_or(Cause::AwaitingEc2));
        };
        Ok(random_address(*prefix, &mut self.rng, is_taken))
    }

    /// The call to start now, if any. Save the claim before starting it.
    pub fn plan(&mut self, now: Millis) -> Option<PrefixCall> {
        let (call, _) = self.next.take_if(|(_, at)| *at <= now)?;
        if call == PrefixCall::Assign {
            self.claim.unanswered_until = now + LATE_CALL;
            self.is_changed = true;
        }
        Some(call)
    }

    pub fn next_wake(&self) -> Option<Millis> {
        self.next.map(|(_, at)| at)
    }

    /// Has the ENI described soon, because somebody else may have changed it.
    pub fn schedule_describe(&mut self, now: Millis) {
        self.next = self.next.map(|(call, at)| (call, at.min(now)));
    }

    pub fn complete(&mut self, call: PrefixCall, outcome: PrefixOutcome, now: Millis) {
        let before = self.claim.clone();
        self.next = Some(match outcome {
            Ok(prefixes) if prefixes.is_empty() => self.find_none(now),
            Ok(prefixes) => self.find(call, prefixes, now),
            Err(failure) => {
                if call == PrefixCall::Assign && !matches!(failure, Failure::Unreachable(_)) {
                    self.claim.unanswered_until = 0;
                }
                self.trouble = Some(Cause::of(call.api(), &failure));
                self.describe_later(now)
            }
        });
        self.is_changed |= self.claim != before;
    }

    fn find(
        &mut self,
        call: PrefixCall,
        held: Vec<HeldPrefix>,
        now: Millis,
    ) -> (PrefixCall, Millis) {
        let mut found: Vec<_> = held.iter().map(|&(prefix, _)| prefix).collect();
        self.claim.elsewhere = held.into_iter().filter_map(|(it, eni)| Some((it, eni?))).collect();
        found.sort_by_key(|prefix| self.claim.prefixes.first() != Some(prefix));
        if call == PrefixCall::Assign || self.claim.prefixes.is_empty() {
            self.claim.fresh_until = now + LAG;
        }
        (self.claim.prefixes, self.claim.unanswered_until) = (found, 0);
        (self.setbacks, self.trouble) = (0, None);
        let usual = now + self.rng.u64(CHECK_EVERY / 2..CHECK_EVERY * 3 / 2);
        (PrefixCall::Describe, if now < self.describe_after { self.describe_after } else { usual })
    }

    fn find_none(&mut self, now: Millis) -> (PrefixCall, Millis) {
        if now < self.claim.fresh_until {
            return (PrefixCall::Describe, self.claim.fresh_until);
        }
        self.claim.prefixes.clear();
        self.claim.elsewhere.clear();
        if !self.may_assign {
            self.trouble = Some(Cause::Limit(Limit::NoProvisioning { addresses: 0 }));
        } else if now >= self.claim.unanswered_until {
            return (PrefixCall::Assign, now);
        }
        self.describe_later(now)
    }

    fn describe_later(&mut self, now: Millis) -> (PrefixCall, Millis) {
        let longest = if self.claim.prefixes.is_empty() { LONGEST_PAUSE } else { CHECK_EVERY };
        let pause = pause(FIRST_PAUSE, self.setbacks, longest, &mut self.rng);
        self.setbacks = self.setbacks.saturating_add(1);
        (PrefixCall::Describe, now + pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An ENI whose descriptions lag, and whose assign calls take effect late or never.
    #[derive(Default)]
    struct Eni {
        /// When each prefix becomes visible.
        prefixes: Vec<(Ipv6Net, Millis)>,
    }

    impl Eni {
        fn answer(
            &mut self,
            call: PrefixCall,
            now: Millis,
            rng: &mut fastrand::Rng,
        ) -> PrefixOutcome {
            let prefix =
                format!("2001:db8::{:x}:0:0:0/80", self.prefixes.len() + 1).parse().unwrap();
            match (call, rng.u8(..5)) {
                (_, 0) => Err(Failure::Throttled),
                (_, 1) => Err(Failure::Unreachable("the request was lost".into())),
                (PrefixCall::Describe, _) => {
                    let visible = self.prefixes.iter().filter(|(_, from)| *from <= now);
                    Ok(visible.map(|&(prefix, _)| (prefix, None)).collect())
                }
                (PrefixCall::Assign, 2) => {
                    self.prefixes.push((prefix, now + rng.u64(..LATE_CALL)));
                    Err(Failure::Unreachable("the reply was lost".into()))
                }
                (PrefixCall::Assign, _) => {
                    self.prefixes.push((prefix, now + rng.u64(..LAG)));
                    Ok(vec![(prefix, None)])
                }
            }
        }
    }

    #[test]
    fn exactly_one_prefix_is_claimed_despite_crashes_lost_replies_and_stale_descriptions() {
        for seed in 0..500 {
            let (rng, mut eni) = (&mut fastrand::Rng::with_seed(seed), Eni::default());
            let mut prefix = Prefix::new(Claim::default(), true, seed);
            for now in (0..20 * MINUTE).step_by(500) {
                let Some(call) = prefix.plan(now) else { continue };
                let saved = prefix.claim().clone();
                let outcome = eni.answer(call, now, rng);
                prefix.complete(call, outcome, now);
                match rng.u8(..6) {
                    0 => prefix = Prefix::new(saved, true, seed),
                    1 => prefix = Prefix::new(prefix.claim().clone(), true, seed),
                    _ => {}
                }
            }
            let assigned: Vec<_> = eni.prefixes.iter().map(|&(prefix, _)| prefix).collect();
            assert_eq!((prefix.prefixes(), assigned.len()), (&assigned[..], 1), "seed {seed}");
        }
    }

    #[test]
    fn a_prefix_that_was_taken_away_is_replaced() {
        let mut prefix = Prefix::new(Claim::default(), true, 1);
        let first: Ipv6Net = "2001:db8::1:0:0:0/80".parse().unwrap();
        prefix.complete(PrefixCall::Describe, Ok(vec![(first, None)]), 0);
        assert!(first.contains(&prefix.pick(|_| false).unwrap()));
        prefix.complete(PrefixCall::Describe, Ok(vec![]), MINUTE);
        assert_eq!(prefix.pick(|_| false), Err(Cause::AwaitingEc2));
        assert_eq!(prefix.plan(MINUTE), Some(PrefixCall::Assign));
    }
}
