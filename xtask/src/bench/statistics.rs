//! Medians, and how sure they are.

use serde::Serialize;

/// A median, with its 95% confidence interval. That assumes nothing of how the samples are distributed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figure {
    pub median: f64,
    pub low: f64,
    pub high: f64,
    pub samples: usize,
}

impl Figure {
    /// With fewer samples, even their whole range is a weaker interval.
    const FEWEST_FOR_INTERVAL: usize = 6;

    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let (count, last) = (samples.len(), samples.len() - 1);
        // The number of samples below the true median is binomial. These many may be left out at each end.
        // The chances are kept as logarithms, since the first ones are too small for a float.
        let trials = u32::try_from(count).unwrap_or(u32::MAX);
        let mut log_chance = -f64::from(trials);
        let (mut tail, mut left_out) = (log_chance.exp2(), 0);
        for (below, above) in (1..).zip((1..=trials).rev()) {
            log_chance += (f64::from(above) / f64::from(below)).log2();
            tail += log_chance.exp2();
            if tail > 0.025 {
                break;
            }
            left_out += 1;
        }
        let median = f64::midpoint(samples[last / 2], samples[last.div_ceil(2)]);
        Self { median, low: samples[left_out], high: samples[last - left_out], samples: count }
    }

    /// The machine's speed drifts, so each sample is divided by the one from the same round.
    pub fn of_ratios(dividends: &[f64], divisors: &[f64]) -> Self {
        Self::of(
            dividends.iter().zip(divisors).map(|(dividend, divisor)| dividend / divisor).collect(),
        )
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        (self.samples >= Self::FEWEST_FOR_INTERVAL).then_some((self.low, self.high))
    }
}

/// With three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks are those of the sign test's tables.
    #[test]
    fn the_interval_has_the_ranks_that_the_binomial_distribution_gives() {
        let ranks = |count: u32| Figure::of((1..=count).rev().map(f64::from).collect()).interval();
        let expected =
            [None, Some((1.0, 6.0)), Some((2.0, 9.0)), Some((6.0, 15.0)), Some((40.0, 61.0))];
        assert_eq!([5, 6, 10, 20, 100].map(ranks), expected);
        assert_eq!(ranks(10_000), Some((4902.0, 5099.0)));
    }
}
