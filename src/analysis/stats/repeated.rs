//! Compares a quantile where the same requests met each side several times. Changes are logarithms
//! of ratios.
//!
//! Two things move a run's tail by chance. A rare stall hits some requests in one run, and their
//! other runs show that. And each run has a speed of its own, which a queue magnifies; all requests
//! together measure that speed well.

use statrs::statistics::Statistics;

use super::difference::Difference;
use super::quantile::{self, quantile};
use crate::analysis::verdict::{BySide, Side};

/// How strongly a quantile may be taken to follow a run's speed. Few runs measure that only
/// roughly.
const SLOPES: std::ops::Range<f64> = 0.5..15.0;
/// A quantile is averaged over the ranks that lie so many of its standard errors away. They lean
/// towards the tail, so that a loss which starts just below the quantile counts in full.
const RANKS: [f64; 5] = [-1.0, 0.0, 0.5, 1.0, 1.5];
/// The requests within this of a quantile show how it follows the speed.
const NEIGHBOURS: f64 = 0.05;

/// For each side and each of its runs, the positive values of the same requests in the same order.
pub struct Repeated {
    pub sides: BySide<Vec<Vec<f64>>>,
    /// For each side, each request's median over the runs.
    pub typical: BySide<Vec<f64>>,
}

/// How slow each run was as a whole.
pub struct Drift {
    /// Each run's slowness, less the mean of its side.
    pub offsets: BySide<Vec<f64>>,
    pub between_sides: Difference,
}

pub struct Estimate {
    /// Without the stalls of single runs, and with each side's runs brought to their mean speed.
    pub change: Difference,
    /// The change in the quantile for a change of one in a run's slowness.
    pub slope: f64,
    /// The change with each request at the candidate's best and at the baseline's median.
    pub at_best: f64,
    /// The change in the slowest twentieth, with each request at its median.
    pub in_slowest: f64,
}

/// One side's runs, once each is brought to the side's mean speed.
struct AtMeanSpeed {
    /// For each run, the logarithm of its quantile without its stalls.
    levels: Vec<f64>,
    /// For each request, its median over the runs.
    median: Vec<f64>,
    /// For each request, its lowest value in any run.
    best: Vec<f64>,
}

fn by_request(runs: &[Vec<f64>], q: f64) -> Vec<f64> {
    let mut values = Vec::new();
    let of_request = |request: usize| {
        values.clear();
        values.extend(runs.iter().map(|run| run[request]));
        quantile::of_unsorted(&mut values, q)
    };
    (0..runs[0].len()).filter_map(of_request).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile::of_unsorted(&mut Vec::from_iter(values), 0.5).unwrap_or(0.0)
}

/// The mean logarithm at some quantiles, which rise.
fn level(mut values: Vec<f64>, quantiles: &[f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    quantiles
        .iter()
        .filter_map(|q| quantile(&values, q.clamp(0.0, 1.0)))
        .map(f64::ln)
        .mean()
}

impl Drift {
    /// `classes` have a metric that queues hardly change, such as the time per token.
    pub fn of(classes: &[Repeated]) -> Option<Self> {
        let first = classes.first()?;
        let slowness = BySide::from_fn(|side| {
            let of_run = |run: usize| {
                median(classes.iter().flat_map(|class| {
                    let median = class
                        .typical
                        .baseline
                        .iter()
                        .zip(&class.typical.candidate)
                        .map(|(a, b)| (a * b).sqrt());
                    class.sides[side][run]
                        .iter()
                        .zip(median)
                        .map(|(value, median)| (value / median).ln())
                }))
            };
            Vec::from_iter((0..first.sides[side].len()).map(of_run))
        });
        let offsets = slowness.each(|runs| {
            runs.iter()
                .map(|run| run - runs.as_slice().mean())
                .collect()
        });
        Some(Self {
            offsets,
            between_sides: Difference::of(&[slowness.baseline, slowness.candidate]),
        })
    }
}

impl Repeated {
    pub fn new(sides: BySide<Vec<Vec<f64>>>) -> Self {
        Self {
            typical: sides.each(|runs| by_request(runs, 0.5)),
            sides,
        }
    }

    pub fn estimate(&self, q: f64, drift: &Drift) -> Estimate {
        let rank_error = (q * (1.0 - q) / self.typical.baseline.len() as f64).sqrt();
        let ranks = RANKS.map(|errors| q + errors * rank_error);
        let slope = self.slope(
            [q - NEIGHBOURS - rank_error, q + NEIGHBOURS + rank_error],
            drift,
        );
        let BySide {
            baseline,
            candidate,
        } = BySide::from_fn(|side| {
            let at_mean_speed = |(run, offset): (&Vec<f64>, &f64)| {
                let factor = (-slope * offset).exp();
                Vec::from_iter(run.iter().map(|value| value * factor))
            };
            let runs: Vec<_> = self.sides[side]
                .iter()
                .zip(&drift.offsets[side])
                .map(at_mean_speed)
                .collect();
            let median = by_request(&runs, 0.5);
            let best = by_request(&runs, 0.0);
            // A value counts as far above its request's median as the best one is below it.
            let without_stalls = |mut run: Vec<f64>| {
                for (value, (median, best)) in run.iter_mut().zip(median.iter().zip(&best)) {
                    *value = value.min(median * median / best);
                }
                level(run, &ranks)
            };
            let levels: Vec<f64> = runs.into_iter().map(without_stalls).collect();
            AtMeanSpeed {
                levels,
                median,
                best,
            }
        });
        let slowest = [0.95, 0.975, 1.0];
        Estimate {
            change: Difference::of(&[baseline.levels, candidate.levels]),
            slope,
            at_best: level(candidate.best, &ranks) - level(baseline.median.clone(), &ranks),
            in_slowest: level(candidate.median, &slowest) - level(baseline.median, &slowest),
        }
    }

    /// A weighted Theil-Sen estimate: the weighted median of the slopes between any two runs of one
    /// side, for the requests between two quantiles.
    fn slope(&self, between: [f64; 2], drift: &Drift) -> f64 {
        let sizes: Vec<f64> = self
            .typical
            .baseline
            .iter()
            .zip(&self.typical.candidate)
            .map(|(a, b)| a * b)
            .collect();
        let sorted = quantile::sorted(sizes.iter().copied());
        let [low, high] = between.map(|q| quantile(&sorted, q.clamp(0.0, 1.0)).unwrap_or(0.0));
        let near: Vec<usize> = (0..sizes.len())
            .filter(|request| (low..=high).contains(&sizes[*request]))
            .collect();
        let mut slopes = Vec::new();
        for side in Side::BOTH {
            let typical = &self.typical[side];
            let of_run = |run: &Vec<f64>| {
                median(
                    near.iter()
                        .map(|request| (run[*request] / typical[*request]).ln()),
                )
            };
            let points: Vec<(f64, f64)> = drift.offsets[side]
                .iter()
                .copied()
                .zip(self.sides[side].iter().map(of_run))
                .collect();
            for (index, (x, y)) in points.iter().enumerate() {
                let others = points[..index].iter().filter(|(other_x, _)| other_x != x);
                slopes.extend(others.map(|(other_x, other_y)| {
                    ((y - other_y) / (x - other_x), (x - other_x).abs())
                }));
            }
        }
        slopes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut weight_left = slopes.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
        let middle = slopes.iter().find(|(_, weight)| {
            weight_left -= weight;
            weight_left <= 0.0
        });
        middle.map_or(1.0, |(slope, _)| slope.clamp(SLOPES.start, SLOPES.end))
    }
}
