//! The rows of figures, and their targets.

use std::collections::BTreeMap;
use std::time::Instant;
use std::{fmt, fs};

use anyhow::Result;
use serde::Serialize;

use super::statistics::{Figure, rounded};

pub const PODLANE: &str = "podlane";
pub const IPTABLES: &str = "iptables";
pub const NFTABLES: &str = "nftables";
/// ptp, host-local and portmap.
pub const PLUGINS: &str = "plugins";
/// podlane itself, on a node that knows one Service.
pub const ONE_SERVICE: &str = "one Service";
/// podlane itself, with `policy.mode: off`.
pub const NO_POLICY: &str = "no policy";
/// podlane itself, on a node whose rules have ranges and no domain name.
pub const NO_NAMES: &str = "no names";
/// podlane itself, on a node where nobody runs `podlane observe`.
pub const UNOBSERVED: &str = "unobserved";
/// podlane itself, with `traffic.enabled: false`.
pub const UNCOUNTED: &str = "uncounted";
/// podlane itself, for a pod without a branch ENI or a network.
pub const ORDINARY: &str = "ordinary pod";
/// podlane itself, on another node. The gain over it shows how far a ratio can be trusted.
pub const ITSELF: &str = "itself";
pub const VETH: &str = "veth";

/// By contender.
pub type Samples = BTreeMap<&'static str, Vec<f64>>;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// So many times better than the best baseline.
    Gain(f64),
    /// At most so many percent dearer than the best baseline.
    AboveBaseline(f64),
    /// At most so many percent dearer than a bare veth pair.
    AboveVeth(f64),
    AtMost(f64),
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Gain(times) => write!(out, "{times}×"),
            Self::AboveBaseline(percent) => write!(out, "baseline + {percent}%"),
            Self::AboveVeth(percent) => write!(out, "veth + {percent}%"),
            Self::AtMost(limit) => write!(out, "≤ {}", rounded(limit)),
        }
    }
}

#[derive(Serialize)]
pub struct TargetResult {
    target: Target,
    met: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub measure: String,
    pub unit: &'static str,
    pub figures: BTreeMap<&'static str, Figure>,
    /// How many times better podlane is than the best baseline.
    pub gain: Option<Figure>,
    /// How many times worse it is than a bare veth pair.
    pub over_veth: Option<Figure>,
    targets: Vec<TargetResult>,
}

impl Row {
    fn new(measure: &str, unit: &'static str, samples: Samples, targets: &[Target]) -> Self {
        // Of a rate, more is better.
        let times_better = |one: &[f64], other: &[f64]| {
            if unit.ends_with("/s") {
                Figure::of_ratios(one, other)
            } else {
                Figure::of_ratios(other, one)
            }
        };
        let ours = &samples[PODLANE];
        let baselines = samples.iter().filter(|(name, _)| ![PODLANE, VETH].contains(name));
        let gain = baselines
            .map(|(_, theirs)| times_better(ours, theirs))
            .min_by(|a, b| a.median.total_cmp(&b.median));
        let over_veth = samples.get(VETH).map(|veth| times_better(veth, ours));
        let figures: BTreeMap<_, _> =
            samples.into_iter().map(|(name, samples)| (name, Figure::of(samples))).collect();
        let judge = |&target| {
            let met = match target {
                Target::Gain(times) => gain.is_some_and(|it| it.median >= times),
                Target::AboveBaseline(percent) => {
                    gain.is_some_and(|it| it.median * (100.0 + percent) >= 100.0)
                }
                Target::AboveVeth(percent) => {
                    over_veth.is_some_and(|it| 100.0 * it.median <= 100.0 + percent)
                }
                Target::AtMost(limit) => figures[PODLANE].median <= limit,
            };
            TargetResult { target, met }
        };
        let targets = targets.iter().map(judge).collect();
        Self { measure: measure.into(), unit, figures, gain, over_veth, targets }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub machine: String,
    pub rows: Vec<Row>,
    #[serde(skip)]
    start: Instant,
}

impl Report {
    pub fn new() -> Result<Self> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model =
            cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
        let (count, kernel) = (
            std::thread::available_parallelism()?,
            fs::read_to_string("/proc/sys/kernel/osrelease")?,
        );
        let machine = format!(
            "{count} CPUs ({}), Linux {}",
            model.unwrap_or(std::env::consts::ARCH),
            kernel.trim()
        );
        Ok(Self { machine, rows: vec![], start: Instant::now() })
    }

    /// Logs the row with its targets, and returns podlane's median.
    pub fn add(
        &mut self,
        measure: &str,
        unit: &'static str,
        samples: Samples,
        targets: &[Target],
    ) -> f64 {
        let row = Row::new(measure, unit, samples, targets);
        let ours = row.figures[PODLANE];
        let figures: Vec<_> = row
            .figures
            .iter()
            .map(|(name, figure)| format!("{name} {}", rounded(figure.median)))
            .collect();
        let verdicts = row
            .targets
            .iter()
            .map(|it| format!("; {}: {}", it.target, if it.met { "met" } else { "missed" }));
        eprintln!(
            "{:>4} s  {measure}, {unit}: {}{}",
            self.start.elapsed().as_secs(),
            figures.join(", "),
            verdicts.collect::<String>()
        );
        self.rows.push(row);
        ours.median
    }

    /// Adds a figure that has no baseline.
    pub fn add_own(
        &mut self,
        measure: &str,
        unit: &'static str,
        samples: Vec<f64>,
        limit: Option<f64>,
    ) -> f64 {
        self.add(measure, unit, [(PODLANE, samples)].into(), limit.map(Target::AtMost).as_slice())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(unit: &'static str, targets: &[Target]) -> Vec<bool> {
        let samples = [
            (PODLANE, vec![900.0, 10.0, 9.0]),
            (IPTABLES, vec![20.0, 20.0, 18.0]),
            (NFTABLES, vec![15.0, 15.0, 13.5]),
            (VETH, vec![8.0, 8.0, 7.2]),
        ];
        Row::new("a measure", unit, samples.into(), targets)
            .targets
            .iter()
            .map(|verdict| verdict.met)
            .collect()
    }

    #[test]
    fn each_round_is_judged_against_the_better_baseline_and_an_outlier_changes_nothing() {
        assert_eq!(verdicts("µs", &[Target::Gain(1.49), Target::Gain(1.51)]), [true, false]);
        assert_eq!(verdicts("Gbit/s", &[Target::Gain(0.5), Target::Gain(0.6)]), [true, false]);
        assert_eq!(
            verdicts("µs", &[Target::AboveVeth(26.0), Target::AboveVeth(24.0)]),
            [true, false]
        );
    }
}
