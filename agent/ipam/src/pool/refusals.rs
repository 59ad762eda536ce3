//! Refusals that podlane does not know the meaning of.
//!
//! If one repeats, it may be EC2's new way to say that an ENI or a subnet has nothing left. The
//! pool then tries its other ways of getting an address first.

use std::collections::BTreeMap;

use crate::{Action, Amount, EniId, MINUTE, Millis, SubnetId};

/// Longer than the longest pause between two attempts.
const MEMORY: Millis = 15 * MINUTE;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Supplier {
    Eni(EniId),
    NewEniIn(SubnetId),
}

/// Where a request draws from, and whether it asks for prefixes.
type RequestKind = (Supplier, bool);

fn kind_of(action: &Action) -> Option<RequestKind> {
    let (supplier, amount) = match action {
        Action::Assign { eni, amount } => (Supplier::Eni(eni.clone()), amount),
        Action::Create(new) => (Supplier::NewEniIn(new.subnet.clone()), &new.amount),
        _ => return None,
    };
    Some((supplier, matches!(amount, Amount::Prefixes(_))))
}

/// How often each kind of request has been refused lately, and when last.
#[derive(Debug, Default)]
pub(super) struct Refusals(BTreeMap<RequestKind, (u32, Millis)>);

impl Refusals {
    pub fn note(&mut self, action: &Action, now: Millis) {
        self.0.retain(|_, (_, at)| now < *at + MEMORY);
        if let Some(kind) = kind_of(action) {
            let refused = self.0.entry(kind).or_default();
            *refused = (refused.0.saturating_add(1), now);
        }
    }

    pub fn forget(&mut self, action: &Action) {
        if let Some(kind) = kind_of(action) {
            self.0.remove(&kind);
        }
    }

    /// How often `action` has been refused again after the first time.
    pub fn repeats(&self, action: &Action, now: Millis) -> u32 {
        let refused = kind_of(action).and_then(|kind| self.0.get(&kind));
        refused.filter(|(_, at)| now < at + MEMORY).map_or(0, |(count, _)| count - 1)
    }

    /// Whether prefixes have been refused lately, so that single addresses stand in for them.
    pub fn concern_prefixes(&self, now: Millis) -> bool {
        self.0.iter().any(|((_, prefixes), (_, at))| *prefixes && now < at + MEMORY)
    }
}
