//! Figures, their targets, and the table of them.

use std::collections::BTreeMap;
use std::time::Instant;
use std::{fmt, fs};

use anyhow::Result;
use serde::Serialize;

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
pub const VETH: &str = "veth";

/// By contender.
pub type Samples = BTreeMap<&'static str, Vec<f64>>;

#[derive(Clone, Copy, Serialize)]
pub struct Figure {
    pub median: f64,
    pub lower_quartile: f64,
    pub upper_quartile: f64,
    pub samples: usize,
}

impl Figure {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let quartile = |quarters: usize| {
            let place = (samples.len() - 1) * quarters;
            f64::midpoint(samples[place / 4], samples[place.div_ceil(4)])
        };
        Self {
            median: quartile(2),
            lower_quartile: quartile(1),
            upper_quartile: quartile(3),
            samples: samples.len(),
        }
    }
}

/// With three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", rounded(self.median))?;
        if self.samples > 1 {
            write!(
                out,
                " ±{:.0}%",
                50.0 * (self.upper_quartile - self.lower_quartile) / self.median
            )?;
        }
        Ok(())
    }
}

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
pub struct Verdict {
    target: Target,
    met: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub measure: String,
    pub unit: &'static str,
    pub figures: BTreeMap<&'static str, Figure>,
    /// How many times better podlane is than the best baseline.
    pub gain: Option<f64>,
    targets: Vec<Verdict>,
}

impl Row {
    fn new(measure: &str, unit: &'static str, samples: Samples, targets: &[Target]) -> Self {
        // The machine's speed drifts, so each sample is compared with the one from the same round.
        // Of a rate, more is better.
        let ratio = |(ours, theirs): (&f64, &f64)| {
            if unit.ends_with("/s") { ours / theirs } else { theirs / ours }
        };
        let median_ratio = |theirs: &[f64]| {
            Figure::of(samples[PODLANE].iter().zip(theirs).map(ratio).collect()).median
        };
        let gains: BTreeMap<_, _> =
            samples.iter().map(|(&name, it)| (name, median_ratio(it))).collect();
        let gain_on = |name| gains.get(name).copied();
        let figures: BTreeMap<_, _> =
            samples.into_iter().map(|(name, samples)| (name, Figure::of(samples))).collect();
        let ours = figures[PODLANE].median;
        let gain = [
            IPTABLES,
            NFTABLES,
            PLUGINS,
            ONE_SERVICE,
            NO_POLICY,
            NO_NAMES,
            UNOBSERVED,
            UNCOUNTED,
            ORDINARY,
        ]
        .into_iter()
        .filter_map(gain_on)
        .min_by(f64::total_cmp);
        let is_within = |gain: Option<f64>, percent: f64| {
            gain.is_some_and(|gain| gain * (100.0 + percent) >= 100.0)
        };
        let judge = |&target| {
            let met = match target {
                Target::Gain(times) => gain.is_some_and(|gain| gain >= times),
                Target::AboveBaseline(percent) => is_within(gain, percent),
                Target::AboveVeth(percent) => is_within(gain_on(VETH), percent),
                Target::AtMost(limit) => ours <= limit,
            };
            Verdict { target, met }
        };
        Self {
            measure: measure.into(),
            unit,
            targets: targets.iter().map(judge).collect(),
            gain,
            figures,
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    machine: String,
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

    /// Returns podlane's median.
    pub fn add(
        &mut self,
        measure: &str,
        unit: &'static str,
        samples: Samples,
        targets: &[Target],
    ) -> f64 {
        let row = Row::new(measure, unit, samples, targets);
        let ours = row.figures[PODLANE];
        let figures: Vec<_> =
            row.figures.iter().map(|(name, figure)| format!("{name} {figure}")).collect();
        eprintln!(
            "{:>4} s  {measure}, {unit}: {}",
            self.start.elapsed().as_secs(),
            figures.join(", ")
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

/// As Markdown.
impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}. Medians, ± half the interquartile range.", self.machine)?;
        let tables: [&[&str]; 9] = [
            &[PODLANE, IPTABLES, NFTABLES, VETH],
            &[PODLANE, ONE_SERVICE],
            &[PODLANE, NO_POLICY],
            &[PODLANE, NO_NAMES],
            &[PODLANE, UNOBSERVED],
            &[PODLANE, UNCOUNTED],
            &[PODLANE, ORDINARY],
            &[PODLANE, PLUGINS],
            &[PODLANE],
        ];
        let table_of = |row: &Row| {
            tables.iter().rposition(|names| row.figures.keys().all(|name| names.contains(name)))
        };
        for (index, names) in tables.iter().enumerate() {
            let has_gain = names.len() > 1;
            let rows = self.rows.iter().filter(|row| table_of(row) == Some(index)).map(|row| {
                let figures = names.iter().map(|name| row.figures.get(name).map(Figure::to_string));
                let gain = has_gain.then(|| row.gain.map(|gain| format!("{gain:.2}×")));
                let verdict = |verdict: &Verdict| {
                    format!("{}: {}", verdict.target, if verdict.met { "met" } else { "missed" })
                };
                let targets = row.targets.iter().map(verdict).collect::<Vec<_>>().join("; ");
                let cells = figures
                    .chain(gain)
                    .map(Option::unwrap_or_default)
                    .collect::<Vec<_>>()
                    .join(" | ");
                format!("| {}, {} | {cells} | {targets} |\n", row.measure, row.unit)
            });
            let rows: String = rows.collect();
            if !rows.is_empty() {
                let last: &[_] = if has_gain { &["Gain", "Target"] } else { &["Target"] };
                let header = [&["Measure"], *names, last].concat();
                write!(
                    out,
                    "\n| {} |\n{}|\n{rows}",
                    header.join(" | "),
                    "|---".repeat(header.len())
                )?;
            }
        }
        Ok(())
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
