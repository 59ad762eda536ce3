//! Recent demand for addresses, from which the adaptive pool is sized.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{MINUTE, Millis};

/// How long a peak of demand is remembered.
const PEAK_LIFETIME: Millis = 16 * MINUTE;
/// How far back arrivals count as the current rate.
const RECENT: Millis = 2 * MINUTE;

/// Recent demand, minute by minute. It is stored, so that a restart does not resize the pool.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct History(VecDeque<Sample>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Sample {
    from: Millis,
    arrivals: u32,
    /// The most addresses that were used or cooling at once.
    peak: u32,
}

impl History {
    fn current(&mut self, now: Millis) -> &mut Sample {
        if self.0.back().is_none_or(|sample| sample.from + MINUTE <= now) {
            self.0.push_back(Sample { from: now, arrivals: 0, peak: 0 });
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }

    pub(crate) fn note_arrival(&mut self, now: Millis) {
        self.current(now).arrivals += 1;
    }

    /// Notes the addresses in use or cooling. Only minutes with arrivals count, so that a node
    /// whose pods have left for good forgets them.
    pub(crate) fn note_busy(&mut self, busy: u32, now: Millis) {
        self.0.retain(|sample| now < sample.from + PEAK_LIFETIME);
        if let Some(sample) = self.0.back_mut().filter(|sample| now < sample.from + MINUTE) {
            sample.peak = sample.peak.max(busy);
        }
    }

    pub(crate) fn next_expiry(&self) -> Option<Millis> {
        self.0.front().map(|sample| sample.from + PEAK_LIFETIME)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn peak(&self) -> u32 {
        self.0.iter().map(|sample| sample.peak).max().unwrap_or(0)
    }

    pub(crate) fn recent_arrivals(&self, now: Millis) -> u32 {
        self.0.iter().filter(|sample| now < sample.from + RECENT).map(|s| s.arrivals).sum()
    }
}
