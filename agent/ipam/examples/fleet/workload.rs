//! When pods come and go. Every pool gets exactly the same events.
//!
//! The fleet is equal parts m5.large, m5.xlarge, m5.2xlarge and m5.4xlarge. A node runs 20% to 60%
//! of the pods that it could (at most 110), and under every workload pods come and go with a mean
//! life of two hours. kubelet sends a pod's ADD 0.5 to 1.5 s after the pod is bound.

use fastrand::Rng;
use podlane_ipam::{Millis, capacity::Mode};

use crate::{MINUTE, SECOND, ec2::limits};

const TYPES: [&str; 4] = ["m5.large", "m5.xlarge", "m5.2xlarge", "m5.4xlarge"];
const MEAN_LIFE: Millis = 120 * MINUTE;
/// A warm fleet boots over this long, and then settles for as long.
const WARM_UP: Millis = 30 * MINUTE;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// Only the background churn.
    Steady,
    /// Every 10 minutes, a tenth of all pods is replaced within 4 minutes. Each old pod goes 10
    /// to 40 s after its successor came.
    Rolling,
    /// Every 5 minutes, 30% of the nodes get 1 to 6 pods within 2 s, which run for 30 to 120 s.
    Cron,
    /// All nodes boot within 2 minutes, and get their pods 20 to 50 s later.
    Cold,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Bound,
    Add(usize),
    Delete(usize),
}

pub struct Node {
    pub instance_type: &'static str,
    pub boot: Millis,
    pub events: Vec<(Millis, Event)>,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::Rolling => "rolling updates",
            Self::Cron => "cron bursts",
            Self::Cold => "scale-out from cold",
        }
    }

    /// Returns the hour that is measured.
    pub fn measured(self) -> (Millis, Millis) {
        let from = if self == Self::Cold { 0 } else { 2 * WARM_UP };
        (from, from + 60 * MINUTE)
    }

    pub fn nodes(self, count: u64, seed: u64) -> Vec<Node> {
        let mut rng = Rng::with_seed(seed);
        (0..count)
            .zip(TYPES.into_iter().cycle())
            .map(|(_, name)| self.node(name, &mut rng.fork()))
            .collect()
    }

    fn node(self, instance_type: &'static str, rng: &mut Rng) -> Node {
        let capacity = u64::from(Mode::default().addresses(&limits(instance_type)).min(110));
        let base = capacity * rng.u64(20..=60) / 100;
        let boot = rng.u64(..if self == Self::Cold { 2 * MINUTE } else { WARM_UP });
        let end = self.measured().1;

        let mut starts: Vec<_> =
            (0..base).map(|_| boot + rng.u64(20 * SECOND..50 * SECOND)).collect();
        let mut at = boot + 50 * SECOND;
        while at < end {
            at += exponential(MEAN_LIFE / base, rng);
            starts.push(at);
        }
        let mut lives: Vec<_> = starts
            .into_iter()
            .map(|at| (at, at + 10 * SECOND + exponential(MEAN_LIFE, rng)))
            .collect();
        match self {
            Self::Rolling => (WARM_UP + 5 * MINUTE..end)
                .step_by(600_000)
                .for_each(|at| roll(&mut lives, at, rng)),
            Self::Cron => (WARM_UP + 5 * MINUTE..end)
                .step_by(300_000)
                .for_each(|at| burst(&mut lives, at, rng)),
            Self::Steady | Self::Cold => {}
        }
        Node { instance_type, boot, events: schedule(lives, capacity, rng) }
    }
}

#[expect(clippy::cast_precision_loss, clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn exponential(mean: Millis, rng: &mut Rng) -> Millis {
    (-(1.0 - rng.f64()).ln() * mean as f64) as Millis
}

fn roll(lives: &mut Vec<(Millis, Millis)>, from: Millis, rng: &mut Rng) {
    for index in 0..lives.len() {
        let ((start, end), at) = (lives[index], from + rng.u64(..4 * MINUTE));
        if start < from && at + MINUTE < end && rng.u8(..10) == 0 {
            lives[index].1 = at + rng.u64(10 * SECOND..40 * SECOND);
            lives.push((at, end));
        }
    }
}

fn burst(lives: &mut Vec<(Millis, Millis)>, from: Millis, rng: &mut Rng) {
    if rng.u8(..10) < 3 {
        for _ in 0..rng.u8(1..=6) {
            let at = from + rng.u64(..2 * SECOND);
            lives.push((at, at + rng.u64(30 * SECOND..120 * SECOND)));
        }
    }
}

/// Turns pods' lifetimes into events, leaving out the pods for which the scheduler would see no
/// room.
fn schedule(
    mut lives: Vec<(Millis, Millis)>,
    capacity: u64,
    rng: &mut Rng,
) -> Vec<(Millis, Event)> {
    lives.sort_unstable();
    let (mut events, mut ends) = (Vec::new(), Vec::new());
    for (pod, (start, end)) in lives.into_iter().enumerate() {
        ends.retain(|&other| other > start);
        if (ends.len() as u64) < capacity {
            ends.push(end);
            let add = start + rng.u64(500..1500);
            events.extend([
                (start, Event::Bound),
                (add, Event::Add(pod)),
                (end, Event::Delete(pod)),
            ]);
        }
    }
    events.sort_unstable();
    events
}
