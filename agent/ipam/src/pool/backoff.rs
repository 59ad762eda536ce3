//! When a call that failed may be tried again.

use std::collections::BTreeMap;

use crate::{Api, MINUTE, Millis, SECOND};

const FIRST: Millis = 400;
/// The longest pause while a pod needs the call.
const URGENT: Millis = 4 * SECOND;
/// The longest pause otherwise. It is far longer, which leaves a throttled account's requests to
/// the nodes where pods wait.
const RELAXED: Millis = 10 * MINUTE;

/// Exponential backoff with jitter, for each API on its own.
#[derive(Debug, Default)]
pub(super) struct Backoffs(BTreeMap<Api, Backoff>);

#[derive(Debug, Default)]
struct Backoff {
    failures: u32,
    urgent_at: Millis,
    relaxed_at: Millis,
}

/// A pause between half of and the whole of `first` doubled `doublings` times, up to `most`.
pub(crate) fn pause(
    first: Millis,
    doublings: u32,
    most: Millis,
    rng: &mut fastrand::Rng,
) -> Millis {
    let ceiling = (first << doublings.min(20)).min(most);
    rng.u64(ceiling / 2..=ceiling)
}

impl Backoffs {
    pub fn failed(&mut self, api: Api, now: Millis, rng: &mut fastrand::Rng) {
        let backoff = self.0.entry(api).or_default();
        backoff.urgent_at = now + pause(FIRST, backoff.failures, URGENT, rng);
        backoff.relaxed_at = now + pause(FIRST, backoff.failures, RELAXED, rng);
        backoff.failures = backoff.failures.saturating_add(1);
    }

    pub fn succeeded(&mut self, api: Api) {
        self.0.remove(&api);
    }

    pub fn allows(&self, api: Api, urgent: bool, now: Millis) -> bool {
        self.0.get(&api).is_none_or(|backoff| backoff.until(urgent) <= now)
    }

    pub fn deadlines(&self, urgent: bool) -> impl Iterator<Item = Millis> + '_ {
        self.0.values().map(move |backoff| backoff.until(urgent))
    }
}

impl Backoff {
    fn until(&self, urgent: bool) -> Millis {
        if urgent { self.urgent_at } else { self.relaxed_at }
    }
}
